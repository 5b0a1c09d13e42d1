//! `rbc attach`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use rbc_config::{Attachment, Target};
use rbc_node::Status;
use tracing::Level;

use crate::cli::AttachArgs;
use crate::cli::shared::LogFormat;
use crate::progress::Progress;

pub(crate) fn run(target: &Target, args: &AttachArgs) -> anyhow::Result<()> {
    let (disk, via) = (args.disk.disk.clone(), args.disk.via.clone());
    let log = &args.disk.log;
    let format = if log.log_format == LogFormat::Json { "json" } else { "text" };
    let mut options =
        vec![format!("--log-level={}", log.log_level), format!("--log-format={format}")];
    options.extend(args.disk.overwrite.then(|| "--overwrite".into()));
    let has_log_options = log.log_format == LogFormat::Json || log.log_level != Level::INFO;
    if has_log_options && target.run_dir.is_locked() {
        warn!("the node already runs, and keeps the log's level and format that it started with");
    }
    let wanted = Attachment { disk, via, takeover: args.takeover, wait: args.wait, options };
    let mut bar = Progress::start();
    let show = move |status: &Status| match status.is_copying() {
        true => bar.advance("copying", status.progress),
        false => bar.wait(status.reason.as_deref().unwrap_or("starting")),
    };
    let device = rbc_config::attach(target, &wanted, show)?;
    Ok(io::stdout().write_all(&[device.as_os_str().as_bytes(), b"\n"].concat())?)
}
