//! Makes sure that a command runs beside the primary.

use anyhow::anyhow;
use rbc_node::{Role, Status};

use crate::error::CommandError;
use crate::target::Target;

/// The node's status, unless another is the primary.
pub(super) fn status(target: &Target) -> anyhow::Result<Status> {
    let status = target.status()?.node;
    match &status.primary {
        Some(_) if status.role == Role::Primary => Ok(status),
        Some(primary) => Err(CommandError::Elsewhere(primary.clone()).into()),
        None => Err(anyhow!("the node is waiting: {}", status.reason.unwrap_or_default())),
    }
}
