//! The endorsers of one process, and what they keep only for a coordinator's convenience.
//!
//! A process always has a blank endorser to offer, so a replacement needs no new machine.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use rbc_endorser::{Endorser, Entry, Mandate, Proof, PublicKey, Refusal, Tail, Vote};
use rbc_types::{Runtime, random};
use zeroize::Zeroizing;

use crate::runtime::Tokio;
use crate::{Answer, Failure, Request};

/// Past this many, the oldest that is not active is forgotten.
const MAX_ENDORSERS: usize = 6;
/// Votes that an endorser keeps for appends that later ones have overtaken.
const KEPT_VOTES: NonZeroUsize = NonZeroUsize::new(1 << 14).expect("it is not zero");

/// The endorsers of one process: a blank one, and those of its last few views.
pub struct Seat {
    runtime: Arc<dyn Runtime>,
    /// The first to enlist an endorser here. Nobody else can afterwards.
    operator: Option<PublicKey>,
    blank: Option<Endorser>,
    enlisted: VecDeque<Seated>,
}

struct Seated {
    endorser: Endorser,
    operator: PublicKey,
    proof: Option<Box<Proof>>,
    votes: LruCache<Tail, Vote>,
}

impl Default for Seat {
    fn default() -> Self {
        Self { runtime: Arc::new(Tokio), operator: None, blank: None, enlisted: VecDeque::new() }
    }
}

impl Seat {
    /// Draws its keys from `runtime`, in place of the kernel.
    pub fn on(self, runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, ..self }
    }

    /// Passes `request` to the endorser with the key `to`.
    pub fn handle(&mut self, to: PublicKey, request: Request) -> Result<Answer, Failure> {
        if matches!(request, Request::Bootstrap) {
            return Ok(Answer::Key(self.offer(), None));
        }
        if let Request::Enlist(mandate) = &request {
            self.enlist(to, mandate)?;
        }
        let seated = self.enlisted.iter_mut().find(|seated| seated.endorser.public_key() == to);
        Ok(seated.ok_or(Failure::Restarted)?.handle(request)?)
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
        let blank = self.blank.as_mut().filter(|blank| blank.public_key() == to);
        let Some(blank) = blank else { return Ok(()) };
        let (operator, is_full) = (mandate.charter.operator, self.enlisted.len() >= MAX_ENDORSERS);
        let idle = self.enlisted.iter().position(|seated| !seated.endorser.is_active());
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
            operator,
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
    fn handle(&mut self, request: Request) -> Result<Answer, Refusal> {
        let vote = match request {
            Request::Bootstrap => return Err(Refusal::Enlisted),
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
            Request::Proof => return Ok(Answer::Proof(self.proof.clone())),
            Request::Finalize(next) => {
                let farewell = self.endorser.finalize(&next)?;
                let own = (farewell.next == next.digest()).then(|| farewell.clone());
                return own.map(Answer::Farewell).ok_or(Refusal::Finalized);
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
        step(&mut self.endorser, entry)
            .or_else(|refusal| self.votes.get(&entry.tail(self.operator)).cloned().ok_or(refusal))
    }
}
