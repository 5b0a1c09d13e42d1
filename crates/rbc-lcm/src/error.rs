use borsh::{BorshDeserialize, BorshSerialize};

use crate::{MAX_CLIENTS, MAX_OPERATION_BYTES};

/// Some of these travel in replies, so add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, BorshSerialize, BorshDeserialize)]
pub enum Error {
    /// The alarm. It is final, and no honest crash causes it.
    #[error("the server's state has been rolled back or forked; stop, and tell the administrator")]
    Forked,
    /// The client has been restored from an old copy.
    #[error(
        "this client's saved state is older than what the server has seen of it; have the administrator replace it, or found a new group if the others are no majority"
    )]
    Outdated,
    /// The reply is not for the operation under way.
    #[error("the message is a repeat of an old one; drop it")]
    Replayed,
    /// A message or a state fails authentication, or does not decode.
    #[error("the data is damaged, or sealed with another key; check the key")]
    Unreadable,
    /// A message or a state has this later format version.
    #[error("the data has format version {0}; use a newer rbc-lcm")]
    Newer(u8),
    /// The last operation has not completed.
    #[error("an operation is under way; send its request again until it completes")]
    Busy,
    /// The operation exceeds [`MAX_OPERATION_BYTES`].
    #[error("an operation has at most {MAX_OPERATION_BYTES} bytes; split it")]
    TooLarge,
    /// A change of the group came before the last one was stable.
    #[error(
        "the group's last change is not stable yet; try again when a majority of clients has made two more operations"
    )]
    Unsettled,
    /// The group would be empty, or exceed [`MAX_CLIENTS`].
    #[error("a group has 1 to {MAX_CLIENTS} clients; add or remove another first")]
    GroupSize,
    /// The client to remove is not in the group.
    #[error("the group has no such client; check its number")]
    NoSuchClient,
}
