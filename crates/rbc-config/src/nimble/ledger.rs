//! Creating a Nimble ledger, replacing its endorsers, and founding it anew.

use std::env::current_dir;

use anyhow::{Context, bail};
use rbc_crypto::Keys;
use rbc_endorser::Hash;
use rbc_ledger::LedgerError;
use rbc_nimble::{Coordinator, Salvage, found};

use super::heights::Heights;
use super::recruit::Recruiting;
use super::survey::Survey;
use crate::access::{Access, Wiring};
use crate::config::Config;
use crate::error::usage;
use crate::key;
use crate::ledger_files::LedgerFiles;
use crate::url::{BackendUrl, LedgerUrl};

/// One that exists. Use it inside a tokio runtime.
pub struct NimbleLedger {
    identity: Hash,
    url: LedgerUrl,
    wiring: Wiring,
    coordinator: Coordinator,
}

impl NimbleLedger {
    pub async fn create(
        backend: BackendUrl,
        files: &LedgerFiles,
        args: &Recruiting,
    ) -> anyhow::Result<LedgerUrl> {
        let access = Access::new(&LedgerUrl { nimble: None, backend }, files, &current_dir()?)?;
        let Wiring { backend, network } = access.wiring(None)?;
        backend
            .try_conditions()
            .await
            .context("nothing was created, because the store has failed a trial")?;
        let recruits = args.recruit(&*network, None).await?;
        args.create_key_unless_there()?;
        let operator = args.operator(None)?;
        let founded = found(&*backend, &network, &operator, &recruits, Salvage::default()).await;
        let identity =
            founded.context("cannot create the ledger; run this again with the same key")?;
        Ok(LedgerUrl { nimble: Some(identity), ..access.url })
    }

    pub fn at(url: &LedgerUrl, files: &LedgerFiles) -> anyhow::Result<Self> {
        Self::open(&Access::new(url, files, &current_dir()?)?, None)
    }

    pub fn of(config: &Config) -> anyhow::Result<Self> {
        Self::open(&Access::read(config)?, key::find(config)?.as_ref().map(|key| &*key.keys))
    }

    pub(crate) fn open(access: &Access, keys: Option<&Keys>) -> anyhow::Result<Self> {
        let url = access.url.clone();
        let identity =
            url.nimble.ok_or_else(|| usage(format!("{url} is not a nimble:// ledger")))?;
        let wiring = access.wiring(keys)?;
        Ok(Self { identity, url, coordinator: wiring.coordinator(identity), wiring })
    }

    pub async fn survey(&self) -> Result<Survey, LedgerError> {
        Survey::take(&self.coordinator).await
    }

    /// Without `args`, it does what needs no key: it finishes the replacement that is under way,
    /// and brings back endorsers that may come back by themselves.
    pub async fn replace(&self, args: Option<&Recruiting>) -> anyhow::Result<()> {
        let replaced = match args {
            None if self.coordinator.roster().await?.lineage.is_some() => {
                self.coordinator.rejoin().await
            }
            None => self.coordinator.resume().await,
            Some(args) => {
                let present = self.coordinator.roster().await?.current;
                let operator = args.operator(Some(&present))?;
                let mut recruits = args.recruit(&*self.wiring.network, Some(&present)).await?;
                // Clients still trust the earlier views, so the ledger is only as good as those.
                recruits.voucher = recruits.voucher.min(present.mandate.view.voucher);
                self.coordinator.replace(&operator, &recruits).await
            }
        };
        if replaced == Err(LedgerError::Conflict) {
            bail!(
                "another replacement is under way; finish it with `rbc ledger replace --resume` or, if its endorsers are lost, start blank ones at their addresses"
            );
        }
        replaced.context("the replacement has not finished; mend this, and see `rbc ledger status`")
    }

    /// What the back end has, which may be old.
    pub async fn salvage(&self) -> Result<Salvage, LedgerError> {
        Salvage::from_backend(&*self.wiring.backend, self.identity).await
    }

    /// Each ledger in `salvage`, and each that only a surviving endorser knows of.
    pub async fn heights(&self, salvage: &Salvage) -> Result<Heights, LedgerError> {
        Ok(Heights::new(salvage, &self.coordinator.remembered().await?))
    }

    /// Founds a new ledger from `salvage`, if `token` consents to that.
    pub async fn refound(
        &self,
        args: &Recruiting,
        salvage: Salvage,
        token: &str,
    ) -> anyhow::Result<LedgerUrl> {
        if !salvage.token().eq_ignore_ascii_case(token.trim()) {
            bail!(
                "the token is not for what the store has now; run `rbc ledger refound` to see the present one"
            );
        }
        let Wiring { backend, network } = &self.wiring;
        let present = self.coordinator.roster().await?.current;
        let operator = args.operator(Some(&present))?;
        let recruits = args.recruit(&**network, Some(&present)).await?;
        let identity = found(&**backend, network, &operator, &recruits, salvage).await?;
        Ok(LedgerUrl { nimble: Some(identity), ..self.url.clone() })
    }
}
