//! The errors that a caller tells from the rest.

use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    /// The arguments or the configuration are wrong.
    #[error("{0}")]
    Usage(String),
    /// The running node belongs to another volume of the same name.
    #[error("{0}")]
    OtherVolume(String),
    /// The node does not answer, or refuses.
    #[error("{0}")]
    Unanswered(String),
    #[error("{0}")]
    Unproved(String),
    #[error(
        "node {0:?} is the primary; to replace it use --takeover, or to run as a backup use `rbc serve`"
    )]
    NotPrimary(String),
    /// The process that was started in the background.
    #[error("the node ended ({0})")]
    Ended(ExitStatus),
}

pub fn usage(message: impl ToString) -> anyhow::Error {
    CommandError::Usage(message.to_string()).into()
}
