//! The errors that a caller tells from the rest.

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
    #[error("node {0:?} is the primary; run this there")]
    Elsewhere(String),
    /// The message and the exit status of a node that was started in the background.
    #[error("{0}")]
    Relayed(String, u8),
}

pub fn usage(message: impl ToString) -> anyhow::Error {
    CommandError::Usage(message.to_string()).into()
}
