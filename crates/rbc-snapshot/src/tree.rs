//! The volume's tree as a repository has it: the same hashes and leaves, each with the blob beneath it.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_crypto::Leaf;
use rbc_store::{FANOUT, is_stored, page_hash};
use rbc_types::Digest;

use crate::envelope::{decode, encode};
use crate::error::{Result, damaged};
use crate::pack::{Blob, Form, PackId, Packs, SLOT_BYTES};
use crate::packer::{Kind, Packer};

const ENTRIES: usize = FANOUT as usize;
/// A leaf page is stored as a patch on an earlier one while this many entries differ at most. So
/// scattered writes cost about a fifth of their size in leaves, and not a page each.
const MAX_PATCH: u32 = 20;

/// A subtree. One that is all zeros, all lost or past the volume's end has no blob.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Child {
    hash: [u8; 32],
    pub(crate) blob: Option<Blob>,
}

#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Entry<Pack = PackId> {
    leaf: [u8; 32],
    /// The block's pack, and which of that pack's blocks it is.
    slot: Option<(Pack, u16)>,
}

#[derive(BorshSerialize, BorshDeserialize)]
struct StoredPage {
    /// A page without a base, which has the entries that this one does not list. Otherwise they are zeros.
    base: Option<Blob>,
    /// Entries name these by number, since most share them.
    packs: Vec<PackId>,
    entries: Vec<(u8, Entry<u8>)>,
}

impl StoredPage {
    fn new(base: Option<Blob>, entries: Vec<(u8, Entry)>) -> Self {
        let packs = entries.iter().filter_map(|(_, entry)| Some(entry.slot?.0));
        let packs = Vec::from_iter(BTreeSet::from_iter(packs));
        let number = |(pack, slot)| (packs.partition_point(|it| *it < pack) as u8, slot);
        let short = |(nth, Entry { leaf, slot }): (u8, Entry)| {
            (nth, Entry { leaf, slot: slot.map(number) })
        };
        Self { base, entries: entries.into_iter().map(short).collect(), packs }
    }

    fn entries(self) -> Result<Vec<(u8, Entry)>> {
        let pack = |(number, slot): (u8, u16)| match self.packs.get(usize::from(number)) {
            Some(pack) => Ok((*pack, slot)),
            None => Err(damaged("a page lacks a pack")),
        };
        let long = |(nth, Entry { leaf, slot }): &(u8, Entry<u8>)| {
            Ok((*nth, Entry { leaf: *leaf, slot: slot.map(pack).transpose()? }))
        };
        self.entries.iter().map(long).collect()
    }
}

/// A leaf page.
pub(crate) struct Page {
    entries: Vec<Entry>,
    pub(crate) base: Option<Blob>,
    /// A bit for each entry that is not the base's.
    patched: u128,
}

impl Child {
    /// `None` unless nothing is stored for `hash`.
    pub(crate) fn uniform(hash: Digest) -> Option<Self> {
        (!is_stored(hash)).then_some(Self { hash: hash.0, blob: None })
    }

    /// For a subtree past the end, as a growth that was cut short can leave. No node need have its pages.
    pub(crate) fn past_the_end(hash: Digest) -> Self {
        Self { hash: hash.0, blob: None }
    }

    /// Itself, or zeros if it was past the end and so has only its hash.
    pub(crate) fn or_zeros(self) -> Self {
        self.blob.map_or_else(|| Self::uniform(self.hash()).unwrap_or_default(), |_| self)
    }

    pub(crate) fn hash(self) -> Digest {
        Digest(self.hash)
    }

    fn check(self, hash: Digest) -> Result<()> {
        (hash == self.hash()).then_some(()).ok_or_else(|| damaged("a page has the wrong hash"))
    }

    /// The subtree with this `hash`. If it is a new one, its page is stored.
    async fn replaced(
        self,
        packer: &Packer<'_>,
        hash: Digest,
        page: &(impl BorshSerialize + Sync),
    ) -> Result<Self> {
        match Self::uniform(hash) {
            Some(uniform) => Ok(uniform),
            None if hash == self.hash() => Ok(self),
            None => {
                let blob = packer.add(Kind::Tree, &[&encode(page)]).await?.pop();
                Ok(Self { hash: hash.0, blob })
            }
        }
    }

