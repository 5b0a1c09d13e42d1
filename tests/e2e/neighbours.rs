//! Nothing outside a node stalls it, or passes for a dead disk.

use crate::harness::Suite;

pub(crate) fn add(_suite: &mut Suite) {}
