//! What authentic evidence has to say.

use std::collections::BTreeSet;

use crate::{Certificates, Pcrs, SnpRules, TdxFloor, TdxImage};

/// Guests that the host can debug or migrate are always refused. The default admits any other
/// guest, unless Intel finds fault with its firmware.
#[derive(Clone, Debug)]
pub struct Policy {
    /// `None` allows any software.
    pub pins: Option<Pins>,
    pub snp: SnpRules,
    /// `None` refuses TDX.
    pub tdx: Option<TdxFloor>,
    /// Roots to trust besides AMD's and Intel's. No hardware stands behind them.
    pub test_roots: Certificates,
}

/// The software to allow. A platform for which nothing is listed is refused.
#[derive(Clone, Debug, Default)]
pub struct Pins {
    /// Raw SEV-SNP.
    pub measurements: BTreeSet<[u8; 48]>,
    /// `None` allows any.
    pub vmpl: Option<u32>,
    /// Empty allows any.
    pub host_data: BTreeSet<[u8; 32]>,
    /// Raw TDX.
    pub tdx: BTreeSet<TdxImage>,
    /// Azure's images.
    pub azure: BTreeSet<Pcrs>,
    /// Launch measurements or MRTDs.
    pub paravisors: BTreeSet<[u8; 48]>,
    /// Digests of SEV-SNP ID keys. Each admits any paravisor that it has signed.
    pub paravisor_signers: BTreeSet<[u8; 48]>,
}

impl Default for Policy {
    fn default() -> Self {
        let (snp, test_roots) = Default::default();
        Self { pins: None, snp, tdx: Some(TdxFloor::default()), test_roots }
    }
}
