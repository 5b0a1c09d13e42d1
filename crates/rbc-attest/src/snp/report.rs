//! An attestation report, kept as the bytes that the firmware signed.
//!
//! The `sev` crate's parser refuses reserved bytes that are set and processors that it does not
//! know, and it verifies a new encoding of what it parsed. So the few fields that a policy needs
//! are read here, and the tests compare them with that parser's.

use std::fmt;

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P384_SHA384_FIXED, EcdsaKeyPair, UnparsedPublicKey};
use serde::Deserialize;
use sev::firmware::guest::{GuestPolicy, KeyInfo, PlatformInfo};

use crate::{AttestError, Check};

pub(crate) const REPORT_BYTES: usize = 0x4A0;

const VERSION: usize = 0x00;
const POLICY: usize = 0x08;
const VMPL: usize = 0x30;
const SIGNATURE_ALGORITHM: usize = 0x34;
const PLATFORM_INFO: usize = 0x40;
const KEY_INFO: usize = 0x48;
const REPORT_DATA: usize = 0x50;
const MEASUREMENT: usize = 0x90;
const HOST_DATA: usize = 0xC0;
const ID_KEY_DIGEST: usize = 0xE0;
const REPORTED_TCB: usize = 0x180;
/// From version 3 on.
const CPUID_FAMILY: usize = 0x188;
const CHIP_ID: usize = 0x1A0;
const LAUNCH_TCB: usize = 0x1F0;
/// At the launch and now, from version 5 on.
const MITIGATIONS: [usize; 2] = [0x1F8, 0x200];
/// All that comes before is signed.
const SIGNATURE: usize = 0x2A0;
/// The signature's R and S are little-endian, and padded from 48 bytes to 72.
const SCALARS: [usize; 2] = [SIGNATURE, SIGNATURE + 72];
const SCALAR_BYTES: usize = 48;

const ECDSA_P384_SHA384: u32 = 1;
const TURIN_FAMILY: u8 = 0x1A;

/// Well formed, and not yet verified.
#[derive(Clone)]
pub struct Report(Box<[u8; REPORT_BYTES]>);

/// The versions of the firmware and microcode. Only Turin has `fmc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tcb {
    pub fmc: u8,
    pub bootloader: u8,
    pub tee: u8,
    pub snp: u8,
    pub microcode: u8,
}

