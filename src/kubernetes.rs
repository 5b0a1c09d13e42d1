//! `rbc kubernetes`.

use rbc_config::block_on;
use rbc_csi::{DriverOptions, GuardOptions};

use crate::cli::Common;
use crate::cli::kubernetes::KubernetesCommand::{self, Csi, Guard};
use crate::{backlog, logging};

pub(crate) fn run(common: &Common, command: KubernetesCommand) -> anyhow::Result<()> {
    let (Csi { pod, .. } | Guard { pod, .. }) = &command;
    backlog::start()?;
    logging::start(&pod.log);
    let (node, run_root) = (
        pod.node.clone(),
        common.run_dir.clone().unwrap_or_else(|| rbc_config::SYSTEM_RUN_DIR.into()),
    );
    match command {
        Csi { name, volumes, socket, .. } => {
            let own = volumes.iter().filter_map(|it| it.strip_suffix(&format!("@{node}")));
            let volumes = own.map(String::from).collect();
            block_on(rbc_csi::drive(DriverOptions { name, node, volumes, socket, run_root }))
        }
        Guard { namespace, release, volumes, update: updates, ready_file, .. } => {
            let options =
                GuardOptions { namespace, release, node, volumes, updates, ready_file, run_root };
            block_on(rbc_csi::guard(options))
        }
    }
}
