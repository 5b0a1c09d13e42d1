//! AMD SEV-SNP.

mod report;
mod rules;
pub(crate) mod source;
mod verify;

pub(crate) use report::REPORT_BYTES;
pub use report::{Report, Tcb};
pub(crate) use rules::check_pins;
pub use rules::{Generation, Protection, SnpRules};
pub(crate) use verify::{Machine, firmware_alone, verify};
