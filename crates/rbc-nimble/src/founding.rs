//! Starting an instance: from nothing, or from what the backend has of one whose endorsers are lost.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, stream};
use rbc_endorser::{Charter, Hash, Label, SecretKey, State, hash};
use rbc_ledger::{Backend, Ledger};

use crate::handover::install;
use crate::stored::ENTRY_PREFIX;
use crate::{Network, Recruits, Result, Roster, Stored};

const PARALLEL_READS: usize = 16;
const BEGINNING_BYTES: usize = 160;

/// What a backend has of an instance. Its owners wrote each entry, but it may be an old one.
#[derive(Default)]
pub struct Salvage {
    /// The tail of each ledger.
    pub state: State,
    /// Items that could not be read, and so are left out.
    pub damaged: usize,
    /// The first bytes of each ledger's latest block, by which its owner may know it.
    pub beginnings: BTreeMap<Label, Vec<u8>>,
    forebears: Vec<Hash>,
}

impl Salvage {
    /// Reads every ledger of the instance `identity`.
    pub async fn from_backend(backend: &dyn Backend, identity: Hash) -> Result<Self> {
        let Charter { operator, mut forebears, .. } =
            Roster::load(backend, identity).await?.1.current.mandate.charter;
        forebears.push(identity);
        let mut salvage = Self { forebears, ..Self::default() };
        let places = stream::iter(backend.labels(ENTRY_PREFIX).await?);
        let read = async |place: String| (Stored::find(backend, &place).await, place);
        let mut items = places.map(read).buffer_unordered(PARALLEL_READS);
        while let Some((item, place)) = items.next().await {
            // A newer format is an error: the new instance would lack that ledger for good.
            match item? {
                // Any other belongs to another operator, who shares the backend.
                Some(Some(stored)) if Stored::place(stored.entry.label(operator)) == place => {
                    if salvage.forebears.iter().any(|old| stored.is_authentic(operator, *old)) {
                        let label = stored.entry.label(operator);
                        salvage.state.insert(label, stored.entry.tail(operator));
                        let beginning = stored.block.iter().take(BEGINNING_BYTES);
                        salvage.beginnings.insert(label, beginning.copied().collect());
                    } else {
                        salvage.damaged += 1;
                    }
                }
                Some(None) => salvage.damaged += 1,
                _ => {}
            }
        }
        Ok(salvage)
    }

    /// Names exactly this state of this instance, for the operator to consent to.
    pub fn token(&self) -> String {
        hex::encode(&hash("consent", &(&self.forebears, &self.state))[..10])
    }
}

/// Starts an instance with `salvage`, which is empty for a new one, and returns its identity.
///
/// That is never the old one. Endorsers that seem lost may only be paused, and the host could bring
/// them back at any later time, with the ledgers as they were.
pub async fn found(
    backend: &dyn Ledger,
    network: &Arc<dyn Network>,
    operator: &SecretKey,
    recruits: &Recruits,
    Salvage { state, forebears, .. }: Salvage,
) -> Result<Hash> {
    let charter = Charter {
        operator: operator.public(),
        first_view: recruits.view(None).digest(),
        first_state: hash("state", &state),
        forebears,
    };
    let identity = charter.identity();
    let current = recruits.enlist(network, operator, (charter, None)).await?;
    let roster = Roster::new(current, recruits.warrant.clone());
    // The backend first: if it fails, the endorsers are not left active for nothing.
    roster.save(backend, 1).await?;
    install(network, &roster.current, state, None).await?;
    Ok(identity)
}
