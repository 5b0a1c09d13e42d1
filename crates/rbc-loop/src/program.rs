//! Runs the system's tools on a device that this process must not open itself.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

/// Returns what `program` printed. It blocks, and kills the program once `patience` has passed.
pub fn run_program(
    program: &str,
    options: &[&str],
    path: &Path,
    patience: Option<Duration>,
) -> io::Result<String> {
    let first = patience.map_or(program, |_| "timeout");
    let mut command = Command::new(first);
    if let Some(patience) = patience {
        command.args(["--signal=KILL", &format!("{}s", patience.as_secs_f64()), program]);
    }
    let mut search = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    search.push(":/usr/sbin:/sbin");
    command.env("PATH", search).args(options).arg(path).stdin(Stdio::null());
    let output = command.output().map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot run {first}: {error}; install the package that has it"),
        )
    })?;
    match (output.status.code(), patience) {
        (Some(0), _) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        (None | Some(124 | 137), Some(patience)) => Err(io::Error::new(
            io::ErrorKind::TimedOut,
            format!("{program} hung for {patience:?}; see the kernel's log"),
        )),
        _ => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end().to_owned())),
    }
}
