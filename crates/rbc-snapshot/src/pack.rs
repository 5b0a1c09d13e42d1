//! Packs, and reading blobs from them.
//!
//! A blob keeps its address for good. `prune` *thins* a pack into a new *generation*, which has a
//! table and only the blobs that are still needed, and then deletes the older ones. So a reader
//! whose pack has gone looks for a later generation.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use bytes::Bytes;
use futures::future::try_join_all;
use lru::LruCache;
use rbc_crypto::{Keys, ObjectKey};
use rbc_types::{BLOCK, Mutex, Runtime, VolumeId};
use tokio::sync::Semaphore;

use crate::error::{Result, SnapshotError, damaged};
use crate::{Objects, envelope};

pub(crate) const PACK_BYTES: usize = 8 << 20;
/// A block's size in a pack.
pub(crate) const SLOT_BYTES: u32 = (BLOCK + ObjectKey::TAG_BYTES) as u32;
/// Blobs that are at most this far apart share a request, which has at most this much.
const GAP_BYTES: u64 = 64 << 10;
const SPAN_BYTES: u64 = 2 << 20;
const REQUESTS: usize = 24;
const TABLE_MAGIC: &[u8; 8] = b"rbc thin";
const MAX_TABLE_BYTES: u64 = 1 << 20;
const CACHED_TABLES: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// How often a reader looks again for a pack that it cannot read.
const LOOKS: usize = 3;
/// It tries this many generations of a pack, and remembers those of this many packs (2 TiB).
const GENERATIONS: usize = 3;
const CACHED_PACKS: usize = 1 << 18;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, BorshSerialize, BorshDeserialize,
)]
pub(crate) struct PackId {
    pub(crate) run: u64,
    /// It is random, and the pack's key comes from it (R1).
    pub(crate) salt: [u8; 12],
}

/// Sealed bytes, by their place in the pack as it was first written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(crate) struct Blob {
    pub(crate) pack: PackId,
    pub(crate) offset: u32,
    pub(crate) length: u32,
}

/// For each stretch that a thinned pack has kept, by its first offset: where it now is, and its length.
type Table = BTreeMap<u32, (u64, u32)>;
/// The generations of those of a run's packs that have been thinned, the newest first.
type Generations = Arc<BTreeMap<PackId, Vec<u32>>>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Opened,
    Sealed,
}

pub(crate) struct Packs {
    pub(crate) objects: Arc<dyn Objects>,
    pub(crate) keys: Arc<Keys>,
    requests: Semaphore,
    generations: Mutex<BTreeMap<u64, Generations>>,
    listing: tokio::sync::Mutex<()>,
    tables: Mutex<LruCache<(PackId, u32), Arc<Table>>>,
}

pub(crate) fn packs_folder(volume: VolumeId) -> String {
    format!("packs/{volume}")
}

pub(crate) fn run_folder(volume: VolumeId, run: u64) -> String {
    format!("{}/{run:016x}", packs_folder(volume))
}

impl PackId {
    pub(crate) fn name(self, volume: VolumeId, generation: u32) -> String {
        let whole = format!("{}/{}", run_folder(volume, self.run), hex::encode(self.salt));
        if generation == 0 { whole } else { format!("{whole}.{generation}") }
    }

    /// With its generation. `None` for a name that rbc does not give.
    pub(crate) fn parse(volume: VolumeId, name: &str) -> Option<(Self, u32)> {
        let mut parts = name.rsplit('/');
        let (file, run) = (parts.next()?, u64::from_str_radix(parts.next()?, 16).ok()?);
        let (salt, generation) = file.split_once('.').unwrap_or((file, "0"));
        let pack = Self { run, salt: hex::FromHex::from_hex(salt).ok()? };
        let generation = generation.parse().ok()?;
        (pack.name(volume, generation) == name).then_some((pack, generation))
    }

    pub(crate) fn key(self, keys: &Keys) -> ObjectKey {
        keys.pack_key(&envelope::encode(&self))
    }
}

