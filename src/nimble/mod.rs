//! `rbc endorser` and `rbc ledger`.

mod cli;
mod endorser;
mod recruit;
mod survey;

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rbc_endorser::Hash;
use rbc_ledger::{Backend, LedgerError};
use rbc_nimble::{Coordinator, GrpcNetwork, Network, Salvage, found};

pub(crate) use self::cli::{EndorserArgs, LedgerCommand};
use self::cli::{RecruitArgs, WhichLedger};
pub(crate) use self::endorser::endorse;
pub(crate) use self::survey::{Health, Survey};
use crate::cli::{Common, LogArgs, LogFormat};
use crate::config::Config;
use crate::exit::{Exit, usage};
use crate::ledger::{Access, LedgerUrl};
use crate::{block_on, key, logging, say, warn};

/// An instance that exists.
struct Instance {
    identity: Hash,
    url: LedgerUrl,
    store: Arc<dyn Backend>,
    network: Arc<dyn Network>,
    coordinator: Coordinator,
}

pub(crate) fn run(common: &Common, command: LedgerCommand) -> anyhow::Result<()> {
    logging::start(&LogArgs { log_format: LogFormat::Text, log_level: tracing::Level::WARN });
    let open = |ledger| Instance::open(common, ledger);
    block_on(async {
        match command {
            LedgerCommand::Init { store, etcd, recruits } => {
                let url = LedgerUrl { nimble: None, store };
                init(Access::new(&url, &etcd, &std::env::current_dir()?)?, &recruits).await
            }
            LedgerCommand::Status { ledger, json } => {
                let survey = open(ledger)?.status(json).await?;
                match survey.state {
                    Health::Unavailable => Err(Exit::Unproved(survey.verdict()).into()),
                    // A program reads the state, as it does a volume's.
                    Health::Degraded | Health::Replacing if !json => bail!(survey.verdict()),
                    _ => Ok(()),
                }
            }
            LedgerCommand::Replace { ledger, recruits, resume } => {
                open(ledger)?.replace((!resume).then_some(&recruits)).await
            }
            LedgerCommand::Refound { ledger, recruits, accept_rollback } => {
                open(ledger)?.refound(&recruits, accept_rollback.as_deref()).await
            }
        }
    })
}

async fn init(access: Access, args: &RecruitArgs) -> anyhow::Result<()> {
    let (store, network): (_, Arc<dyn Network>) =
        (access.store(None)?, Arc::new(GrpcNetwork::default()));
    let recruits = args.recruit(&*network, None).await?;
    args.create_key_unless_there()?;
    let founded =
        found(&*store, &network, &args.operator(None)?, &recruits, Salvage::default()).await;
    let identity = founded.context("cannot create the ledger; run this again with the same key")?;
    say!("{}", LedgerUrl { nimble: Some(identity), ..access.url });
    Ok(())
}

impl Instance {
    fn open(common: &Common, which: WhichLedger) -> anyhow::Result<Self> {
        let (access, key) = match &which.ledger {
            Some(url) => (Access::new(url, &which.etcd, &std::env::current_dir()?)?, None),
            None if which.etcd.etcd_ca.is_some() => {
                return Err(usage("--etcd-ca goes with --ledger"));
            }
            None => {
                let config = Config::find(common)
                    .context("name the ledger with --ledger, or a volume on it")?;
                (Access::read(&config)?, key::find(&config)?)
            }
        };
        let identity = access.url.nimble;
        let identity =
            identity.ok_or_else(|| usage(format!("{} is not a nimble:// ledger", access.url)))?;
        let store = access.store(key.as_ref().map(|key| &*key.keys))?;
        let network: Arc<dyn Network> = Arc::new(GrpcNetwork::default());
        let coordinator = Coordinator::new(identity, store.clone(), network.clone());
        Ok(Self { identity, url: access.url, store, network, coordinator })
    }

    async fn status(&self, json: bool) -> anyhow::Result<Survey> {
        let survey = Survey::take(&self.coordinator).await?;
        if json {
            say!("{}", serde_json::to_string_pretty(&survey)?);
        } else {
            for (label, text) in survey.lines() {
                say!("{label:<10} {text}");
            }
        }
        Ok(survey)
    }

    async fn replace(&self, args: Option<&RecruitArgs>) -> anyhow::Result<()> {
        let replaced = match args {
            None => self.coordinator.resume().await,
            Some(args) => {
                let present = self.coordinator.roster().await?.current;
                let operator = args.operator(Some(&present))?;
                let mut recruits = args.recruit(&*self.network, Some(&present)).await?;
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
        replaced
            .context("the replacement has not finished; mend this, and see `rbc ledger status`")?;
        let survey = self.status(false).await?;
        ensure!(survey.state == Health::Healthy, "the ledger is not whole: {}", survey.verdict());
        Ok(())
    }

    async fn refound(&self, args: &RecruitArgs, token: Option<&str>) -> anyhow::Result<()> {
        let salvage = Salvage::from_store(&*self.store, self.identity).await?;
        let survey = Survey::take(&self.coordinator).await?;
        if survey.state != Health::Unavailable {
            warn!("{}. Go on only if the store has lost entries for good", survey.verdict());
        }
        let Some(token) = token else {
            say!(
                "The store has {} ledgers, and {} damaged records.",
                salvage.state.len(),
                salvage.damaged
            );
            say!(
                "If the host has rolled it back, with the disks, later writes are lost and rbc cannot tell."
            );
            say!("Stop every volume on it. To accept that and go on, run this again with:\n");
            say!("  --accept-rollback {}", salvage.token());
            return Ok(());
        };
        if !salvage.token().eq_ignore_ascii_case(token.trim()) {
            bail!(
                "the token is not for what the store has now; run `rbc ledger refound` to see the present one"
            );
        }
        let present = self.coordinator.roster().await?.current;
        let operator = args.operator(Some(&present))?;
        let recruits = args.recruit(&*self.network, Some(&present)).await?;
        let identity = found(&*self.store, &self.network, &operator, &recruits, salvage).await?;
        warn!(
            "the ledger has a new identity, which records your consent. Set `ledger` to this on every node"
        );
        say!("{}", LedgerUrl { nimble: Some(identity), ..self.url.clone() });
        Ok(())
    }
}
