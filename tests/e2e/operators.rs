//! Commands and settings do what they say.

use crate::harness::Suite;

pub(crate) fn add(_suite: &mut Suite) {}
