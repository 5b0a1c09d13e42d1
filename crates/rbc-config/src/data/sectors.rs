//! Which sector size an image's partition table or file system needs.

use std::collections::BTreeMap;
use std::path::Path;

use rbc_types::{BLOCK, SectorSize};

/// What an image needs, and why.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Need {
    Size(SectorSize, String),
    /// It holds something that cannot be looked into.
    Unknown(String),
    Any,
}

/// `own` is the sector size of a device. A file is taken to have 512.
pub(super) fn need(image: &Path, own: Option<SectorSize>) -> std::io::Result<Need> {
    match rbc_loop::run_program("blkid", &["--probe", "--output", "export"], image, None) {
        // It fails silently if it finds nothing.
        Err(error) if error.to_string().is_empty() => Ok(Need::Any),
        probed => Ok(judge(&probed?, own)),
    }
}

fn judge(probed: &str, own: Option<SectorSize>) -> Need {
    let found = BTreeMap::from_iter(probed.lines().filter_map(|line| line.split_once('=')));
    let (table, kind) =
        (found.get("PTTYPE").copied(), found.get("TYPE").copied().unwrap_or_default());
    let least = found.get("BLOCK_SIZE").and_then(|bytes| bytes.parse::<usize>().ok());
    match (table, least) {
        // A GPT's first sector, without the GPT where sectors of this size would have it.
        (Some("PMBR"), _) => {
            let other =
                if own == Some(SectorSize::Block) { SectorSize::Small } else { SectorSize::Block };
            Need::Size(other, "gpt partition table".into())
        }
        (Some(table), _) => {
            Need::Size(own.unwrap_or(SectorSize::Small), format!("{table} partition table"))
        }
        (None, Some(least)) if least < BLOCK => {
            Need::Size(SectorSize::Small, format!("{kind} file system"))
        }
        _ if matches!(found.get("USAGE"), Some(&"raid" | &"crypto")) => Need::Unknown(kind.into()),
        _ => Need::Any,
    }
}
