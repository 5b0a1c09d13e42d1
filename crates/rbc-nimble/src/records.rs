//! What a coordinator keeps in the store, which nobody trusts.

use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{Entry, Hash, Label, PublicKey, hash};
use rbc_ledger::{Ledger, LedgerError};

use crate::{Panel, Receipt};

const VERSION: u8 = 1;
pub(crate) const ENTRY_PREFIX: &str = "nimble-ledger-";

/// A ledger's latest entry. Its index in the store is its height.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Stored {
    pub entry: Entry,
    pub block: Vec<u8>,
    /// The receipt of the entry before, for an owner who has yet to get it.
    pub previous_receipt: Option<Receipt>,
}

/// Who the endorsers are.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Roster {
    pub current: Panel,
    /// While a replacement is under way, the endorsers that it leads to.
    pub next: Option<Panel>,
    /// Whether the current endorsers may have been finalized for `next`, which then has to stay.
    pub is_finalizing: bool,
}

impl Stored {
    pub(crate) fn place(label: Label) -> String {
        format!("{ENTRY_PREFIX}{}", hex::encode(label.0))
    }

    pub(crate) async fn load(store: &dyn Ledger, place: &str) -> Result<Option<Self>, LedgerError> {
        Ok(load(store, place).await?.map(|(_, stored)| stored))
    }

    /// Whether the owner has signed this very block.
    pub(crate) fn is_authentic(&self, operator: PublicKey, identity: Hash) -> bool {
        self.entry.block == hash("block", &self.block)
            && self.entry.is_authentic(operator, identity)
    }
}

impl Roster {
    pub(crate) fn new(current: Panel, next: Option<Panel>) -> Self {
        Self { current, next, is_finalizing: false }
    }

    fn place(identity: Hash) -> String {
        format!("nimble-roster-{}", hex::encode(identity))
    }

    /// The latest, with its index.
    pub(crate) async fn load(
        store: &dyn Ledger,
        identity: Hash,
    ) -> Result<(u64, Self), LedgerError> {
        let found = load::<Self>(store, &Self::place(identity)).await?;
        let found = found.filter(|(_, Self { current, next, .. })| {
            current.is_of(identity) && next.as_ref().is_none_or(|next| next.is_of(identity))
        });
        found.ok_or_else(|| {
            LedgerError::Unproved(
                "the store has no endorsers for this identity; check the ledger's URL, or put back the true store".into(),
            )
        })
    }

    pub(crate) async fn save(&self, store: &dyn Ledger, index: u64) -> Result<(), LedgerError> {
        save(store, &Self::place(self.current.mandate.charter.identity()), self, index).await
    }
}

async fn load<T: BorshDeserialize>(
    store: &dyn Ledger,
    place: &str,
) -> Result<Option<(u64, T)>, LedgerError> {
    let (index, bytes) = match store.read_latest(place, [0; 16]).await {
        Err(LedgerError::NotFound) => return Ok(None),
        read => read?,
    };
    let problem = match bytes.split_first() {
        Some((&newer, _)) if newer > VERSION => {
            format!("has format version {newer}, which needs a newer rbc")
        }
        Some((&VERSION, body)) if let Ok(value) = borsh::from_slice(body) => {
            return Ok(Some((index, value)));
        }
        _ => "is damaged; put back the true store".to_owned(),
    };
    Err(LedgerError::Unproved(format!("the store's record {place} {problem}")))
}

pub(crate) async fn save(
    store: &dyn Ledger,
    place: &str,
    value: &(impl BorshSerialize + Sync),
    index: u64,
) -> Result<(), LedgerError> {
    let bytes = borsh::to_vec(&(VERSION, value)).expect("nothing here has 2^32 items");
    if index == 1 {
        store.create(place, &bytes).await
    } else {
        store.append(place, &bytes, index).await
    }
}
