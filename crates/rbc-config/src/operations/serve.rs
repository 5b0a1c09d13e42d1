//! Running a node as its configuration says.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use rbc_daemon::{
    Bequest, Commands, Options, RestartStep, StartError, Successor, Via, check_restart,
};
use rbc_node::RegisterError;

use crate::access::Access;
use crate::attester::attester;
use crate::blocking::block_on;
use crate::error::usage;
use crate::exposure::LedgerProbe;
use crate::inspection::Inspector;
use crate::names::is_loopback;
use crate::target::Target;
use crate::{guest, key, key_file};

/// Returns once the node has stopped, and after a restart what this process must
/// become. `locked` is how locking its memory went.
pub fn serve(
    target: Target,
    disk: Option<&Path>,
    via: Via,
    overwrite: bool,
    commands: Commands,
    locked: io::Result<()>,
    step: Option<RestartStep>,
) -> anyhow::Result<Option<Successor>> {
    let program = rbc_daemon::installed_program()?;
    let bequest = step.map(|_| Bequest::receive()).transpose();
    let bequest = bequest.context("cannot read what the running node has handed on")?;
    let disk = target.disk(disk)?;
    let Target { config, node, run_dir, .. } = target;
    let mut ledger = Access::read(&config)?;
    ledger.is_patient = step == Some(RestartStep::Check);
    guest::check(&locked, config.is_attested())?;
    // Even a node that was started for NBD can be given a kernel device later.
    if rustix::process::geteuid().is_root() {
        stay_out_of_reclaim(matches!(via, Via::Nbd(_)));
    }
    let other = || usage("the configuration is now for another volume; undo that");
    let key = match &bequest {
        Some(bequest) => Some(config.pin().open(bequest.key.clone()).ok_or_else(other)?),
        None => key::for_node(&config)?,
    };
    let files = [&config.key_file, &config.etcd_key].into_iter().flatten();
    files.for_each(|file| key_file::tighten(&config.resolve(file)));
    let inspector = Inspector::new(&config, &disk, &program);
    let options = Options {
        program,
        pin: config.pin(),
        key,
        attester: attester(&config, &ledger)?,
        settings: config.settings(&node),
        store: config.store_options(),
        engine: config.io,
        volume: config.name.clone(),
        link: config.link.clone().unwrap_or_else(|| config.name.clone()),
        addresses: config.nodes.clone(),
        listen: config.listen.clone(),
        metrics: config.metrics.clone(),
        is_beside_ledger: config
            .nodes
            .get(&node)
            .is_some_and(|own| !is_loopback(own) && config.ledger.backend.is_only_at(own)),
        disk,
        // It was meant for the disk as that was then.
        overwrite: overwrite && step.is_none(),
        via,
        commands,
        run_dir,
        inspect: {
            let inspector = inspector.clone();
            Arc::new(move || inspector.inspect())
        },
        ledger: Box::new(move |keys| {
            let probe = LedgerProbe::new(&ledger, keys).map_err(|error| error.to_string())?;
            tokio::spawn(inspector.clone().probe_ledger(probe));
            ledger.open(keys).map_err(|error| error.to_string())
        }),
    };
    let ended = match bequest {
        Some(bequest) if step == Some(RestartStep::Check) => {
            return block_on(async { Ok(check_restart(options, bequest).await.map(|()| None)?) });
        }
        bequest => rbc_daemon::run(options, bequest),
    };
    ended.map_err(|error| match error {
        StartError::UnknownNode(..)
        | StartError::NoAddress(_)
        | StartError::LedgerSettings(_)
        | StartError::Dismissed(_)
        | StartError::Ledger(
            RegisterError::NotFound
            | RegisterError::Forged
            | RegisterError::Damaged
            | RegisterError::Moved(_)
            | RegisterError::Arriving
            | RegisterError::Destroyed
            | RegisterError::Newer(_)
            | RegisterError::UnknownFeature(_),
        ) => usage(error),
        error => anyhow!("{error}"),
    })
}

/// The kernel frees memory by writing to the device, so this process must never wait for that.
fn stay_out_of_reclaim(quietly: bool) {
    // Every thread that starts from here on inherits it.
    if let Err(error) = rustix::process::configure_io_flusher_behavior(true)
        && !quietly
    {
        tracing::warn!(
            "cannot set PR_SET_IO_FLUSHER ({error}), so low memory could hang the device; grant CAP_SYS_RESOURCE"
        );
    }
}
