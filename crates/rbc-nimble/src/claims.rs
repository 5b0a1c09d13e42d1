//! Whom an entry counts for, when several append the same block at one index.
//!
//! A random tag goes into the hash chain, so a receipt fits one client's entry and no other's.
//! That client's calls share the tag, so that a retry matches, and only one of them gets the win.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use lru::LruCache;
use rbc_endorser::{Hash, Tail};
use rbc_ledger::LedgerError;
use rbc_types::{Mutex, Runtime, random};

use crate::{Receipt, Result, Tag};

/// Past this many undecided updates, a retry of the oldest is a stranger to its earlier try.
const MAX_UNDECIDED: NonZeroUsize = NonZeroUsize::new(1024).expect("it is not zero");

/// The undecided updates, by the hash of their arguments.
pub(crate) struct Claims(Mutex<LruCache<Hash, Arc<Claim>>>);

#[derive(Default)]
pub(crate) struct Claim {
    pub(crate) tag: Tag,
    /// What the entry follows. By a retry, the client may remember only the entry itself.
    pub(crate) previous: OnceLock<(Tail, Option<Receipt>)>,
    is_won: AtomicBool,
}

impl Claims {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(LruCache::new(MAX_UNDECIDED)))
    }

    pub(crate) fn open(&self, update: Hash, runtime: &dyn Runtime) -> Arc<Claim> {
        let new = || Claim { tag: random(runtime), ..Claim::default() }.into();
        self.0.lock().get_or_insert(update, new).clone()
    }

    /// What a call returns, given what became of `claim`'s entry.
    pub(crate) fn settle(
        &self,
        update: Hash,
        claim: &Arc<Claim>,
        outcome: Result<()>,
    ) -> Result<()> {
        let mut claims = self.0.lock();
        let is_decided = matches!(outcome, Ok(()) | Err(LedgerError::Conflict));
        // Unless another call is at work on it, which may yet need a retry.
        if is_decided
            && claims.peek(&update).is_some_and(|open| Arc::ptr_eq(open, claim))
            && Arc::strong_count(claim) == 2
        {
            claims.pop(&update);
        }
        match outcome {
            Ok(()) if claim.is_won.swap(true, Ordering::Relaxed) => Err(LedgerError::Conflict),
            outcome => outcome,
        }
    }
}
