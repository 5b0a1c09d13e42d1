//! `rbc serve`.

use anyhow::anyhow;
use rbc_daemon::{Options, StartError, Via};
use rbc_node::RegisterError;
use rustix::mm::{MlockAllFlags, mlockall};

use crate::cli::DiskArgs;
use crate::exit::usage;
use crate::target::Target;
use crate::{block_on, ledger, logging};

pub(crate) fn run(
    Target { config, node, run_dir, .. }: Target,
    args: DiskArgs,
) -> anyhow::Result<()> {
    logging::start();
    let via = args.via.unwrap_or(Via::Auto);
    // Even a node that was started for NBD can be given a kernel device later.
    if rustix::process::geteuid().is_root() {
        stay_out_of_reclaim(matches!(via, Via::Nbd(_)));
    }
    block_on(async {
        let options = Options {
            keys: config.keys()?,
            ledger: ledger::open(&config)?,
            settings: config.settings(&node),
            store: config.store_options(),
            engine: config.io,
            volume: config.name,
            addresses: config.nodes,
            listen: config.listen,
            disk: std::path::absolute(&args.disk).map_err(usage)?,
            overwrite: args.overwrite,
            via,
            run_dir,
        };
        rbc_daemon::run(options).await.map_err(|error| match error {
            StartError::UnknownNode(..)
            | StartError::Ledger(RegisterError::NotFound | RegisterError::Forged) => usage(error),
            error => anyhow!("{error}"),
        })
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
    // Otherwise its own code is evicted first, and there is no room to read it back.
    if let Err(error) = mlockall(MlockAllFlags::CURRENT | MlockAllFlags::ONFAULT)
        && !quietly
    {
        tracing::warn!(
            "cannot lock its code in memory ({error}), so low memory could hang the device; grant CAP_IPC_LOCK"
        );
    }
}
