//! The system treats the device like any disk.

use crate::harness::Suite;

pub(crate) fn add(_suite: &mut Suite) {}
