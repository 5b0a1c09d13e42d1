//! The table's keys, and the rules that they must meet together.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rbc_attest::{Pins, Protection, SnpRules, TdxFloor};
use serde::Deserialize;

use super::values::{self, AzureImage, Floors, Mitigations, RawTdxImage};

/// It pins all that reaches rbc, on each platform that it admits.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Keys")]
pub(crate) struct AttestationConfig {
    pub(crate) pins: Pins,
    pub(crate) snp: SnpRules,
    pub(crate) tdx: Option<TdxFloor>,
    pub(crate) test_root: Option<PathBuf>,
    pub(super) certs: Option<PathBuf>,
    pub(super) metadata_url: Option<String>,
    pub(super) test_signer: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    #[serde(default, deserialize_with = "values::hex_set")]
    measurements: BTreeSet<[u8; 48]>,
    #[serde(default, deserialize_with = "values::vmpl")]
    vmpl: u32,
    #[serde(default, deserialize_with = "values::hex_set")]
    host_data: BTreeSet<[u8; 32]>,
    #[serde(default, deserialize_with = "values::hex_set")]
    paravisors: BTreeSet<[u8; 48]>,
    #[serde(default, deserialize_with = "values::hex_set")]
    paravisor_signers: BTreeSet<[u8; 48]>,
    #[serde(default, deserialize_with = "values::images")]
    azure: Vec<AzureImage>,
    #[serde(default, deserialize_with = "values::images")]
    tdx: Vec<RawTdxImage>,
    min_tcb: Floors,
    #[serde(default, deserialize_with = "values::hex_set")]
    chips: BTreeSet<[u8; 64]>,
    #[serde(default, deserialize_with = "values::word_set")]
    vlek_providers: BTreeSet<String>,
    #[serde(default, deserialize_with = "values::words")]
    protections: BTreeSet<Protection>,
    #[serde(default)]
    mitigations: Mitigations,
    certs: Option<PathBuf>,
    #[serde(default, deserialize_with = "values::metadata_url")]
    metadata_url: Option<String>,
    test_root: Option<PathBuf>,
    test_signer: Option<PathBuf>,
}

impl Keys {
    /// Why it would admit a stranger or nobody, or would ignore a key that seems to guard something.
    fn flaw(&self) -> Option<&'static str> {
        let (raw_snp, azure, raw_tdx) =
            (!self.measurements.is_empty(), !self.azure.is_empty(), !self.tdx.is_empty());
        let paravisor = !(self.paravisors.is_empty() && self.paravisor_signers.is_empty());
        let snp_floor = self.min_tcb.snp.as_ref().is_none_or(|floors| !floors.is_empty());
        let flaws = [
            (
                paravisor && !azure,
                "a paravisor runs any guest, so it cannot tell your image from a stranger's; add [[attestation.azure]] with the PCRs that `make image` prints",
            ),
            (
                azure && !paravisor,
                "[[attestation.azure]] needs `paravisors`: without that, a stranger's VM can make up the PCRs",
            ),
            (
                !(raw_snp || azure || raw_tdx),
                "it pins no image, so it cannot tell yours from a stranger's; add `measurements`, [[attestation.azure]] or [[attestation.tdx]], as `rbc attest policy` prints them",
            ),
            (
                self.paravisor_signers.contains(&[0; 48]),
                "`paravisor_signers` has zeros, which any stranger's unsigned VM reports; remove that",
            ),
            (
                self.chips.contains(&[0; 64]),
                "`chips` has zeros, which any host can report by masking the id; remove that",
            ),
            (raw_snp && !snp_floor, "`measurements` needs min_tcb.milan, .genoa or .turin"),
            (raw_tdx && self.min_tcb.tdx.is_none(), "[[attestation.tdx]] needs min_tcb.tdx"),
            (
                !raw_snp && (self.vmpl != 0 || !self.host_data.is_empty()),
                "`vmpl` and `host_data` apply only to `measurements`; remove them",
            ),
        ];
        flaws.into_iter().find_map(|(has_it, flaw)| has_it.then_some(flaw))
    }
}

impl TryFrom<Keys> for AttestationConfig {
    type Error = String;

    fn try_from(keys: Keys) -> Result<Self, String> {
        if let Some(flaw) = keys.flaw() {
            return Err(format!("in [attestation], {flaw}"));
        }
        Ok(Self {
            pins: Pins {
                measurements: keys.measurements,
                vmpl: Some(keys.vmpl),
                host_data: keys.host_data,
                tdx: keys.tdx.into_iter().map(|image| image.0).collect(),
                azure: keys.azure.into_iter().map(|image| image.0).collect(),
                paravisors: keys.paravisors,
                paravisor_signers: keys.paravisor_signers,
            },
            snp: SnpRules {
                minimum_tcb: keys.min_tcb.snp,
                chips: keys.chips,
                providers: keys.vlek_providers,
                protections: keys.protections,
                mitigations: keys.mitigations.0,
            },
            tdx: keys.min_tcb.tdx,
            certs: keys.certs,
            metadata_url: keys.metadata_url,
            test_root: keys.test_root,
            test_signer: keys.test_signer,
        })
    }
}
