//! `rbc serve`.

use anyhow::anyhow;
use rbc_daemon::{Options, StartError, Via};
use rbc_node::RegisterError;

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
    // Without this, a thread that allocates could wait for the write-back that it is serving.
    // Every thread that starts from here on inherits it.
    if let Err(error) = rustix::process::configure_io_flusher_behavior(true)
        && !matches!(via, Via::Nbd(_))
        && rustix::process::geteuid().is_root()
    {
        tracing::warn!(
            "cannot set PR_SET_IO_FLUSHER ({error}), so low memory could hang the device; grant CAP_SYS_RESOURCE"
        );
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
