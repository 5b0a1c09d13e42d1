//! The decisions in a ballot, as pure functions of the ledger's record and the nodes' reports.
//!
//! A proposer probes, calls [`Record::propose`], gathers promises, calls [`designate`], has the
//! new members take the opening batch, and calls [`Record::activate`]. Each node guards its part
//! with an [`Acceptor`]. `docs/architecture.md` has the protocol and its rules.

mod acceptor;
mod consent;
mod designate;
mod origin;
mod record;
mod report;
#[cfg(test)]
mod tests;

pub use acceptor::{Acceptor, Refusal};
pub use consent::{Candidate, candidates};
pub use designate::{Blocked, Plan, designate};
pub use origin::{Origin, Written};
pub use record::{
    Commit, Configuration, FEATURES, MAX_NODES, Member, NodeEntry, Proposal, RECORD_VERSION,
    Record, RecordError, Rollback,
};
pub use report::Report;
