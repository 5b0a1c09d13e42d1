//! The endorsers of one process, and what they keep only for a coordinator's convenience.
//!
//! A process always has a blank endorser to offer, so a replacement needs no new machine.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use rbc_endorser::{
    Endorser, Entry, Farewell, Hash, Judge, Mandate, Proof, PublicKey, Refusal, State, Tail, Vote,
};
use rbc_types::{Runtime, random};
use zeroize::Zeroizing;

use crate::runtime::Tokio;
use crate::{Answer, Failure, Held, Panel, Request};

/// Past this many, one that is not active is forgotten.
const MAX_ENDORSERS: usize = 6;
const MAX_ADDRESS_BYTES: usize = 260;
/// Votes that an endorser keeps for appends that later ones have overtaken.
const KEPT_VOTES: NonZeroUsize = NonZeroUsize::new(1 << 14).expect("it is not zero");

/// The endorsers of one process: a blank one, and those of its last few views.
pub struct Seat {
    runtime: Arc<dyn Runtime>,
    judge: Box<Judge>,
    /// Unless it is pinned, the first to enlist an endorser here. Nobody else can afterwards.
    operator: Option<PublicKey>,
    blank: Option<Endorser>,
    enlisted: VecDeque<Seated>,
}

struct Seated {
    endorser: Endorser,
    panel: Panel,
    /// A coordinator has asked for its proof, as one does before it finalizes the view before.
    is_announced: bool,
    proof: Option<Box<Proof>>,
    votes: LruCache<Tail, Vote>,
}

impl Default for Seat {
    fn default() -> Self {
        let judge = Box::new(|_: &[u8], _, _: &[u8]| Err("no evidence can be checked here".into()));
        Self {
            runtime: Arc::new(Tokio),
            judge,
            operator: None,
            blank: None,
            enlisted: VecDeque::new(),
        }
    }
}

impl Seat {
    /// Draws its keys from `runtime`, in place of the kernel.
    pub fn on(self, runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, ..self }
    }

    /// Checks an heir's evidence with `judge`, where the warrant is a policy.
    pub fn judging_with(self, judge: Box<Judge>) -> Self {
        Self { judge, ..self }
    }

    /// Serves only the instances of this `operator`, or with `None` of the first who asks.
    pub fn reserved_for(self, operator: Option<PublicKey>) -> Self {
        Self { operator, ..self }
    }

    /// Passes `request` to the endorser with the key `to`.
    pub fn handle(&mut self, to: PublicKey, request: Request) -> Result<Answer, Failure> {
        match &request {
            Request::Bootstrap => return Ok(Answer::Key(self.offer(), None)),
            Request::Seats => return Ok(Answer::Seats(self.seats())),
            Request::Tails(identity) => return Ok(Answer::Tails(self.tails(*identity))),
            Request::Enlist(mandate) => self.enlist(to, mandate)?,
            _ => {}
        }
        let seated = self.enlisted.iter_mut().find(|seated| seated.endorser.public_key() == to);
        let seated = seated.ok_or(Failure::Restarted)?;
        let was_active = seated.endorser.is_active();
        let answer = seated.handle(request, &self.judge)?;
        if seated.endorser.is_active() && !was_active {
            let Mandate { view, .. } = &seated.panel.mandate;
            tracing::info!(event = "activated", "this endorser votes in view {}", view.number);
            // One that has missed its view's end would otherwise keep its place for good.
            let finalized = seated.proof.as_ref().and_then(|proof| proof.finalized.as_ref());
            let ended = finalized.map(|(earlier, _)| earlier.digest());
            self.enlisted
                .retain(|it| !it.endorser.is_active() || Some(it.panel.mandate.digest()) != ended);
        }
        Ok(answer)
    }

    fn seats(&self) -> Vec<Held> {
        let is_refounded = |old: &Seated| {
            let identity = old.panel.mandate.charter.identity();
            self.active().any(|new| new.panel.mandate.charter.forebears.contains(&identity))
        };
        let held = self
            .enlisted
            .iter()
            .filter(|it| (it.endorser.is_active() || self.is_awaited(it)) && !is_refounded(it));
        held.map(|it| Held {
            key: it.endorser.public_key(),
            panel: it.panel.clone(),
            is_active: it.endorser.is_active(),
        })
        .collect()
    }

    fn active(&self) -> impl Iterator<Item = &Seated> {
        self.enlisted.iter().filter(|seated| seated.endorser.is_active())
    }

    /// Whether a handover to it may have begun, and has not ended here.
    fn is_awaited(&self, seated: &Seated) -> bool {
        let own = &seated.panel.mandate;
        let has_got_as_far = |other: &Seated| {
            let Mandate { charter, view, .. } = &other.panel.mandate;
            other.endorser.tails().is_some()
                && *charter == own.charter
                && view.number >= own.view.number
        };
        seated.is_announced && !self.enlisted.iter().any(has_got_as_far)
    }

    fn tails(&self, identity: Hash) -> Option<State> {
        let own = self.enlisted.iter().filter(|it| it.panel.mandate.charter.identity() == identity);
        let states =
            own.filter_map(|it| Some((it.panel.mandate.view.number, it.endorser.tails()?)));
        states.max_by_key(|(number, _)| *number).map(|(_, state)| state.clone())
    }

    /// The oldest that is not active. The last farewell, and one that is awaited, go after all others:
    /// rivals can enlist any number meanwhile, and a handover that loses either may lose the instance.
    fn dispensable(&self) -> Option<usize> {
        let idle = || self.enlisted.iter().enumerate().filter(|(_, it)| !it.endorser.is_active());
        let farewell = idle().rfind(|(_, it)| it.endorser.tails().is_some()).map(|(nth, _)| nth);
        let worth = |(nth, it): &(usize, &Seated)| (Some(*nth) == farewell, self.is_awaited(it));
        idle().min_by_key(worth).map(|(nth, _)| nth)
    }

    /// The key of the blank endorser.
    pub fn offer(&mut self) -> PublicKey {
        let blank = self.blank.get_or_insert_with(|| {
            let endorser = Endorser::bootstrap(&Zeroizing::new(random(&*self.runtime)));
            let key = hex::encode(endorser.public_key().0);
            tracing::info!(event = "key_offered", "this endorser offers the key {key}");
            endorser
        });
        blank.public_key()
    }

    /// Does nothing unless `to` is the blank endorser.
    fn enlist(&mut self, to: PublicKey, mandate: &Mandate) -> Result<(), Failure> {
        let idle = self.dispensable();
        let blank = self.blank.as_mut().filter(|blank| blank.public_key() == to);
        let Some(blank) = blank else { return Ok(()) };
        let (operator, is_full) = (mandate.charter.operator, self.enlisted.len() >= MAX_ENDORSERS);
        if self.operator.is_some_and(|own| own != operator) {
            let why = "it serves another operator's ledger; use that key, or another endorser";
            return Err(Failure::Unavailable(why.into()));
        } else if is_full && idle.is_none() {
            return Err(Failure::Unavailable(format!(
                "it serves {MAX_ENDORSERS} views, which is the most"
            )));
        }
        blank.enlist(mandate)?;
        idle.filter(|_| is_full).map(|idle| self.enlisted.remove(idle));
        self.operator = Some(operator);
        self.enlisted.extend(self.blank.take().map(|endorser| Seated {
            endorser,
            panel: Panel { mandate: mandate.clone(), addresses: Vec::new() },
            is_announced: false,
            proof: None,
            votes: LruCache::new(KEPT_VOTES),
        }));
        tracing::info!(event = "enlisted", "that key is now in view {}", mandate.view.number);
        // The log names the next key before the operator needs it.
        self.offer();
        Ok(())
    }
}