impl Blob {
    pub(crate) fn end(self) -> u64 {
        u64::from(self.offset) + u64::from(self.length)
    }
}

/// A generation with `blobs` alone, which are of one pack and in order, and have these `sealed` bytes.
pub(crate) fn thinned(
    keys: &Keys,
    runtime: &dyn Runtime,
    blobs: &[Blob],
    sealed: &[Vec<u8>],
) -> Bytes {
    let stretches = blobs.chunk_by(|a, b| a.end() == u64::from(b.offset));
    let stretch = |run: &[Blob]| (run[0].offset, run.iter().map(|blob| blob.length).sum::<u32>());
    let table = envelope::seal(keys, runtime, TABLE_MAGIC, &Vec::from_iter(stretches.map(stretch)));
    let mut bytes = [&(table.len() as u32).to_le_bytes()[..], &table].concat();
    bytes.reserve(sealed.iter().map(Vec::len).sum());
    sealed.iter().for_each(|blob| bytes.extend_from_slice(blob));
    bytes.into()
}

impl Packs {
    pub(crate) fn new(objects: Arc<dyn Objects>, keys: Arc<Keys>) -> Self {
        let (generations, listing) = Default::default();
        let (requests, tables) = (Semaphore::new(REQUESTS), LruCache::new(CACHED_TABLES));
        Self { objects, keys, requests, generations, listing, tables: Mutex::new(tables) }
    }

    /// The authentic bytes of `blobs`, in their order.
    pub(crate) async fn read(&self, blobs: &[Blob], form: Form) -> Result<Vec<Vec<u8>>> {
        let mut sorted = Vec::from_iter(blobs.iter().copied().zip(0..));
        sorted.sort_unstable();
        let are_close = |(a, _): &(Blob, usize), (b, _): &(Blob, usize)| {
            a.pack == b.pack
                && u64::from(b.offset) <= a.end() + GAP_BYTES
                && u64::from(a.offset) / SPAN_BYTES == u64::from(b.offset) / SPAN_BYTES
        };
        let spans = sorted.chunk_by(are_close).map(|span| span.iter().map(|it| it.0).collect());
        let reads = Vec::from_iter(spans.map(|span| self.read_span(span, form)));
        let mut read = vec![Vec::new(); blobs.len()];
        for ((_, nth), bytes) in sorted.iter().zip(try_join_all(reads).await?.into_iter().flatten())
        {
            read[*nth] = bytes;
        }
        Ok(read)
    }

    async fn read_span(&self, span: Vec<Blob>, form: Form) -> Result<Vec<Vec<u8>>> {
        let _request = self.requests.acquire().await;
        let pack = span[0].pack;
        let (mut problem, mut known) = (None, self.generations.lock().get(&pack.run).cloned());
        for look in 0..=LOOKS {
            let thinned = known.iter().filter_map(|known| known.get(&pack)).flatten().copied();
            for generation in Vec::from_iter(thinned.chain([0])) {
                match self.read_generation(&span, generation, form).await {
                    Ok(Some(read)) => return Ok(read),
                    Ok(None) => {}
                    Err(error @ SnapshotError::Store(_)) => return Err(error),
                    Err(error) => problem = Some(error),
                }
                self.tables.lock().pop(&(pack, generation));
            }
            if look < LOOKS {
                known = Some(self.look_again(pack.run, known).await?);
            }
        }
        let name = pack.name(self.keys.volume, 0);
        Err(problem.unwrap_or_else(|| damaged(format!("{name} is missing"))))
    }

