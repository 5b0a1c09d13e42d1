//! Attestation on AMD SEV-SNP and Intel TDX, each by itself or under Azure's paravisor.
//!
//! A [`Source`] collects this machine's [`Evidence`], [`verify`] judges any machine's by a [`Policy`],
//! and an [`Attester`] binds both to a TLS key. Only a source can use the network, and only the
//! address that it is given. `docs/reference/attestation.md` lists the checks.

mod attester;
mod azure;
mod certificates;
mod error;
mod evidence;
mod policy;
mod small_file;
mod snp;
mod source;
mod tdx;
mod verify;

pub use attester::{Attester, EXTENSION_OID, stated_configuration};
pub use azure::Pcrs;
pub use certificates::Certificates;
pub use error::{AttestError, Check};
pub use evidence::{Evidence, Platform};
pub use policy::{Pins, Policy};
pub use small_file::{read_at_most, read_small_file};
pub use snp::{Generation, Protection, Report, SnpRules, Tcb};
pub use source::Source;
pub use tdx::{TdxFloor, TdxImage, TdxStatus};
pub use verify::{Trail, Verified, verify};
