//! A volume's configuration, its key and its ledger, and what an operator does with them.
//!
//! This crate is internal to `rbc`. It parses no arguments, and leaves the printing to its caller.

mod access;
mod attester;
mod blocking;
mod config;
mod created;
mod dm_crypt;
mod doctor;
mod error;
mod exposure;
mod guest;
mod inspection;
mod key;
mod key_file;
mod memory;
mod names;
mod nimble;
mod operations;
mod places;
mod policy;
pub mod redact;
mod target;
mod text;
mod units;
mod url;

pub use access::{EtcdFiles, client_certificate};
pub use attester::read_policy;
pub use blocking::block_on;
pub use config::Config;
pub use doctor::examine;
pub use doctor::finding::{Finding, Verdict};
pub use error::{CommandError, ERROR_PREFIX, usage};
pub use names::{parse_address, parse_name, parse_node};
pub use nimble::endorser::endorse;
pub use nimble::ledger::NimbleLedger;
pub use nimble::recruit::Recruiting;
pub use nimble::survey::{EndorserState, Health, Survey};
pub use operations::attach::{Attachment, attach};
pub use operations::create::{NewFiles, NewVolume, create, disk_blocks};
pub use operations::policies::{Revision, Unrevised};
pub use operations::provision::{Delivery, provision};
pub use operations::reconfigure::{Reconfiguration, reconfigure};
pub use operations::running::{detach, grow, recover};
pub use operations::serve::serve;
pub use places::{SYSTEM_DIR, installed_configurations};
pub use policy::{ENDORSER_CONFIGURATION, floor_lines, parse_metadata_url, policy_table};
pub use target::Target;
pub use units::{parse_hex, parse_seconds, parse_volume_size};
pub use url::{BackendUrl, LedgerUrl};
