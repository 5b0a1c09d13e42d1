//! What a coordinator keeps in the backend, which nobody trusts.

use std::collections::BTreeSet;

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{Entry, Hash, Label, Lineage, PublicKey, Ties, Warrant, hash};
use rbc_ledger::{Ledger, LedgerError};

use crate::{Panel, Receipt, Result};

const VERSION: u8 = 1;
/// The version of an entry that has a tag.
const TAGGED: u8 = 2;
/// The version of an entry or a roster that has a view with ties.
const TIED: u8 = 3;
pub(crate) const ENTRY_PREFIX: &str = "nimble-ledger-";

/// Random bytes that tell one client's entry from another's with the same block.
pub type Tag = [u8; 16];

/// A ledger's latest entry. Its index in the backend is its height.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Stored {
    /// What the owner has signed.
    pub entry: Entry,
    /// Its contents.
    pub block: Vec<u8>,
    /// The receipt of the entry before, for an owner who has yet to get it.
    pub previous_receipt: Option<Receipt>,
    /// `None` if it was appended through [`Ledger`].
    pub tag: Option<Tag>,
}

/// Who the endorsers are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roster {
    /// The endorsers in office.
    pub current: Panel,
    /// While a replacement is under way, the endorsers that it leads to.
    pub next: Option<Panel>,
    /// Whether the current endorsers may have been finalized for `next`, which then has to stay.
    pub is_finalizing: bool,
    /// The way to `current`, if that has a warrant.
    pub lineage: Option<Lineage>,
    /// The warrant of `next` and, if that is an heir, its members' evidence.
    pub(crate) papers: Option<(Warrant, Vec<Vec<u8>>)>,
}

impl Stored {
    pub(crate) fn place(label: Label) -> String {
        format!("{ENTRY_PREFIX}{}", hex::encode(label.0))
    }

    pub(crate) async fn load(backend: &dyn Ledger, place: &str) -> Result<Option<Self>> {
        let found = Self::find(backend, place).await?;
        found.map(|stored| stored.ok_or_else(|| damaged(place))).transpose()
    }

    /// The same, with `Some(None)` for a damaged item.
    pub(crate) async fn find(backend: &dyn Ledger, place: &str) -> Result<Option<Option<Self>>> {
        Ok(load(backend, place, Self::decode).await?.map(|(_, stored)| stored))
    }

    fn decode(version: u8, mut body: &[u8]) -> Option<Self> {
        let (entry, block, previous_receipt) = BorshDeserialize::deserialize(&mut body).ok()?;
        let tag = match version {
            VERSION if body.is_empty() => None,
            TAGGED => Some(body.try_into().ok()?),
            TIED => borsh::from_slice(body).ok()?,
            _ => return None,
        };
        Some(Self { entry, block, previous_receipt, tag })
    }

    pub(crate) async fn save(&self, backend: &dyn Ledger, place: &str, index: u64) -> Result<()> {
        let fields = (&self.entry, &self.block, &self.previous_receipt);
        let is_tied = |receipt: &Receipt| receipt.mandate.view.ties != Ties::default();
        match self.tag {
            tag if self.previous_receipt.as_ref().is_some_and(is_tied) => {
                save(backend, place, (TIED, fields, tag), index).await
            }
            None => save(backend, place, (VERSION, fields), index).await,
            Some(tag) => save(backend, place, (TAGGED, fields, tag), index).await,
        }
    }

    /// What an entry has in place of its block. Endorsers see no more than this.
    pub(crate) fn digest(block: &[u8], tag: Option<Tag>) -> Hash {
        match tag {
            None => hash("block", block),
            Some(tag) => hash("tagged block", &(tag, block)),
        }
    }

    fn is_whole(&self) -> bool {
        self.entry.block == Self::digest(&self.block, self.tag)
    }

    /// Whether the owner has signed this very block.
    pub(crate) fn is_authentic(&self, operator: PublicKey, identity: Hash) -> bool {
        self.is_whole() && self.entry.is_authentic(operator, identity)
    }
}

