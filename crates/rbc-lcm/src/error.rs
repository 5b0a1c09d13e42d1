use borsh::{BorshDeserialize, BorshSerialize};

use crate::{MAX_CLIENTS, MAX_OPERATION_BYTES};

/// Some of these travel in replies, so add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, BorshSerialize, BorshDeserialize)]
pub enum Error {
    /// The alarm. It is final, and no honest crash causes it.
    #[error("the server's state has been rolled back or forked; stop, and tell the administrator")]
    Forked,
    #[error(
        "this client's saved state is older than what the server has seen of it; have the administrator replace it, or found a new group if the others are no majority"
    )]
    Outdated,
    #[error("the message is a repeat of an old one; drop it")]
    Replayed,
    #[error("the data is damaged, or sealed with another key; check the key")]
    Unreadable,
    #[error("the data has format version {0}; use a newer rbc-lcm")]
    Newer(u8),
    #[error("an operation is under way; send its request again until it completes")]
    Busy,
    #[error("an operation has at most {MAX_OPERATION_BYTES} bytes; split it")]
    TooLarge,
    #[error(
        "the group's last change is not stable yet; try again when a majority of clients has made two more operations"
    )]
    Unsettled,
    #[error("a group has 1 to {MAX_CLIENTS} clients; add or remove another first")]
    GroupSize,
    #[error("the group has no such client; check its number")]
    NoSuchClient,
}
