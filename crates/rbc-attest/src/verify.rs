//! Judges evidence from any platform: first the hardware's word, and then what runs on it.

use ring::digest::{Algorithm, SHA256, SHA384, digest};

use crate::evidence::Hardware;
use crate::{AttestError, Check, Evidence, Pins, Policy, SnpRules, TdxFloor, snp, tdx};

/// The checks that have passed so far, each with what it has shown.
#[derive(Debug, Default)]
pub struct Trail(pub Vec<(Check, String)>);

/// Evidence that has passed.
pub struct Verified {
    /// With only the certificates that another verifier needs.
    pub(crate) evidence: Evidence,
    firmware: Firmware,
}

enum Firmware {
    Snp(snp::Machine),
    Tdx(tdx::Machine),
}

/// `now` is in seconds since 1970.
pub fn verify(
    evidence: &Evidence,
    policy: &Policy,
    now: u64,
    trail: &mut Trail,
) -> Result<Verified, AttestError> {
    let (hardware, firmware) = match &evidence.hardware {
        Hardware::Snp(report, certificates) => {
            let (chain, machine) = snp::verify(report, certificates, policy, now, trail)?;
            (Hardware::Snp(report.clone(), chain), Firmware::Snp(machine))
        }
        Hardware::Tdx(quote, collateral) => {
            let machine = tdx::verify(quote, collateral.as_ref(), policy, now, trail)?;
            (evidence.hardware.clone(), Firmware::Tdx(machine))
        }
    };
    if let Some(vtpm) = &evidence.vtpm {
        vtpm.verify(&hardware, trail)?;
    }
    match (&policy.pins, &evidence.vtpm, &hardware) {
        (None, ..) => {}
        (Some(pins), Some(vtpm), _) => vtpm.check_pins(&hardware, pins, trail)?,
        (Some(pins), None, Hardware::Snp(report, _)) => snp::check_pins(report, pins, trail)?,
        (Some(pins), None, Hardware::Tdx(quote, _)) => tdx::check_pins(quote, pins, trail)?,
    }
    Ok(Verified { evidence: Evidence { hardware, vtpm: evidence.vtpm.clone() }, firmware })
}

impl Verified {
    /// What the operator should know, though it refuses nothing.
    pub fn warning(&self) -> Option<&str> {
        match &self.firmware {
            Firmware::Snp(_) => None,
            Firmware::Tdx(machine) => machine.warning.as_deref(),
        }
    }

    /// What tells its processor from any other, unless the host has masked that.
    pub fn chip(&self) -> Option<Vec<u8>> {
        let id = match (&self.evidence.hardware, &self.firmware) {
            (Hardware::Snp(report, _), _) => report.chip_id().to_vec(),
            (_, Firmware::Tdx(machine)) => machine.id.clone(),
            (Hardware::Tdx(..), Firmware::Snp(_)) => return None,
        };
        Some(id).filter(|id| !is_blank(id))
    }

    /// Fails if it is plain that a stranger's guest could show the same measurements.
    pub fn check_reach(&self) -> Result<(), AttestError> {
        let flaw = match (&self.evidence.vtpm, &self.evidence.hardware, &self.firmware) {
            (Some(vtpm), ..) => vtpm.image().flaw(),
            (None, Hardware::Tdx(quote, _), _) => quote.image().flaw(),
            (None, _, Firmware::Snp(machine)) => machine.flaw(),
            (None, _, Firmware::Tdx(_)) => None,
        };
        flaw.map_or(Ok(()), |why| Err(Check::Image.fails(why)))
    }

    /// Fails unless the guest has asked for this evidence with `data`.
    pub fn check_data(&self, data: &[u8; 64]) -> Result<(), AttestError> {
        Check::Binding.require(self.evidence.data() == *data, || {
            "it was made for another key, volume or challenge".into()
        })?;
        let nonce = self.evidence.vtpm.as_ref().map(|vtpm| vtpm.nonce());
        Check::Binding.require(nonce.is_none_or(|it| it == digest(&SHA256, data).as_ref()), || {
            "its TPM quote was made for another report".into()
        })
    }

    /// Fails unless this is the only `configuration` that the guest has run since it booted. Raw
    /// SEV-SNP has no register for that, and passes.
    pub fn check_measured(&self, configuration: &[u8; 32]) -> Result<(), AttestError> {
        let (name, value, expected) = match (&self.evidence.vtpm, &self.evidence.hardware) {
            (Some(vtpm), _) => ("PCR 8", vtpm.configuration(), extended(&SHA256, configuration)),
            (None, Hardware::Tdx(quote, _)) => {
                ("RTMR3", &quote.body().rt_mr3[..], extended(&SHA384, configuration))
            }
            (None, Hardware::Snp(..)) => return Ok(()),
        };
        if is_blank(value) {
            return Err(AttestError::Unmeasured);
        }
        Check::Configuration.require(value == expected, || another_configuration(name))
    }

    /// The narrowest policy that admits this machine's software and firmware, on any chip.
    pub fn policy(&self) -> Policy {
        let mut pins = Pins::default();
        match (&self.evidence.vtpm, &self.evidence.hardware) {
            (Some(vtpm), hardware) => {
                pins.paravisors.insert(hardware.launch_measurement());
                pins.azure.insert(vtpm.image());
            }
            (None, Hardware::Tdx(quote, _)) => drop(pins.tdx.insert(quote.image())),
            (None, Hardware::Snp(report, _)) => {
                pins.measurements.insert(report.measurement());
                pins.vmpl = Some(report.vmpl());
                pins.host_data.extend(Some(report.host_data()).filter(|it| !is_blank(it)));
            }
        }
        let (snp, tdx): (SnpRules, Option<TdxFloor>) = match &self.firmware {
            Firmware::Snp(machine) => (machine.rules.clone(), None),
            Firmware::Tdx(machine) => (SnpRules::refusing_all(), Some(machine.floor.clone())),
        };
        Policy { pins: Some(pins), snp, tdx, ..Policy::default() }
    }
}

impl Hardware {
    /// Of what the processor has loaded: on Azure, the paravisor.
    pub(crate) fn launch_measurement(&self) -> [u8; 48] {
        match self {
            Self::Snp(report, _) => report.measurement(),
            Self::Tdx(quote, _) => quote.body().mr_td,
        }
    }
}

impl Trail {
    pub(crate) fn note(&mut self, check: Check, shown: impl Into<String>) {
        self.0.push((check, shown.into()));
    }

    /// Notes what has been `shown` if `holds`, and otherwise fails with `why`.
    pub(crate) fn require(
        &mut self,
        check: Check,
        holds: bool,
        shown: &str,
        why: impl FnOnce() -> String,
    ) -> Result<(), AttestError> {
        check.require(holds, why).map(|()| self.note(check, shown))
    }
}

pub(crate) fn is_blank(register: &[u8]) -> bool {
    register.iter().all(|byte| *byte == 0)
}

/// A register that began blank, once `configuration` has been padded with zeros and extended into it.
pub(crate) fn extended(hash: &'static Algorithm, configuration: &[u8; 32]) -> Vec<u8> {
    let mut input = vec![0; 2 * hash.output_len()];
    input[hash.output_len()..][..configuration.len()].copy_from_slice(configuration);
    digest(hash, &input).as_ref().to_vec()
}

pub(crate) fn another_configuration(register: &str) -> String {
    format!(
        "{register} holds another configuration, or something else; a guest runs one volume or endorser for each boot, so reboot it, and not through GRUB"
    )
}
