//! Moving a volume to another ledger.

use std::env::current_dir;
use std::fs;

use anyhow::Context;
use rbc_node::{MoveError, RegisterError};
use rbc_recovery::{Fate, RECORD_VERSION};

use super::stopped::require_stopped;
use crate::access::Access;
use crate::blocking::block_on;
use crate::bucket::credentials::Credentials;
use crate::config::Config;
use crate::error::{CommandError, usage};
use crate::ledger_files::LedgerFiles;
use crate::names::is_loopback;
use crate::url::{BackendUrl, LedgerUrl};
use crate::{exposure, key};

const UNFINISHED: &str = "the move has not finished; mend this, and run the same command again";

pub struct Destination {
    pub url: LedgerUrl,
    /// Without any, the configuration's hold there too.
    pub files: LedgerFiles,
    /// Go on although the host can reach it, or a node is silent.
    pub force: bool,
}

/// Returns the lines that every configuration needs from now on.
pub fn move_ledger(config: Config, to: &Destination) -> anyhow::Result<Vec<String>> {
    let (old, keys) = (Access::read(&config)?, key::require(&config)?.keys);
    let (url, files) = (to.url.resolved(&current_dir()?), to.files.absolute()?);
    if url == old.url {
        return Err(usage(
            "the configuration names that ledger already. To finish a move, run this with the old ledger in it",
        ));
    }
    let mut lines = vec![format!("ledger = {}", toml::Value::from(url.to_string()))];
    let mut config = config.with_ledger(url, files);
    lines.extend(config.ledger_files().settings()?);
    if let BackendUrl::Bucket(bucket) = &config.ledger.backend {
        let kept = config
            .bucket_credentials
            .take()
            .filter(|it| Credentials::open(it, bucket, &keys).is_ok());
        let sealed = match Credentials::from_variables(bucket) {
            Ok(credentials) => credentials.seal(bucket, &keys)?,
            Err(error) => kept.ok_or(error)?,
        };
        lines.push(Credentials::setting(&sealed));
        config.bucket_credentials = Some(sealed);
    }
    let new = Access::read(&config)?;
    block_on(async {
        let from = old.slot(keys.clone())?;
        let record = from.record().await.context("cannot read the present ledger. If it is gone for good, put the new URL into every configuration and run `rbc recover`")?;
        if record.fate.is_none() {
            require_stopped(&config, &keys, &record, to.force).await?;
            if record.version < RECORD_VERSION {
                tracing::warn!(
                    "rbc 0.1.0 cannot read a record that has moved, so upgrade every node before you start it"
                );
            }
            if let BackendUrl::File(folder) = &new.url.backend {
                fs::create_dir_all(folder)
                    .with_context(|| format!("cannot create {}", folder.display()))?;
            }
            let unfit = "nothing was changed, because the new ledger does not work";
            new.backend(Some(&keys))?.try_conditions().await.context(unfit)?;
            let is_a_trial = config.nodes.values().all(|address| is_loopback(address));
            if !(to.force || is_a_trial)
                && let Some(danger) =
                    exposure::of_new_ledger(&config, &keys).await.context(unfit)?
            {
                return Err(usage(format!(
                    "nothing was changed, because the new ledger is in the host's reach: {danger}. To accept that, add --force"
                )));
            }
        }
        let url = new.url.to_string();
        let Err(error) = rbc_node::relocate(&from, &new.slot(keys.clone())?, &url).await else {
            return Ok(lines);
        };
        let advice = match (&error, from.record().await.map(|record| record.fate)) {
            (MoveError::Lost, _) => return Err(error.into()),
            (_, Ok(Some(Fate::Sealed { to, .. }))) if to == url => UNFINISHED,
            (MoveError::Source(RegisterError::Undecided(_)), _) | (_, Err(_)) => UNFINISHED,
            (_, Ok(_)) => "nothing was changed",
        };
        match error {
            MoveError::Source(RegisterError::Unproved(why))
            | MoveError::Target(RegisterError::Unproved(why)) => {
                Err(CommandError::Unproved(format!("{advice}: {why}")).into())
            }
            error => Err(error).context(advice),
        }
    })
}
