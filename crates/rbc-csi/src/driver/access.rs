//! How a pod wants a volume.

use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::proto::VolumeCapability;
use crate::proto::volume_capability::{AccessType, Mode};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Access {
    Block,
    /// Without a kind, any file system is mounted, and a new one is ext4.
    Mount {
        kind: Option<String>,
        options: Vec<String>,
    },
}

impl TryFrom<Option<VolumeCapability>> for Access {
    type Error = Status;

    fn try_from(capability: Option<VolumeCapability>) -> Result<Self, Status> {
        let VolumeCapability { access_type, access_mode } = capability.unwrap_or_default();
        let access = match access_type {
            None => return Err(Status::invalid_argument("the volume's capability is missing")),
            Some(AccessType::Block(_)) => Self::Block,
            Some(AccessType::Mount(it)) => Self::Mount {
                kind: Some(it.fs_type.to_lowercase()).filter(|kind| !kind.is_empty()),
                options: it.mount_flags,
            },
        };
        match access_mode.unwrap_or_default().mode() {
            Mode::SingleNodeWriter | Mode::SingleNodeReaderOnly => Ok(access),
            Mode::Unknown => Err(Status::failed_precondition(
                "only one node can use an rbc volume; claim it with ReadWriteOnce",
            )),
        }
    }
}
