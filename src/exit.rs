//! Errors that have an exit status of their own. Every other error exits with 1.

use std::io::Write;
use std::process::ExitCode;

use rbc_ledger::LedgerError;
use rbc_node::RegisterError;

use crate::redact;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Exit {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Unproved(String),
    #[error(
        "node {0:?} is the primary; to replace it use --takeover, or to run as a backup use `rbc serve`"
    )]
    NotPrimary(String),
    /// The background process's own message and status.
    #[error("{0}")]
    Node(String, u8),
}

/// What precedes an error on standard error.
pub(crate) const PREFIX: &str = "rbc: ";

pub(crate) fn usage(message: impl ToString) -> anyhow::Error {
    Exit::Usage(message.to_string()).into()
}

pub(crate) fn report(error: &anyhow::Error) -> ExitCode {
    writeln!(redact::Stderr, "{PREFIX}{error:#}").ok();
    ExitCode::from(match error.downcast_ref() {
        None if is_unproved(error) => 3,
        None => 1,
        Some(Exit::Usage(_)) => 2,
        Some(Exit::Unproved(_)) => 3,
        Some(Exit::NotPrimary(_)) => 4,
        Some(Exit::Node(_, status)) => *status,
    })
}

/// The parser quotes arguments, and its help shows the values of variables.
pub(crate) fn report_usage(error: &clap::Error) -> ExitCode {
    let plain = error.render().to_string();
    match redact::text(&plain) {
        // This keeps the colours.
        same if same == plain => error.print(),
        redacted if error.use_stderr() => std::io::stderr().write_all(redacted.as_bytes()),
        redacted => std::io::stdout().write_all(redacted.as_bytes()),
    }
    .ok();
    ExitCode::from(if error.use_stderr() { 2 } else { 0 })
}

fn is_unproved(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(LedgerError::Unproved(_)))
        || matches!(error.downcast_ref(), Some(RegisterError::Unproved(_)))
}
