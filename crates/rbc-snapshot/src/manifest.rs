//! Manifests: what a snapshot is of, and the top of its tree.

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use rbc_crypto::sha256;
use rbc_recovery::Newest;
use rbc_types::{Digest, MAX_BLOCKS, SnapshotId, VolumeId};

use crate::error::{Result, SnapshotError, damaged};
use crate::tree::Child;
use crate::{Objects, Repository, envelope};

const MAGIC: &[u8; 8] = b"rbc snap";
const FOLDER: &str = "snapshots";
const MAX_BYTES: u64 = 16 << 10;
/// Over ten years of hourly ones.
const MAX_SNAPSHOTS: usize = 100_000;

/// What a listing says of a snapshot. Nothing vouches for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub volume: VolumeId,
    /// Of its run. Later is higher.
    pub number: u64,
    pub id: SnapshotId,
}

/// What the primary says of a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Facts {
    /// Seconds since 1970, by the host's clock.
    pub time: u64,
    pub note: String,
    pub blocks: u64,
    pub sector_size: u32,
    /// The instant, in the volume's history.
    pub ballot: u64,
    pub write_index: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Manifest {
    pub(crate) number: u64,
    pub(crate) facts: Facts,
    pub(crate) added_bytes: u64,
    pub(crate) root: Child,
}

/// An authentic manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    name: Name,
    hash: Digest,
    pub(crate) manifest: Manifest,
}

impl Name {
    /// Those of one `volume`, or of all that share the store, the oldest of each first.
    pub async fn list(objects: &dyn Objects, volume: Option<VolumeId>) -> Result<Vec<Self>> {
        let folder = volume.map_or(FOLDER.to_owned(), |volume| format!("{FOLDER}/{volume}"));
        let listed = objects.list(&folder).await?;
        let mut names = Vec::from_iter(listed.iter().filter_map(|(name, _)| Self::parse(name)));
        if names.len() > MAX_SNAPSHOTS {
            let excess = format!("it lists over {MAX_SNAPSHOTS} snapshots, which is the limit");
            return Err(SnapshotError::Store(excess));
        }
        names.retain(|name| volume.is_none_or(|volume| volume == name.volume));
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    pub(crate) fn of(volume: VolumeId, newest: &Newest) -> Self {
        Self { volume, number: newest.number, id: newest.id() }
    }

    pub(crate) fn path(&self) -> String {
        format!("{FOLDER}/{}/{:016x}-{}", self.volume, self.number, self.id)
    }

    fn parse(path: &str) -> Option<Self> {
        let (volume, file) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('/')?;
        let (number, id) = file.split_once('-')?;
        let [volume, id] = [volume, id].map(|digits| hex::FromHex::from_hex(digits).ok());
        let name = Self {
            volume: VolumeId(volume?),
            number: u64::from_str_radix(number, 16).ok()?,
            id: SnapshotId(id?),
        };
        (name.path() == path).then_some(name)
    }
}

impl Snapshot {
    pub fn name(&self) -> Name {
        self.name
    }

    pub fn facts(&self) -> &Facts {
        &self.manifest.facts
    }

    /// What its run has put into the repository.
    pub fn added_bytes(&self) -> u64 {
        self.manifest.added_bytes
    }

    /// What the ledger keeps of it.
    pub fn as_newest(&self) -> Newest {
        Newest { number: self.name.number, hash: self.hash, time: self.facts().time }
    }
}

impl Repository {
    pub async fn snapshot(&self, name: Name) -> Result<Snapshot> {
        let what = format!("snapshot {}", name.id);
        let sealed = self.packs.objects.get(&name.path(), 0..MAX_BYTES).await?;
        let sealed = sealed.ok_or_else(|| SnapshotError::Gone(name.id.to_string()))?;
        let (hash, wrong) =
            (sha256(&sealed), || damaged(format!("{what} is not what was written")));
        if SnapshotId::of(hash) != name.id {
            return Err(wrong());
        }
        let manifest: Option<Manifest> = envelope::open(&self.packs.keys, MAGIC, &what, &sealed)?;
        let manifest = manifest.ok_or_else(|| SnapshotError::WrongKey(what.clone()))?;
        if manifest.number != name.number || manifest.facts.blocks > MAX_BLOCKS {
            return Err(wrong());
        }
        Ok(Snapshot { name, hash, manifest })
    }

    /// Stores it, and reads it back.
    pub(crate) async fn publish(&self, manifest: &Manifest) -> Result<Snapshot> {
        let sealed = Bytes::from(envelope::seal(&self.packs.keys, &*self.runtime, MAGIC, manifest));
        let id = SnapshotId::of(sha256(&sealed));
        let name = Name { volume: self.volume(), number: manifest.number, id };
        self.packs.objects.put(&name.path(), sealed).await?;
        self.snapshot(name).await.map_err(|error| match error {
            SnapshotError::Store(_) => error,
            _ => SnapshotError::Store(format!("it has taken {}, but not kept it", name.path())),
        })
    }
}