    /// Something newer than `stale`. Readers that fail together share one listing.
    async fn look_again(&self, run: u64, stale: Option<Generations>) -> Result<Generations> {
        let _listing = self.listing.lock().await;
        let is_newer = |known: &Generations| stale.is_none_or(|stale| !Arc::ptr_eq(&stale, known));
        if let Some(known) = self.generations.lock().get(&run).cloned().filter(is_newer) {
            return Ok(known);
        }
        tracing::trace!(mark = "reader-looks-for-a-thinned-pack");
        let (volume, mut known) = (self.keys.volume, BTreeMap::<_, Vec<_>>::new());
        let listed = self.objects.list(&run_folder(volume, run)).await?;
        for (pack, generation) in listed.iter().filter_map(|it| PackId::parse(volume, &it.0)) {
            if generation > 0 {
                known.entry(pack).or_default().push(generation);
            }
        }
        for all in known.values_mut() {
            all.sort_unstable_by(|a, b| b.cmp(a));
            all.truncate(GENERATIONS);
        }
        let (known, mut cache) = (Arc::new(known), self.generations.lock());
        if cache.values().map(|packs| packs.len()).sum::<usize>() > CACHED_PACKS {
            cache.clear();
        }
        cache.insert(run, known.clone());
        Ok(known)
    }

    /// `None` if the store does not have that generation.
    async fn read_generation(
        &self,
        span: &[Blob],
        generation: u32,
        form: Form,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let pack = span[0].pack;
        let name = pack.name(self.keys.volume, generation);
        let mut starts = Vec::from_iter(span.iter().map(|blob| u64::from(blob.offset)));
        if generation > 0 {
            let Some(table) = self.table(pack, generation, &name).await? else { return Ok(None) };
            let moved = span.iter().map(|blob| {
                let (first, (start, length)) = table.range(..=blob.offset).next_back()?;
                (blob.end() <= u64::from(*first) + u64::from(*length))
                    .then(|| start + u64::from(blob.offset - first))
            });
            let pruned = || damaged(format!("what is needed of {name} has been pruned"));
            starts = moved.collect::<Option<_>>().ok_or_else(pruned)?;
        }
        let ends = span.iter().zip(&starts).map(|(blob, start)| start + u64::from(blob.length));
        let range = starts.iter().copied().min().unwrap_or(0)..ends.max().unwrap_or(0);
        let wrong = || damaged(format!("{name} is not what was written"));
        if range.is_empty() || range.end - range.start > PACK_BYTES as u64 {
            return Err(wrong());
        }
        let Some(bytes) = self.objects.get(&name, range.clone()).await? else { return Ok(None) };
        let key = pack.key(&self.keys);
        let opened = span.iter().zip(starts).map(|(blob, start)| {
            let sealed =
                bytes.get((start - range.start) as usize..)?.get(..blob.length as usize)?;
            let plain = key.open(blob.offset, sealed)?;
            Some(if form == Form::Sealed { sealed.to_vec() } else { plain })
        });
        opened.collect::<Option<_>>().map(Some).ok_or_else(wrong)
    }

    async fn table(&self, pack: PackId, generation: u32, name: &str) -> Result<Option<Arc<Table>>> {
        if let Some(table) = self.tables.lock().get(&(pack, generation)) {
            return Ok(Some(table.clone()));
        }
        let wrong = || damaged(format!("{name} is not what was written"));
        let Some(length) = self.objects.get(name, 0..4).await? else { return Ok(None) };
        let length = length.first_chunk().map(|bytes| u64::from(u32::from_le_bytes(*bytes)));
        let mut start =
            4 + length.filter(|it| (1..MAX_TABLE_BYTES).contains(it)).ok_or_else(wrong)?;
        let Some(sealed) = self.objects.get(name, 4..start).await? else { return Ok(None) };
        let stretches: Vec<(u32, u32)> =
            envelope::open(&self.keys, TABLE_MAGIC, name, &sealed)?.ok_or_else(wrong)?;
        let table = Arc::new(Table::from_iter(stretches.into_iter().map(|(first, length)| {
            start += u64::from(length);
            (first, (start - u64::from(length), length))
        })));
        self.tables.lock().put((pack, generation), table.clone());
        Ok(Some(table))
    }
}
