//! What an operator does to a volume.

pub(crate) mod attach;
mod background;
pub(crate) mod create;
pub(crate) mod destroy;
pub(crate) mod history;
pub(crate) mod policies;
pub(crate) mod provision;
pub(crate) mod reconfigure;
pub(crate) mod relocate;
pub(crate) mod running;
pub(crate) mod serve;
pub(crate) mod setup;
mod stopped;