impl Report {
    pub fn parse(bytes: &[u8]) -> Result<Self, AttestError> {
        let report = Self(bytes.to_vec().try_into().map_err(|_| {
            Check::Format.fails(format!("it is not {REPORT_BYTES} bytes long; give the raw report"))
        })?);
        let version = report.version();
        // AMD's later versions give meaning to reserved bytes, and move nothing.
        Check::Format.require(version >= 2, || {
            format!("it has version {version}, and rbc reads those from 2 on")
        })?;
        let is_signed = report.word(SIGNATURE_ALGORITHM) == ECDSA_P384_SHA384
            && report.key_info().signing_key() <= 1;
        Check::Format
            .require(is_signed, || "it is not signed with ECDSA P-384 by a VCEK or VLEK".into())?;
        Ok(report)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..]
    }

    pub fn version(&self) -> u32 {
        self.word(VERSION)
    }

    pub fn vmpl(&self) -> u32 {
        self.word(VMPL)
    }

    pub fn report_data(&self) -> [u8; 64] {
        self.field(REPORT_DATA)
    }

    pub fn measurement(&self) -> [u8; 48] {
        self.field(MEASUREMENT)
    }

    pub fn host_data(&self) -> [u8; 32] {
        self.field(HOST_DATA)
    }

    /// Zeros if the host has masked it.
    pub fn chip_id(&self) -> [u8; 64] {
        self.field(CHIP_ID)
    }

    /// The TCB that the signing key was derived for.
    pub fn reported_tcb(&self) -> Tcb {
        self.tcb(REPORTED_TCB)
    }

    pub fn launch_tcb(&self) -> Tcb {
        self.tcb(LAUNCH_TCB)
    }

    /// The oldest version of each part, of those at the launch and now.
    pub(crate) fn lowest_tcb(&self) -> Tcb {
        let (now, then) = (self.reported_tcb(), self.launch_tcb());
        Tcb {
            fmc: now.fmc.min(then.fmc),
            bootloader: now.bootloader.min(then.bootloader),
            tee: now.tee.min(then.tee),
            snp: now.snp.min(then.snp),
            microcode: now.microcode.min(then.microcode),
        }
    }

    /// `VCEK`, the chip's own key, or `VLEK`, a cloud provider's.
    pub fn signing_key(&self) -> &'static str {
        if self.key_info().signing_key() == 0 { "VCEK" } else { "VLEK" }
    }

    /// The certificate that it needs, for a person.
    pub(crate) fn signer(&self) -> String {
        let (kind, chip) = (self.signing_key(), hex::encode(self.chip_id()));
        format!("the {kind} of chip {chip} at TCB {}", self.reported_tcb())
    }

    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        vec![
            ("measurement", hex::encode(self.measurement())),
            ("id key", hex::encode(self.id_key())),
            ("host_data", hex::encode(self.host_data())),
            ("vmpl", self.vmpl().to_string()),
            ("tcb", self.reported_tcb().to_string()),
            ("launch tcb", self.launch_tcb().to_string()),
            ("report data", hex::encode(self.report_data())),
            ("chip id", hex::encode(self.chip_id())),
            ("format", format!("version {}, signed by a {}", self.version(), self.signing_key())),
        ]
    }

    /// The digest of the key that has signed the launch measurement, or zeros.
    pub(crate) fn id_key(&self) -> [u8; 48] {
        self.field(ID_KEY_DIGEST)
    }

    pub(crate) fn platform(&self) -> PlatformInfo {
        u64::from_le_bytes(self.field(PLATFORM_INFO)).into()
    }

    /// The bits of those that the firmware has verified both at the launch and now.
    pub(crate) fn mitigations(&self) -> u64 {
        let [then, now] = MITIGATIONS.map(|at| u64::from_le_bytes(self.field(at)));
        if self.version() >= 5 { then & now } else { 0 }
    }

    pub(crate) fn policy(&self) -> GuestPolicy {
        u64::from_le_bytes(self.field(POLICY)).into()
    }

    pub(crate) fn is_signed_by(&self, public_key: &[u8]) -> bool {
        let signature: Vec<u8> = SCALARS
            .iter()
            .flat_map(|at| self.0[*at..][..SCALAR_BYTES].iter().rev())
            .copied()
            .collect();
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, public_key);
        // Setting the signature again changes the report only if its padding is not zero.
        key.verify(&self.0[..SIGNATURE], &signature).is_ok()
            && self.clone().with_signature(&signature).0 == self.0
    }

    /// What the firmware does, for the test signer.
    pub(crate) fn signed(mut self, data: &[u8; 64], key: &EcdsaKeyPair) -> Option<Self> {
        self.0[REPORT_DATA..][..data.len()].copy_from_slice(data);
        let signature = key.sign(&SystemRandom::new(), &self.0[..SIGNATURE]).ok()?;
        Some(self.with_signature(signature.as_ref()))
    }

    fn with_signature(mut self, big_endian: &[u8]) -> Self {
        self.0[SIGNATURE..].fill(0);
        for (at, scalar) in SCALARS.into_iter().zip(big_endian.chunks(SCALAR_BYTES)) {
            let place = &mut self.0[at..][..SCALAR_BYTES];
            place.copy_from_slice(scalar);
            place.reverse();
        }
        self
    }

    fn tcb(&self, at: usize) -> Tcb {
        if self.is_from_turin() {
            let [fmc, bootloader, tee, snp, .., microcode] = self.field::<8>(at);
            Tcb { fmc, bootloader, tee, snp, microcode }
        } else {
            let [bootloader, tee, .., snp, microcode] = self.field::<8>(at);
            Tcb { fmc: 0, bootloader, tee, snp, microcode }
        }
    }

    /// Version 2 does not name the processor, but only Turin's chip ids have just 8 bytes.
    fn is_from_turin(&self) -> bool {
        let id = self.chip_id();
        match self.version() {
            2 => id != [0; 64] && id[8..] == [0; 56],
            _ => self.0[CPUID_FAMILY] == TURIN_FAMILY,
        }
    }

    fn key_info(&self) -> KeyInfo {
        self.word(KEY_INFO).into()
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.field(at))
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("every field lies within a report")
    }
}

impl Tcb {
    /// Each part counts by itself: a newer one does not make up for an older.
    pub(crate) fn is_at_least(self, minimum: Self) -> bool {
        let parts = |tcb: Self| [tcb.fmc, tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode];
        parts(self).into_iter().zip(parts(minimum)).all(|(has, needs)| has >= needs)
    }
}

/// As it is written in a configuration.
impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        let fmc = if *fmc > 0 { format!("fmc = {fmc}, ") } else { String::new() };
        write!(
            f,
            "{{ {fmc}bootloader = {bootloader}, tee = {tee}, snp = {snp}, microcode = {microcode} }}"
        )
    }
}
