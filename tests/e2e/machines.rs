//! Hung, full, thin and duplicated machines.

use crate::harness::Suite;

pub(crate) fn add(_suite: &mut Suite) {}