    /// The subtrees beneath it, if it is above the leaves.
    pub(crate) async fn children(self, packs: &Packs) -> Result<Vec<Self>> {
        let mut children = vec![Self::default(); ENTRIES];
        match packs.read(self.blob.as_slice(), Form::Opened).await?.pop() {
            Some(bytes) => drop(lay_over(&mut children, decode("a tree page", &bytes)?)?),
            None => children.fill(self),
        }
        self.check(hash_of(children.iter().map(|child| child.hash))).map(|()| children)
    }

    pub(crate) async fn with_children(self, packer: &Packer<'_>, all: &[Self]) -> Result<Self> {
        let listed = (0..=u8::MAX).zip(all).filter(|(_, child)| **child != Self::default());
        let hash = hash_of(all.iter().map(|child| child.hash));
        self.replaced(packer, hash, &Vec::from_iter(listed)).await
    }

    pub(crate) async fn with_page(self, packer: &Packer<'_>, page: &Page) -> Result<Self> {
        let all = || (0..=u8::MAX).zip(page.entries.iter().copied());
        let whole = Vec::from_iter(all().filter(|(_, entry)| entry.leaf() != Leaf::ZERO));
        let patched = page.patched.count_ones();
        let stored = match page.base {
            Some(_) if patched <= MAX_PATCH && (patched as usize) < whole.len() => {
                let entries = all().filter(|(nth, _)| page.patched >> nth & 1 == 1).collect();
                StoredPage::new(page.base, entries)
            }
            _ => StoredPage::new(None, whole),
        };
        self.replaced(packer, page.hash(), &stored).await
    }
}

impl Entry {
    pub(crate) fn new(leaf: Leaf, block: Option<Blob>) -> Self {
        let slot = block.map(|blob| (blob.pack, (blob.offset / SLOT_BYTES) as u16));
        Self { leaf: bytemuck::cast(leaf), slot }
    }

    pub(crate) fn leaf(self) -> Leaf {
        bytemuck::cast(self.leaf)
    }

    pub(crate) fn block(self) -> Option<Blob> {
        let blob = |(pack, slot)| Blob { pack, offset: SLOT_BYTES * slot, length: SLOT_BYTES };
        self.slot.map(|(pack, slot)| blob((pack, u32::from(slot))))
    }
}

impl Page {
    /// The leaf pages of `children`, in few requests.
    pub(crate) async fn read_all(packs: &Packs, children: &[Child]) -> Result<Vec<Self>> {
        let read = async |blobs: Vec<Blob>| {
            let read = packs.read(&blobs, Form::Opened).await?.into_iter();
            read.map(|bytes| decode("a leaf page", &bytes)).collect::<Result<Vec<StoredPage>>>()
        };
        let tops = read(children.iter().filter_map(|child| child.blob).collect()).await?;
        let mut bases = read(tops.iter().filter_map(|top| top.base).collect()).await?.into_iter();
        let mut tops = tops.into_iter();
        let pages = children.iter().map(|child| {
            let top = child.blob.and_then(|_| tops.next());
            let rest = Entry { leaf: if top.is_some() { [0; 32] } else { child.hash }, slot: None };
            let mut page = Self { entries: vec![rest; ENTRIES], base: child.blob, patched: 0 };
            if let Some(top) = top {
                let base = top.base;
                if let Some(below) = base.and_then(|_| bases.next()) {
                    lay_over(&mut page.entries, below.entries()?)?;
                }
                let listed = lay_over(&mut page.entries, top.entries()?)?;
                if base.is_some() {
                    (page.base, page.patched) = (base, listed);
                }
            }
            child.check(page.hash()).map(|()| page)
        });
        pages.collect()
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn set(&mut self, block: u64, entry: Entry) {
        self.entries[(block % FANOUT) as usize] = entry;
        self.patched |= 1 << (block % FANOUT);
    }

    fn hash(&self) -> Digest {
        hash_of(self.entries.iter().map(|entry| entry.leaf))
    }
}

fn hash_of(entries: impl Iterator<Item = [u8; 32]>) -> Digest {
    page_hash(Vec::from_iter(entries).as_flattened())
}

/// Returns a bit for each place that it has set.
fn lay_over<T>(all: &mut [T], listed: Vec<(u8, T)>) -> Result<u128> {
    listed.into_iter().try_fold(0, |set, (nth, item)| {
        *all.get_mut(usize::from(nth)).ok_or_else(|| damaged("a page is too long"))? = item;
        Ok(set | 1 << nth)
    })
}
