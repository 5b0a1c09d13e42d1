//! Nimble's trusted state machine (Angel et al., OSDI 2023), and the statements that it signs.
//!
//! An endorser remembers the tail of each ledger, in memory only, and signs for it. Whatever a
//! majority of one view has signed, no later majority of that view or of a later one takes back.
//! This crate has no I/O, clock or random source. `docs/internals/nimble.md` has the argument.

#![warn(missing_docs)]

mod endorser;
mod handover;
mod keys;
mod ledger;
mod succession;
mod view;

pub use endorser::{Endorser, Refusal};
pub use handover::{Farewell, Proof, Testimony};
pub use keys::{Hash, PublicKey, SecretKey, Signature, hash};
pub use ledger::{Entry, Label, Nonce, State, Tail, Vote};
pub use succession::{Judge, Keeping, Lineage, Link, MachineProof, Nomination, Parting, Warrant};
pub use view::{Charter, MAX_MEMBERS, Mandate, Ties, View, Voucher};
