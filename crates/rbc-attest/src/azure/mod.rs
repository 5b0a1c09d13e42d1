//! Azure's confidential VMs. The processor measures a paravisor, which runs a TPM for the guest.
//!
//! The hardware's report vouches for the paravisor's claims, those for the TPM's key, and that key
//! for the PCRs. Only the PCRs say what the guest runs.

mod hcl;
mod metadata;
pub(crate) mod source;
mod tpm;
mod vtpm;

pub use vtpm::Pcrs;
pub(crate) use vtpm::Vtpm;
