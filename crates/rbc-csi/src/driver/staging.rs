//! The driver's note of what it has done with one volume on this machine.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::access::Access;
use crate::api::PodId;

const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Note {
    version: u32,
    pub(super) staging: Option<Staging>,
    /// By their paths.
    pub(super) targets: BTreeMap<PathBuf, Target>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Staging {
    /// The text of the reservation, which is new for each.
    pub(super) holder: String,
    pub(super) path: PathBuf,
    pub(super) access: Access,
    /// Once it is ready for pods.
    pub(super) device: Option<PathBuf>,
}

/// Where one pod has the volume.
#[derive(Serialize, Deserialize)]
pub(super) struct Target {
    /// Of the staging that it was made from.
    pub(super) holder: String,
    pub(super) is_read_only: bool,
    pub(super) pod: Option<PodId>,
}

impl Note {
    pub(super) fn read(file: &Path) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let read = || match fs::read(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => {
                let bytes = bytes?;
                let Head { version } = serde_json::from_slice(&bytes)?;
                ensure!(version <= VERSION, "a newer driver wrote it; install that one again");
                Ok(serde_json::from_slice(&bytes)?)
            }
        };
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    pub(super) fn write(&mut self, file: &Path) -> anyhow::Result<()> {
        self.version = VERSION;
        let partial =
            file.with_file_name(format!(".{}", file.file_name().unwrap_or_default().display()));
        fs::write(&partial, serde_json::to_vec(self)?)?;
        Ok(fs::rename(partial, file)?)
    }
}
