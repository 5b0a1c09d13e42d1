//! `rbc ledger` and `rbc endorser`.

use std::io;

use anyhow::{Context, bail, ensure};
use rbc_config::{
    CommandError, Config, Destination, EndorserOptions, EndorserState, Health, Height, Heights,
    LedgerFiles, NimbleLedger, Recruiting, Survey, block_on, move_ledger, sealed_credentials,
    usage,
};
use rbc_daemon::word;

use crate::cli::Common;
use crate::cli::ledger::{EndorserArgs, LedgerCommand, RecruitArgs, WhichLedger};
use crate::cli::shared::{LogArgs, LogFormat, Trust};
use crate::output::say_json;
use crate::{backlog, logging};

pub(crate) fn endorse(
    common: &Common,
    args: EndorserArgs,
    locked: io::Result<()>,
) -> anyhow::Result<()> {
    backlog::start()?;
    logging::start(&args.log);
    let EndorserArgs { listen, policy, machine_key, operator, .. } = args;
    let (trusts_host, run_root) =
        (args.trust_host_with.contains(&Trust::Key), common.run_dir.clone());
    let options = EndorserOptions { listen, policy, machine_key, trusts_host, operator, run_root };
    block_on(rbc_config::endorse(&options, locked))
}

pub(crate) fn run(common: &Common, command: LedgerCommand) -> anyhow::Result<()> {
    logging::start(&LogArgs { log_format: LogFormat::Text, log_level: tracing::Level::WARN });
    match command {
        LedgerCommand::Init { store, access, recruits } => {
            let url = block_on(NimbleLedger::create(store, &access.into(), &recruiting(recruits)))?;
            say!("{url}");
            Ok(())
        }
        LedgerCommand::Status { ledger, json } => {
            block_on(async { status(&open(common, ledger)?, json).await })
        }
        LedgerCommand::Replace { ledger, recruits, resume } => block_on(async {
            let ledger = open(common, ledger)?;
            ledger.replace((!resume).then_some(&recruiting(recruits))).await?;
            let survey = ledger.survey().await.inspect(show)?;
            ensure!(
                survey.state == Health::Healthy,
                "the ledger is not whole: {}",
                survey.verdict()
            );
            Ok(())
        }),
        LedgerCommand::Refound { ledger, recruits, accept_rollback } => block_on(async {
            refound(&open(common, ledger)?, &recruiting(recruits), accept_rollback).await
        }),
        LedgerCommand::Move { to, access, force, .. } => {
            relocate(common.config()?, &Destination { url: to, files: access.into(), force })
        }
        LedgerCommand::Credentials { .. } => {
            sealed_credentials(&common.config()?).map(|line| say!("{line}"))
        }
    }
}

fn open(common: &Common, which: WhichLedger) -> anyhow::Result<NimbleLedger> {
    match (&which.ledger, which.access.into()) {
        (Some(url), files) => NimbleLedger::at(url, &files),
        (None, files) if files != LedgerFiles::default() => {
            Err(usage("--etcd-ca goes with --ledger, and so does --bucket-ca"))
        }
        (None, _) => NimbleLedger::of(
            &common.config().context("name the ledger with --ledger, or a volume on it")?,
        ),
    }
}

fn recruiting(
    RecruitArgs { endorsers, key, policy, vouch, rejoin, force }: RecruitArgs,
) -> Recruiting {
    Recruiting { endorsers, key, policy, vouch, rejoin, force, warn: |text| warn!("{text}") }
}

fn relocate(config: Config, to: &Destination) -> anyhow::Result<()> {
    let then = if config.is_attested() {
        "start the nodes, and run `rbc provision`"
    } else {
        "and start the nodes"
    };
    let lines = move_ledger(config, to)?;
    warn!(
        "the volume has moved. Put this into every configuration, in place of `ledger` and its TLS files and credentials, {then}"
    );
    say!("{}", lines.join("\n"));
    Ok(())
}

async fn status(ledger: &NimbleLedger, json: bool) -> anyhow::Result<()> {
    let survey = ledger.survey().await?;
    if json {
        say_json(&survey)?
    } else {
        show(&survey)
    }
    match survey.state {
        Health::Unavailable => bail!(CommandError::Unproved(survey.verdict())),
        // A program reads the state, as it does a volume's.
        Health::Degraded | Health::Replacing if !json => bail!(survey.verdict()),
        _ => Ok(()),
    }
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
        show_heights(&ledger.heights(&salvage).await?);
        say!(
            "If the host has rolled it back, with the disks, later writes are lost and rbc cannot tell."
        );
        say!("Stop every volume on it. To accept that and go on, run this again with:\n");
        say!("  --accept-rollback {}", salvage.token());
        return Ok(());
    };
    let heights = ledger.heights(&salvage).await?;
    heights.ledgers.iter().filter(|it| it.later.is_some()).for_each(|it| warn!("{}", describe(it)));
    let url = ledger.refound(args, salvage, &token).await?;
    warn!(
        "the ledger has a new identity, which records your consent. Set `ledger` to this on every node"
    );
    say!("{url}");
    Ok(())
}

fn describe(Height { name, stored, later }: &Height) -> String {
    let mut line = format!("{name}: height {stored}");
    line.extend(later.as_ref().map(|(endorser, height)| {
        format!(", BEHIND: endorser {endorser} has signed for entry {height}")
    }));
    line
}

fn show_heights(Heights { ledgers, survivors }: &Heights) {
    ledgers.iter().for_each(|ledger| say!("  {}", describe(ledger)));
    if ledgers.iter().any(|ledger| ledger.later.is_some()) {
        say!("The store is OLD. Put back the true one if you can.");
    } else if survivors.is_empty() {
        say!(
            "No endorser that answers remembers them, so nothing shows whether these are the latest."
        );
    } else {
        say!("These endorsers have survived, and know of nothing later: {}.", survivors.join(", "));
    }
}

fn show(survey: &Survey) {
    let line = |label: &str, text: &str| say!("{label:<10} {text}");
    line("state", &format!("{}: {}", word(survey.state), survey.verdict()));
    line("identity", &survey.identity);
    line("view", &format!("{}; {}", survey.view, survey.vouching()));
    line("operator", &survey.operator);
    match survey.rejoin_by {
        Some(means) => line(
            "restarts",
            &format!("endorsers come back by themselves, by their {}", means.replace('-', " ")),
        ),
        None => line("restarts", "each needs `rbc ledger replace`, with the operator's key"),
    }
    line(
        "break-in",
        match survey.survives_break_in {
            true => "one machine is not enough to roll it back",
            false => {
                "one machine, with the host's help, is enough to roll it back; 4 or 6 endorsers prevent that"
            }
        },
    );
    survey.machine_keys.iter().for_each(|key| line("machine", key));
    for old in &survey.refounded_from {
        line("refounded", &format!("from {old}, by consent"));
    }
    for EndorserState { address, problem, .. } in &survey.endorsers {
        line("endorser", &format!("{address}: {}", problem.as_deref().unwrap_or("alive")));
    }
}
