//! Errors that have an exit status of their own. Every other error exits with 1.

use std::io::Write;
use std::process::ExitCode;

use rbc_config::{CommandError, redact};
use rbc_daemon::ERROR_PREFIX;
use rbc_ledger::LedgerError;
use rbc_node::RegisterError;

use crate::output::Stderr;

/// An error may quote its input.
const MAX_MESSAGE_BYTES: usize = 8192;

pub(crate) fn report(error: &anyhow::Error) -> ExitCode {
    // Secrets go first, because half of one would not be known for what it is.
    let mut message = redact::text(&format!("{error:#}")).to_string();
    if message.len() > MAX_MESSAGE_BYTES {
        let kept = MAX_MESSAGE_BYTES / 2;
        let cut =
            message.floor_char_boundary(kept)..message.ceil_char_boundary(message.len() - kept);
        message.replace_range(cut.clone(), &format!(" [{} bytes are left out] ", cut.len()));
    }
    writeln!(Stderr, "{ERROR_PREFIX}{message}").ok();
    ExitCode::from(match error.downcast_ref() {
        Some(CommandError::Relayed(_, status)) => *status,
        Some(CommandError::Usage(_) | CommandError::OtherVolume(_)) => 2,
        Some(CommandError::Unproved(_)) => 3,
        Some(CommandError::NotPrimary(_) | CommandError::Elsewhere(_)) => 4,
        None if is_unproved(error) => 3,
        Some(CommandError::Unanswered(_)) | None => 1,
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
