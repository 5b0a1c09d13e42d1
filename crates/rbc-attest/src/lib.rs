//! AMD SEV-SNP attestation: getting a report, verifying it, and binding it to a TLS key.
//!
//! Nothing here uses the network. `docs/attestation.md` lists the checks.

mod attester;
mod certificates;
mod error;
mod policy;
mod report;
mod small_file;
mod source;
mod verify;

pub use attester::{Attester, EXTENSION_OID, stated_configuration};
pub use certificates::Certificates;
pub use error::{AttestError, Check};
pub use policy::{Generation, Policy};
pub use report::{Report, Tcb};
pub use small_file::{read_at_most, read_small_file};
pub use source::Source;
pub use verify::{Verified, verify};
