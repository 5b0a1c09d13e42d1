//! Showing an operator an outage, and recording consent to a rollback.

use std::sync::Arc;

use rbc_crypto::{Codec, sha256};
use rbc_recovery::{Record, Rollback, candidates};
use rbc_types::{Ballot, WriteIndex};
use serde::{Deserialize, Serialize};

use crate::assess::{freshness, is_served};
use crate::{Node, Probed};

/// What an operator needs to know before consenting.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outage {
    /// The active ballot, and the last write that the ledger knows of.
    pub ballot: Ballot,
    pub anchor_index: WriteIndex,
    /// Why consent is needed. `None` if it is not.
    pub reason: Option<String>,
    pub disks: Vec<DiskState>,
    /// The node whose state consent would reopen.
    pub chosen: Option<String>,
    pub warnings: Vec<String>,
    pub token: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskState {
    pub node: String,
    pub answered: bool,
    /// The ballot and index that it holds. `None` if it is blank, failed or half overwritten.
    pub ballot: Option<Ballot>,
    pub write_index: Option<WriteIndex>,
}

impl Node {
    /// Looks at every disk. It changes nothing.
    pub async fn outage(self: &Arc<Self>) -> Result<Outage, String> {
        Ok(self.survey().await?.0)
    }

    /// Records consent, if `token` names the state that would be chosen now (R14).
    pub async fn accept_rollback(self: &Arc<Self>, token: &str) -> Result<Outage, String> {
        let (outage, rollback) = self.survey().await?;
        if outage.reason.is_none() {
            return Err("the volume needs no consent, so none was recorded".into());
        }
        let matches =
            outage.token.as_ref().is_some_and(|valid| valid.eq_ignore_ascii_case(token.trim()));
        let rollback = rollback.filter(|_| matches).ok_or("the token is not for this outage and these disks; run `rbc recover` to see the present one")?;
        let record = self
            .register
            .update(|record| record.accept(rollback))
            .await
            .map_err(|error| error.to_string())?;
        tracing::warn!(
            event = "rollback_accepted",
            "the operator accepted a rollback to write {} of ballot {}",
            rollback.held,
            rollback.position.ballot
        );
        // The recorded primary reads the consent in the ledger. Without it, this node opens.
        let probed = self.probe_all(&record, self.settings.timeout / 2).await;
        let can_open = |Probed { report, .. }: &Probed| {
            report.node.name == record.primary_name() && report.fits(&record)
        };
        self.state.lock().consent = (!probed.iter().flatten().any(can_open)).then_some(rollback);
        Ok(outage)
    }

    async fn survey(self: &Arc<Self>) -> Result<(Outage, Option<Rollback>), String> {
        let record = self.register.refresh().await.map_err(|error| error.to_string())?;
        self.observe(&record);
        let probed: Vec<Probed> = self
            .probe_all(&record, self.settings.timeout / 2)
            .await
            .into_iter()
            .flatten()
            .collect();
        let reports: Vec<_> = probed.iter().map(|node| node.report.clone()).collect();
        let candidates = candidates(&record, &reports);
        let disks: Vec<_> = (record.nodes.iter().map(|node| &node.name))
            .map(|name| {
                let state = candidates.iter().find(|candidate| candidate.node == *name);
                DiskState {
                    node: name.clone(),
                    answered: reports.iter().any(|report| report.node.name == *name),
                    ballot: state.map(|state| state.position.ballot),
                    write_index: state.map(|state| state.held),
                }
            })
            .collect();
        let reason = freshness(&record, &probed)
            .err()
            .filter(|_| !is_served(&record, &probed))
            .map(|blocked| blocked.to_string());
        let chosen = candidates.first().filter(|_| reason.is_some());
        let rollback = chosen.map(|candidate| candidate.rollback(&record));
        let outage = Outage {
            ballot: record.anchor().ballot,
            anchor_index: record.anchor().index,
            warnings: if reason.is_some() {
                warnings(&record, &disks, rollback)
            } else {
                Vec::new()
            },
            chosen: chosen.map(|candidate| candidate.node.clone()),
            token: rollback.map(|rollback| token(&record, rollback)),
            reason,
            disks,
        };
        Ok((outage, rollback))
    }
}

fn token(record: &Record, rollback: Rollback) -> String {
    let mut bound = b"rbc/1 consent".to_vec();
    record.volume.put(&mut bound);
    rollback.anchor.put(&mut bound);
    rollback.position.put(&mut bound);
    rollback.held.put(&mut bound);
    hex::encode(&sha256(&bound).0[..10])
}

fn warnings(record: &Record, disks: &[DiskState], rollback: Option<Rollback>) -> Vec<String> {
    let Some(rollback) = rollback else {
        return vec![
            "no disk that answered has any state of this volume, so there is nothing to consent to"
                .into(),
        ];
    };
    let anchor = record.anchor();
    let mut warnings = Vec::new();
    for disk in disks {
        if disk.node == record.primary_name() && disk.ballot != Some(anchor.ballot) {
            warnings.push(format!("the disk of the last primary, {:?}, is absent or old; the others may lack flushed writes", disk.node));
        } else if !disk.answered {
            warnings.push(format!(
                "node {:?} did not answer; its disk may hold more, or it may still be running",
                disk.node
            ));
        }
    }
    if (rollback.position.ballot, rollback.held) < (anchor.ballot, anchor.index) {
        warnings.push(format!(
            "the best disk is behind the anchor at write {}, so writes are certain to be lost",
            anchor.index
        ));
    }
    warnings
}
