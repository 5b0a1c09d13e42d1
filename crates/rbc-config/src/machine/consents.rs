//! One consent for all of a machine's volumes.

use anyhow::bail;
use rbc_crypto::sha256;
use rbc_daemon::RunDir;
use rbc_daemon::request::Recover;
use rbc_node::{Outage, Terms};
use serde::Serialize;

use super::{Machine, names};
use crate::operations::running::PATIENCE;
use crate::target::call;

#[derive(Serialize)]
pub struct Outages {
    pub volumes: Vec<VolumeOutage>,
    /// Stands for the token of each volume that has one.
    pub token: Option<String>,
}

#[derive(Serialize)]
pub struct VolumeOutage {
    pub volume: String,
    pub node: String,
    pub error: Option<String>,
    #[serde(flatten)]
    pub outage: Outage,
}

impl Machine {
    /// Returns what is offered and, with a `token`, consents to all of it.
    pub fn recover(mut self, token: Option<&str>, reason: Option<&str>) -> anyhow::Result<Outages> {
        self.nodes
            .dedup_by(|a, b| names(a).0 == names(b).0 && a.path().parent() == b.path().parent());
        if self.nodes.is_empty() {
            bail!(
                "no node runs on this machine; start them first, with `systemctl start rbc@NAME` or `rbc serve`"
            );
        }
        let mut volumes = self.each(|node| ask(node, None, None));
        let tokens = String::from_iter(volumes.iter().filter_map(|it| it.outage.token.as_deref()));
        let valid = (!tokens.is_empty())
            .then(|| hex::encode(&sha256(format!("rbc/1 consents{tokens}").as_bytes()).0[..10]));
        if let Some(token) = token {
            match &valid {
                Some(valid) if valid.eq_ignore_ascii_case(token.trim()) => {}
                Some(_) => bail!(
                    "the token is not for these volumes and these disks; run `rbc recover --all` to see the present one"
                ),
                None => bail!("no volume here has anything to consent to, so none was recorded"),
            }
            for (node, offered) in self.nodes.iter().zip(&mut volumes) {
                if let Some(token) = offered.outage.token.clone() {
                    *offered = ask(node, Some(token), reason);
                }
            }
        }
        Ok(Outages { volumes, token: valid })
    }
}

fn ask(folder: &RunDir, token: Option<String>, reason: Option<&str>) -> VolumeOutage {
    let terms = Terms { reason: reason.map(str::to_owned), ..Terms::default() };
    let (answer, (volume, node)) =
        (call(folder, Recover { token, terms }, Some(PATIENCE)), names(folder));
    let error = answer.as_ref().err().cloned();
    VolumeOutage {
        volume: volume.into(),
        node: node.into(),
        error,
        outage: answer.unwrap_or_default(),
    }
}