impl Seated {
    fn handle(&mut self, request: Request, judge: &Judge) -> Result<Answer, Refusal> {
        let vote = match request {
            Request::Bootstrap | Request::Seats | Request::Tails(_) => {
                return Err(Refusal::Enlisted);
            }
            Request::Enlist(mandate) => {
                return self.endorser.enlist(&mandate).map(|()| Answer::Done);
            }
            Request::Initialize(state) => {
                return self.endorser.initialize(state).map(|()| Answer::Done);
            }
            Request::Activate(proof) => {
                self.endorser.activate(&proof)?;
                self.proof.get_or_insert(proof);
                return Ok(Answer::Done);
            }
            Request::Proof => {
                self.is_announced = true;
                return Ok(Answer::Proof(self.proof.clone()));
            }
            Request::Finalize(next) => return farewell_to(&next, self.endorser.finalize(&next)?),
            Request::Vet(heir) => return self.endorser.vet(&heir, judge).map(|()| Answer::Done),
            Request::YieldTo(heir) => {
                return farewell_to(&heir.mandate, self.endorser.yield_to(&heir, judge)?);
            }
            Request::Link => return self.endorser.link().map(Answer::Link),
            Request::Introduce(addresses) => {
                let fits = addresses.len() == self.panel.mandate.view.members.len()
                    && addresses.iter().all(|address| address.len() <= MAX_ADDRESS_BYTES);
                if fits && self.panel.addresses.is_empty() {
                    self.panel.addresses = addresses;
                }
                return Ok(Answer::Done);
            }
            Request::ReadLatest(label, nonce) => {
                return self.endorser.read_latest(label, nonce).map(Answer::Vote);
            }
            Request::AppendWithReadLatest(entry, nonce) => {
                self.endorser.append_with_read_latest(&entry, nonce)?
            }
            Request::NewLedger(entry) => self.extend(&entry, Endorser::new_ledger)?,
            Request::Append(entry) => self.extend(&entry, Endorser::append)?,
        };
        if vote.tail.height > 0 {
            self.votes.put(vote.tail, vote.clone());
        }
        Ok(Answer::Vote(vote))
    }

    fn extend(
        &mut self,
        entry: &Entry,
        step: fn(&mut Endorser, &Entry) -> Result<Vote, Refusal>,
    ) -> Result<Vote, Refusal> {
        let operator = self.panel.mandate.charter.operator;
        step(&mut self.endorser, entry)
            .or_else(|refusal| self.votes.get(&entry.tail(operator)).cloned().ok_or(refusal))
    }
}

fn farewell_to(next: &Mandate, farewell: &Farewell) -> Result<Answer, Refusal> {
    let own = (farewell.next == next.digest()).then(|| farewell.clone());
    own.map(Answer::Farewell).ok_or(Refusal::Finalized)
}
