//! Commands and settings do what they say.

mod files;
mod nodes;
mod starting;

use crate::harness::Suite;

pub(crate) fn add(suite: &mut Suite) {
    files::add(suite);
    nodes::add(suite);
    starting::add(suite);
}
