//! Matchmaker Paxos ballots, as types without locks or I/O. `rbc-node` makes the calls.
//!
//! | Step | The proposer | Each node that it asks |
//! |---|---|---|
//! | 0. Probe | Its [`Intents`] let it go on, and [`designate`] shows that it could finish | Gives a [`Report`] |
//! | 1. Match | [`Record::next_ballot`], [`Record::propose`] | |
//! | 2. Fence | [`Proposer::promised`], [`Proposer::fenced`] | [`Acceptor::promise`] |
//! | 3. Reconfigure | [`Proposer::settled`], [`Proposer::audited`], [`Proposer::joined`] | [`Settle`], [`Audit`], [`Reconfigure`] |
//! | 4. Activate | [`Proposer::configuration`], [`Record::activate`] | [`Acceptor::follows`] |
//!
//! `docs/architecture.md` has the rules that comments cite by number.

mod acceptor;
mod consent;
mod designate;
mod failover;
mod fate;
mod filling;
mod history;
mod intent;
mod lease;
mod origin;
mod proposer;
mod record;
mod report;
mod requests;
mod snapshots;
#[cfg(test)]
mod tests;

pub use acceptor::{Acceptor, Refusal};
pub use consent::{Candidate, candidates};
pub use designate::{Blocked, Lag, Laggards, Plan, designate};
pub use failover::{Restraint, Sighted, Suspicion};
pub use fate::Fate;
pub use filling::Filling;
pub use history::{Event, Held, History, Kind, Note};
pub use intent::{Intent, Intents, Namesake, Rival};
pub use lease::Lease;
pub use origin::{Origin, Written};
pub use proposer::{Proposer, Stage};
pub use record::{
    BALLOT_MARGIN, Commit, Configuration, FEATURES, MAX_NODES, Member, NodeEntry, Proposal,
    RECORD_VERSION, Record, RecordError, Rollback,
};
pub use report::Report;
pub use requests::{Audit, Reconfigure, Settle, Way};
pub use snapshots::{Newest, Snapshots};
