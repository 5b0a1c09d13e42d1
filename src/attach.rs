//! `rbc attach`.

use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;

use rbc_config::{Attachment, Target};
use rbc_node::Status;
use tracing::Level;

use crate::cli::shared::LogFormat;
use crate::cli::{AttachArgs, DiskArgs};
use crate::progress::Progress;

pub(crate) fn run(target: &Target, args: &AttachArgs) -> anyhow::Result<()> {
    let (disk, via) = (args.disk.disk.clone(), args.disk.via.clone());
    let log = &args.disk.log;
    let format = if log.log_format == LogFormat::Json { "json" } else { "text" };
    let mut options =
        vec![format!("--log-level={}", log.log_level), format!("--log-format={format}")];
    options.extend(args.disk.overwrite.then(|| "--overwrite".into()));
    let DiskArgs { on_promote, on_demote, hook_timeout, .. } = &args.disk;
    options.extend(on_promote.iter().map(|command| format!("--on-promote={command}")));
    options.extend(on_demote.iter().map(|command| format!("--on-demote={command}")));
    options.push(format!("--hook-timeout={}", hook_timeout.as_secs_f64()));
    if (on_promote.is_some() || on_demote.is_some()) && target.run_dir.is_locked() {
        warn!(
            "the node already runs, and keeps the --on-promote and --on-demote that it started with"
        );
    }
    let has_log_options = log.log_format == LogFormat::Json || log.log_level != Level::INFO;
    if has_log_options && target.run_dir.is_locked() {
        warn!("the node already runs, and keeps the log's level and format that it started with");
    }
    let is_at_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
    let confirm = is_at_terminal.then_some(confirm as _);
    let (takeover, wait) = (args.takeover, args.wait);
    let wanted = Attachment { disk, via, takeover, wait, confirm, options };
    let mut bar = Progress::start();
    let show = move |status: &Status| match status.is_copying() {
        true => bar.advance("copying", status.progress),
        false => bar.wait(status.reason.as_deref().unwrap_or("starting")),
    };
    let device = rbc_config::attach(target, &wanted, show)?;
    Ok(io::stdout().write_all(&[device.as_os_str().as_bytes(), b"\n"].concat())?)
}

fn confirm(primary: &str, user: &str) -> anyhow::Result<()> {
    write!(
        io::stderr(),
        "\nThe primary {primary:?} answers, and its device is in use: {user}.\nA takeover is a power cut for it, and `rbc switchover` is not. Take over all the same? [y/N] "
    )?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    anyhow::ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "node {primary:?} stays the primary, and this node runs as a backup"
    );
    Ok(())
}
