//! `rbc ledger`.

use anyhow::{Context, bail, ensure};
use rbc_config::{CommandError, EndorserState, Health, NimbleLedger, Recruiting, Survey, usage};
use rbc_daemon::word;

use crate::cli::{Common, LedgerCommand, LogArgs, LogFormat, RecruitArgs, WhichLedger};
use crate::logging;
use crate::output::say_json;

pub(crate) async fn run(common: &Common, command: LedgerCommand) -> anyhow::Result<()> {
    logging::start(&LogArgs { log_format: LogFormat::Text, log_level: tracing::Level::WARN });
    match command {
        LedgerCommand::Init { store: backend, etcd, recruits } => {
            say!("{}", NimbleLedger::create(backend, &etcd.into(), &recruiting(recruits)).await?);
        }
        LedgerCommand::Status { ledger, json } => {
            let survey = open(common, ledger)?.survey().await?;
            if json {
                say_json(&survey)?
            } else {
                show(&survey)
            }
            match survey.state {
                Health::Unavailable => bail!(CommandError::Unproved(survey.verdict())),
                // A program reads the state, as it does a volume's.
                Health::Degraded | Health::Replacing if !json => bail!(survey.verdict()),
                _ => {}
            }
        }
        LedgerCommand::Replace { ledger, recruits, resume } => {
            let ledger = open(common, ledger)?;
            ledger.replace((!resume).then_some(&recruiting(recruits))).await?;
            let survey = ledger.survey().await.inspect(show)?;
            ensure!(
                survey.state == Health::Healthy,
                "the ledger is not whole: {}",
                survey.verdict()
            );
        }
        LedgerCommand::Refound { ledger, recruits, accept_rollback } => {
            refound(&open(common, ledger)?, &recruiting(recruits), accept_rollback).await?;
        }
    }
    Ok(())
}

fn open(common: &Common, which: WhichLedger) -> anyhow::Result<NimbleLedger> {
    match &which.ledger {
        Some(url) => NimbleLedger::at(url, &which.etcd.into()),
        None if which.etcd.etcd_ca.is_some() => Err(usage("--etcd-ca goes with --ledger")),
        None => NimbleLedger::of(
            &common.config().context("name the ledger with --ledger, or a volume on it")?,
        ),
    }
}

fn recruiting(RecruitArgs { endorsers, key, policy, vouch, force }: RecruitArgs) -> Recruiting {
    Recruiting { endorsers, key, policy, vouch, force, warn: |text| warn!("{text}") }
}

async fn refound(
    ledger: &NimbleLedger,
    args: &Recruiting,
    token: Option<String>,
) -> anyhow::Result<()> {
    let (salvage, survey) = (ledger.salvage().await?, ledger.survey().await?);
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
    let url = ledger.refound(args, salvage, &token).await?;
    warn!(
        "the ledger has a new identity, which records your consent. Set `ledger` to this on every node"
    );
    say!("{url}");
    Ok(())
}

fn show(survey: &Survey) {
    let line = |label: &str, text: &str| say!("{label:<10} {text}");
    line("state", &format!("{}: {}", word(survey.state), survey.verdict()));
    line("identity", &survey.identity);
    line("view", &format!("{}; {}", survey.view, survey.vouching()));
    for old in &survey.refounded_from {
        line("refounded", &format!("from {old}, by consent"));
    }
    for EndorserState { address, problem, .. } in &survey.endorsers {
        line("endorser", &format!("{address}: {}", problem.as_deref().unwrap_or("alive")));
    }
}
