//! Replacing the endorsers: finalize the old, initialize the new, activate them.
//!
//! Only its beginning needs the operator's key, or a warrant. From then on the backend's roster and the
//! endorsers' own answers say how far it is, so any coordinator can finish it, and several can try at once.

use std::sync::Arc;

use futures::future::try_join_all;
use rbc_endorser::{
    Farewell, Link, Mandate, Nomination, Proof, PublicKey, Refusal, SecretKey, State, Testimony,
};
use rbc_ledger::LedgerError;

use crate::{
    Answer, Candidate, Coordinator, Failure, Network, Panel, Recruits, Request, Result, Roster,
};

/// Rivals that resume at once can spoil each other's turn, though not for long.
const MAX_ATTEMPTS: usize = 4;

impl Coordinator {
    /// Hands the instance to `recruits`. It fails with `Conflict` if another replacement is under
    /// way, unless that one's endorsers are gone, or are out of reach before it has begun.
    pub async fn replace(&self, operator: &SecretKey, recruits: &Recruits) -> Result<()> {
        let (index, roster) = Roster::load_true(&*self.backend, self.identity).await?;
        self.check_free(index, &roster).await?;
        let earlier = &roster.current.mandate;
        let next = recruits
            .enlist(&self.network, operator, (earlier.charter.clone(), Some(earlier)))
            .await?;
        let papers = recruits.warrant.clone().map(|warrant| (warrant, Vec::new()));
        self.announce(index, Roster { next: Some(next), papers, ..roster }).await
    }

    /// If an endorser has restarted, hands the instance to new ones at the same addresses. That
    /// needs a warrant, and no key. A replacement that is under way is finished instead.
    pub async fn rejoin(&self) -> Result<()> {
        let (index, roster) = Roster::load(&*self.backend, self.identity).await?;
        let troubles = match self.check_free(index, &roster).await {
            Err(LedgerError::Conflict) => return self.resume().await,
            checked => checked?,
        };
        let Roster { current, lineage, .. } = &roster;
        if !troubles.iter().any(|(_, failure)| failure.needs_handover()) {
            return Ok(());
        }
        let Some(lineage) = lineage.as_ref().filter(|lineage| lineage.has_room()) else {
            return Err(LedgerError::Refused(match lineage {
                Some(_) => "the endorsers have handed over as often as they may; run `rbc ledger replace` with the operator's key".into(),
                None => "these endorsers do not come back by themselves; run `rbc ledger replace` with the operator's key".into(),
            }));
        };
        let calls = current.addresses.iter().map(|address| Candidate::at(&*self.network, address));
        let candidates = try_join_all(calls).await?.into_iter();
        let (members, evidence) =
            candidates.map(|it| (it.key, it.evidence.unwrap_or_default())).unzip();
        let (warrant, mandate) = (lineage.warrant.clone(), current.mandate.heir(members));
        let heir = Nomination { warrant, mandate, evidence };
        // Once finalizing is announced, an heir that they refuse could not be withdrawn.
        let vetted = current.ask_all(&self.network, Request::Vet(heir.clone().into()), Some).await;
        if !current.has_majority(&vetted) {
            let unfit = vetted.failures.iter().find_map(|(_, failure)| match failure {
                Failure::Refused(Refusal::Unfit(why)) => Some(LedgerError::Refused(format!(
                    "{why}; mend that, or run `rbc ledger replace` with the operator's key"
                ))),
                _ => None,
            });
            return Err(unfit.unwrap_or_else(|| vetted.shortfall()));
        }
        let next = Panel { mandate: heir.mandate, addresses: current.addresses.clone() };
        next.enlist(&self.network).await?;
        let papers = Some((heir.warrant, heir.evidence));
        match self.announce(index, Roster { next: Some(next), papers, ..roster }).await {
            Err(LedgerError::Conflict) => self.resume().await,
            announced => announced,
        }
    }

    /// Fails unless a replacement may be announced over `roster`. Returns who cannot vote, and why.
    async fn check_free(&self, index: u64, roster: &Roster) -> Result<Vec<(String, Failure)>> {
        if let Some(next) = &roster.next {
            let there = next.ask_all(&self.network, Request::Proof, |_| Some(())).await;
            if next.has_majority(&there) || (roster.is_finalizing && !there.is_hopeless()) {
                return Err(LedgerError::Conflict);
            }
        }
        // An announcement that can never be carried out would hide that the ledger is lost.
        let votes = roster.current.survey(&self.network).await;
        if votes.is_hopeless() {
            let is_overtaken = Roster::load(&*self.backend, self.identity).await?.0 != index;
            return Err(if is_overtaken { LedgerError::Conflict } else { votes.shortfall() });
        }
        Ok(votes.failures)
    }

    async fn announce(&self, after: u64, roster: Roster) -> Result<()> {
        let roster = Roster { is_finalizing: false, ..roster };
        roster.save(&*self.backend, after.saturating_add(1)).await?;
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
        let heir = roster.papers.clone().filter(|_| new.mandate.seems_heir_in(self.identity));
        if !is_active {
            let request = match heir.clone() {
                None => Request::Finalize(new.mandate.clone()),
                Some((warrant, evidence)) => Request::YieldTo(
                    Nomination { warrant, mandate: new.mandate.clone(), evidence }.into(),
                ),
            };
            hand_over(&self.network, request, &roster.current, new).await?;
        }
        tracing::debug!(step = "activated");
        let mut after = Roster::new(new.clone(), roster.papers.map(|(warrant, _)| warrant));
        if let Some(mut lineage) = heir.and(roster.lineage) {
            lineage.links.push(link(&self.network, &roster.current, new).await?);
            after.lineage = Some(lineage);
        }
        after.save(&*self.backend, index.saturating_add(1)).await
    }
}

async fn link(network: &Arc<dyn Network>, old: &Panel, new: &Panel) -> Result<Link> {
    let is_true = |it: &Link| it.members == new.mandate.view.members && it.leads_from(&old.mandate);
    let pick =
        |answer| if let Answer::Link(link) = answer { Some(link).filter(is_true) } else { None };
    let mut links = new.ask_majority(network, Request::Link, pick, |_, _| ()).await;
    links.answers.pop().map(|(_, link)| link).ok_or_else(|| links.shortfall())
}

async fn hand_over(
    network: &Arc<dyn Network>,
    request: Request,
    old: &Panel,
    new: &Panel,
) -> Result<()> {
    let pick = |answer| if let Answer::Farewell(farewell) = answer { Some(farewell) } else { None };
    let farewells = old.ask_all(network, request, pick).await;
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
