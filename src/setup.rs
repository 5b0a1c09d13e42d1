//! `rbc setup`.

use rbc_config::{Config, Setup, Units, set_up};

use crate::cli::SetupArgs;

pub(crate) fn run(config: &Config, args: SetupArgs) -> anyhow::Result<()> {
    let SetupArgs { mount, options, services, root, .. } = args;
    let Units { node, target, files } = set_up(config, &Setup { mount, options, services, root })?;
    files.iter().for_each(|file| say!("Wrote {}", file.display()));
    say!(
        "\nRun the same on every node. Then, backups first:\n  systemctl enable {node} && systemctl restart {node}\nIf the volume has no file system yet, make one on the primary, and there run:\n  systemctl start {target}"
    );
    Ok(())
}
