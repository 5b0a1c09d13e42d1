//! Getting data in and out: snapshots, restores and images.

pub(crate) mod bucket;
mod clouds;
pub(crate) mod export;
pub(crate) mod fill;
pub(crate) mod import;
pub(crate) mod library;
mod primary;
pub(crate) mod repo_url;
pub(crate) mod restore;
mod sectors;
pub(crate) mod take;
