//! Nothing outside a node stalls it, or passes for a dead disk.

mod clients;
mod ledgers;
mod process;

use crate::harness::Suite;

pub(crate) fn add(suite: &mut Suite) {
    clients::add(suite);
    ledgers::add(suite);
    process::add(suite);
}