impl Roster {
    /// Of a view that the operator has signed.
    pub(crate) fn new(current: Panel, warrant: Option<Warrant>) -> Self {
        let root = current.mandate.clone();
        let lineage = warrant.map(|warrant| Lineage { root, warrant, links: Vec::new() });
        Self { current, next: None, is_finalizing: false, lineage, papers: None }
    }

    fn place(identity: Hash) -> String {
        format!("nimble-roster-{}", hex::encode(identity))
    }

    /// The latest, with its index. An heir in it may be made up: see [`Roster::load_true`].
    pub(crate) async fn load(backend: &dyn Ledger, identity: Hash) -> Result<(u64, Self)> {
        let place = Self::place(identity);
        let (index, roster) = load(backend, &place, Self::decode).await?.ok_or_else(unknown)?;
        let roster = roster.ok_or_else(|| damaged(&place))?;
        let fits = roster.next.iter().chain([&roster.current]).all(|panel| panel.fits(identity));
        if fits { Ok((index, roster)) } else { Err(unknown()) }
    }

    /// The same, and its current view is one that the operator or true endorsers have appointed.
    pub(crate) async fn load_true(backend: &dyn Ledger, identity: Hash) -> Result<(u64, Self)> {
        let (index, roster) = Self::load(backend, identity).await?;
        let mandate = &roster.current.mandate;
        let is_true = match &roster.lineage {
            None => mandate.view.ties.warrant.is_none() && mandate.is_of(identity),
            Some(lineage) => lineage
                .verify(identity, &BTreeSet::new())
                .is_some_and(|digests| digests.last() == Some(&mandate.digest())),
        };
        if is_true { Ok((index, roster)) } else { Err(unknown()) }
    }

    fn decode(version: u8, mut body: &[u8]) -> Option<Self> {
        let (current, next, is_finalizing) = BorshDeserialize::deserialize(&mut body).ok()?;
        let (lineage, papers) = match version {
            VERSION if body.is_empty() => (None, None),
            TIED => borsh::from_slice(body).ok()?,
            _ => return None,
        };
        Some(Self { current, next, is_finalizing, lineage, papers })
    }

    pub(crate) async fn save(&self, backend: &dyn Ledger, index: u64) -> Result<()> {
        let place = Self::place(self.current.mandate.charter.identity());
        let fields = (&self.current, &self.next, self.is_finalizing);
        let mut panels = self.next.iter().chain([&self.current]);
        match panels.any(|panel| panel.mandate.view.ties != Ties::default()) {
            true => save(backend, &place, (TIED, fields, &self.lineage, &self.papers), index).await,
            false => save(backend, &place, (VERSION, fields), index).await,
        }
    }
}

fn unknown() -> LedgerError {
    LedgerError::Unproved(
        "the store has no endorsers for this identity; check the ledger's URL, or put back the true store".into(),
    )
}

/// An item's index and, unless it is damaged, what `decode` makes of its version and body.
async fn load<T>(
    backend: &dyn Ledger,
    place: &str,
    decode: fn(u8, &[u8]) -> Option<T>,
) -> Result<Option<(u64, Option<T>)>> {
    let (index, bytes) = match backend.read_latest(place, [0; 16]).await {
        Err(LedgerError::NotFound) => return Ok(None),
        read => read?,
    };
    match bytes.split_first() {
        Some((&newer, _)) if newer > TIED => Err(LedgerError::Unproved(format!(
            "the store's record {place} has format version {newer}, which needs a newer rbc"
        ))),
        parts => Ok(Some((index, parts.and_then(|(version, body)| decode(*version, body))))),
    }
}

fn damaged(place: &str) -> LedgerError {
    LedgerError::Unproved(format!("the store's record {place} is damaged; put back the true store"))
}

async fn save(
    backend: &dyn Ledger,
    place: &str,
    item: impl BorshSerialize,
    index: u64,
) -> Result<()> {
    let bytes = borsh::to_vec(&item).expect("nothing here has 2^32 items");
    if index == 1 {
        backend.create(place, &bytes).await
    } else {
        backend.append(place, &bytes, index).await
    }
}
