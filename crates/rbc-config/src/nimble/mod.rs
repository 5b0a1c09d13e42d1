//! Running endorsers, and looking after the ledger that they make.

pub(crate) mod endorser;
pub(crate) mod heights;
pub(crate) mod ledger;
pub(crate) mod recruit;
pub(crate) mod survey;
