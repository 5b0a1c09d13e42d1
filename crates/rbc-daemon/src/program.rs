//! Running rbc from rbc: where it is installed, and what it has said when it failed.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// What precedes an error on standard error.
pub const ERROR_PREFIX: &str = "rbc: ";
const STEP_OPTION: &str = "--restart-step";

/// The path by which this program was started. Unlike `current_exe` it keeps links, which an upgrade
/// may point elsewhere. Call it early, before that can have happened.
pub fn installed_program() -> io::Result<PathBuf> {
    let (running, name) =
        (std::env::current_exe()?, std::env::args_os().next().unwrap_or_default());
    let search = std::env::var_os("PATH").unwrap_or_default();
    let folders = match name.as_encoded_bytes().contains(&b'/') {
        true => vec![PathBuf::new()],
        false => std::env::split_paths(&search).collect(),
    };
    let mut paths =
        folders.iter().filter_map(|folder| std::path::absolute(folder.join(&name)).ok());
    let named = paths.find(|path| path.canonicalize().is_ok_and(|file| file == running));
    Ok(named.unwrap_or(running))
}

/// `program` with this process's arguments, for that `step` of a restart.
pub(crate) fn again(program: &Path, step: &str) -> Command {
    let mut arguments = std::env::args_os().skip(1).peekable();
    if arguments.next_if_eq(STEP_OPTION).is_some() {
        arguments.next();
    }
    let mut command = Command::new(program);
    command.args([STEP_OPTION, step]).args(arguments);
    command
}

/// The error that ends what rbc has `printed`, without the log before it.
pub fn last_error(printed: &str) -> Option<&str> {
    let after_log = || Some(printed.split_once(&format!("\n{ERROR_PREFIX}"))?.1);
    printed.strip_prefix(ERROR_PREFIX).or_else(after_log).map(str::trim_end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_told_from_the_log_before_it() {
        assert_eq!(last_error("rbc: it is\n  gone\n"), Some("it is\n  gone"));
        assert_eq!(last_error("WARN rbc: no lock\nrbc: it is gone\n"), Some("it is gone"));
        assert_eq!(last_error("WARN rbc: no lock\n"), None);
    }
}
