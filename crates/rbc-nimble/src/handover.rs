//! Replacing the endorsers: finalize the old, initialize the new, activate them.
//!
//! Only its beginning needs the operator's key. From then on the backend's roster and the endorsers'
//! own answers say how far it is, so any coordinator can finish it, and several can try at once.

use std::sync::Arc;

use rbc_endorser::{Farewell, Mandate, Proof, PublicKey, SecretKey, State, Testimony};
use rbc_ledger::LedgerError;

use crate::{Answer, Coordinator, Network, Panel, Recruits, Request, Result, Roster};

/// Rivals that resume at once can spoil each other's turn, though not for long.
const MAX_ATTEMPTS: usize = 4;

impl Coordinator {
    /// Hands the instance to `recruits`. It fails with `Conflict` if another replacement is under
    /// way, unless that one's endorsers are gone, or are out of reach before it has begun.
    pub async fn replace(&self, operator: &SecretKey, recruits: &Recruits) -> Result<()> {
        let (index, Roster { current, next, is_finalizing }) =
            Roster::load(&*self.backend, self.identity).await?;
        if let Some(next) = next {
            let there = next.ask_all(&self.network, Request::Proof, |_| Some(())).await;
            if next.has_majority(&there) || (is_finalizing && !there.is_hopeless()) {
                return Err(LedgerError::Conflict);
            }
        }
        // An announcement that can never be carried out would hide that the ledger is lost.
        let votes = current.survey(&self.network).await;
        if votes.is_hopeless() {
            let is_overtaken = Roster::load(&*self.backend, self.identity).await?.0 != index;
            return Err(if is_overtaken { LedgerError::Conflict } else { votes.shortfall() });
        }
        let Mandate { charter, view, .. } = current.mandate.clone();
        let next = recruits
            .enlist(&self.network, operator, (charter, view.number.saturating_add(1)))
            .await?;
        Roster::new(current, Some(next)).save(&*self.backend, index.saturating_add(1)).await?;
        tracing::debug!(step = "announced");
        self.resume().await
    }

    /// Finishes the replacement that is under way, if one is.
    pub async fn resume(&self) -> Result<()> {
        let _turn = self.resuming.lock().await;
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.try_to_finish().await {
                Ok(()) => return Ok(()),
                // Any error may mean only that a rival has got further.
                Err(_) if self.roster().await?.next.is_none() => return Ok(()),
                Err(_) if attempts < MAX_ATTEMPTS => {}
                Err(LedgerError::Conflict) => {
                    return Err(LedgerError::Unavailable("the endorsers keep changing".into()));
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn try_to_finish(&self) -> Result<()> {
        let (mut index, roster) = Roster::load(&*self.backend, self.identity).await?;
        let Some(new) = &roster.next else { return Ok(()) };
        // Nothing is finalized unless the new ones are there to take over.
        let pick = |answer| if let Answer::Proof(proof) = answer { Some(proof) } else { None };
        let proofs = new.ask_all(&self.network, Request::Proof, pick).await;
        if proofs.is_hopeless() {
            let why = "the new endorsers have restarted; start over with `rbc ledger replace`";
            let votes = roster.current.survey(&self.network).await;
            let gone = votes.is_hopeless().then(|| votes.shortfall());
            return Err(gone.unwrap_or_else(|| LedgerError::Unavailable(why.into())));
        } else if !new.has_majority(&proofs) {
            return Err(proofs.shortfall());
        }
        if !roster.is_finalizing {
            index = index.saturating_add(1);
            Roster { is_finalizing: true, ..roster.clone() }.save(&*self.backend, index).await?;
        }
        let is_active = match proofs.answers.into_iter().find_map(|(_, proof)| proof) {
            Some(proof) => activate(&self.network, new, proof).await.is_ok(),
            None => false,
        };
        if !is_active {
            hand_over(&self.network, &roster.current, new).await?;
        }
        tracing::debug!(step = "activated");
        Roster::new(new.clone(), None).save(&*self.backend, index.saturating_add(1)).await
    }
}

async fn hand_over(network: &Arc<dyn Network>, old: &Panel, new: &Panel) -> Result<()> {
    let pick = |answer| if let Answer::Farewell(farewell) = answer { Some(farewell) } else { None };
    let farewells = old.ask_all(network, Request::Finalize(new.mandate.clone()), pick).await;
    if !old.has_majority(&farewells) {
        return Err(farewells.shortfall());
    }
    tracing::debug!(step = "finalized");
    let (state, testimonies) = agree(&farewells.answers, old.mandate.view.majority()).ok_or_else(|| {
        let why = "the old endorsers that answer have rival entries, so the store has been forked; start the others";
        LedgerError::Unavailable(why.into())
    })?;
    install(network, new, state, Some((old.mandate.clone(), testimonies))).await
}

/// The last two phases, which also start a first view.
pub(crate) async fn install(
    network: &Arc<dyn Network>,
    panel: &Panel,
    state: State,
    finalized: Option<(Mandate, Vec<Testimony>)>,
) -> Result<()> {
    // One that is active already refuses this, and counts in the next phase.
    let initialized = panel.ask_all(network, Request::Initialize(state), |_| Some(())).await;
    tracing::debug!(step = "initialized");
    let activated = activate(network, panel, Box::new(Proof { finalized })).await;
    activated.map_err(|error| {
        if panel.has_majority(&initialized) { error } else { initialized.shortfall() }
    })
}

async fn activate(network: &Arc<dyn Network>, panel: &Panel, proof: Box<Proof>) -> Result<()> {
    let activated = panel.ask_all(network, Request::Activate(proof), |_| Some(())).await;
    if panel.has_majority(&activated) { Ok(()) } else { Err(activated.shortfall()) }
}

/// Merges the first `majority` of the farewells that can be, in the order of their keys, so that
/// coordinators that have the same ones arrive at the same state.
fn agree(farewells: &[(PublicKey, Farewell)], majority: usize) -> Option<(State, Vec<Testimony>)> {
    let mut farewells: Vec<_> = farewells.iter().collect();
    farewells.sort_by_key(|(member, _)| *member);
    let mut choices =
        (0..1_u32 << farewells.len()).filter(|bits| bits.count_ones() as usize == majority);
    choices.find_map(|bits| {
        let chosen = (0..).zip(&farewells).filter(|(nth, _)| bits >> nth & 1 == 1);
        merge(&Vec::from_iter(chosen.map(|(_, farewell)| *farewell)))
    })
}

/// The highest tail of each ledger. `None` if one has a rival of the same height.
fn merge(farewells: &[&(PublicKey, Farewell)]) -> Option<(State, Vec<Testimony>)> {
    let mut state = farewells.first()?.1.state.clone();
    for (label, tail) in farewells[1..].iter().flat_map(|(_, farewell)| &farewell.state) {
        let highest = state.entry(*label).or_default();
        if tail.height > highest.height {
            *highest = *tail;
        }
    }
    let testimonies = farewells.iter().map(|(member, Farewell { state: own, signature, .. })| {
        let tails = state
            .iter()
            .map(|(label, new)| (*label, own.get(label).copied().unwrap_or_default(), new));
        let behind = tails.filter(|(_, old, new)| old != *new);
        let behind =
            behind.map(|(label, old, new)| (old.height < new.height).then_some((label, old)));
        Some(Testimony {
            member: *member,
            behind: behind.collect::<Option<_>>()?,
            signature: *signature,
        })
    });
    let testimonies = testimonies.collect::<Option<_>>()?;
    Some((state, testimonies))
}
