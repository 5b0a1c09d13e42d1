//! What an authentic report has to say.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::{AttestError, Check, Pins, Report, Tcb, Trail};

/// The machines to allow, with or without a paravisor. The default is all.
#[derive(Clone, Debug, Default)]
pub struct SnpRules {
    /// A generation that is not listed is refused. `None` allows any firmware.
    pub minimum_tcb: Option<BTreeMap<Generation, Tcb>>,
    /// Unless both are empty, a machine must be one of the chips, or have one of the providers' VLEKs.
    pub chips: BTreeSet<[u8; 64]>,
    pub providers: BTreeSet<String>,
    pub protections: BTreeSet<Protection>,
    /// The bits that the mitigation vectors must have. Each generation numbers them differently.
    pub mitigations: BTreeMap<Generation, u64>,
}

/// A family of processors with a root of its own. Each numbers its TCB differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Generation {
    Milan,
    Genoa,
    Turin,
}

/// A setting of the host's machine that the firmware reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protection {
    AliasCheck,
    CiphertextHiding,
    Ecc,
    NoRapl,
    NoSmt,
    Tsme,
}

impl SnpRules {
    pub(crate) fn refusing_all() -> Self {
        Self { minimum_tcb: Some(BTreeMap::new()), ..Self::default() }
    }

    /// Hosts of one kind differ in the other protections, so those are the operator's to add.
    pub(crate) fn of(report: &Report, generation: Generation, provider: Option<String>) -> Self {
        let usual = [Protection::AliasCheck, Protection::CiphertextHiding].into_iter();
        let mitigations = Some((generation, report.mitigations())).filter(|(_, bits)| *bits != 0);
        Self {
            minimum_tcb: Some([(generation, report.lowest_tcb())].into()),
            chips: BTreeSet::new(),
            providers: provider.into_iter().collect(),
            protections: usual.filter(|it| it.is_in(report)).collect(),
            mitigations: mitigations.into_iter().collect(),
        }
    }

    pub(crate) fn check(
        &self,
        report: &Report,
        generation: Generation,
        provider: Option<&str>,
        trail: &mut Trail,
    ) -> Result<(), AttestError> {
        let launch = report.policy();
        trail.require(
            Check::Debug,
            !launch.debug_allowed(),
            "the host may not debug it",
            || "the host may debug this guest, and so read its memory".into(),
        )?;
        trail.require(
            Check::MigrationAgent,
            !launch.migrate_ma_allowed(),
            "it can have none",
            || "a migration agent may export this guest's memory".into(),
        )?;
        if let Some(minimums) = &self.minimum_tcb {
            let unlisted =
                || Check::MinimumTcb.fails(format!("the policy has none for {generation}"));
            let minimum = *minimums.get(&generation).ok_or_else(unlisted)?;
            // Old firmware may have harmed the guest before the host updated it.
            for (which, tcb) in
                [("reported", report.reported_tcb()), ("launch", report.launch_tcb())]
            {
                Check::MinimumTcb.require(tcb.is_at_least(minimum), || {
                    format!("its {which} TCB is {tcb}, and the policy needs {minimum}")
                })?;
            }
            trail.note(Check::MinimumTcb, "the firmware reaches min_tcb, and did at the launch");
        }
        if !(self.chips.is_empty() && self.providers.is_empty()) {
            let is_listed = self.chips.contains(&report.chip_id())
                || provider.is_some_and(|name| self.providers.contains(name));
            trail.require(Check::Machine, is_listed, "its chip or provider is listed", || {
                let provider = provider.map_or("no VLEK".into(), |it| format!("the VLEK of {it:?}"));
                let chip = hex::encode(report.chip_id());
                format!("it is chip {chip} with {provider}, and `chips` and `vlek_providers` allow neither")
            })?;
        }
        if let Some(lacking) = self.protections.iter().find(|it| !it.is_in(report)) {
            return Err(Check::Protections.fails(format!("the host's machine lacks {lacking}")));
        }
        let (has, needs) = (report.mitigations(), *self.mitigations.get(&generation).unwrap_or(&0));
        Check::Protections.require(has & needs == needs, || {
            format!("its mitigations are {has:#x}, and the policy needs {needs:#x}")
        })?;
        if needs != 0 || !self.protections.is_empty() {
            trail.note(Check::Protections, "the machine has those that the policy names");
        }
        Ok(())
    }
}

/// For a guest without a paravisor.
pub(crate) fn check_pins(
    report: &Report,
    pins: &Pins,
    trail: &mut Trail,
) -> Result<(), AttestError> {
    let unlisted =
        |value: &[u8]| format!("it has {}, which is not one that is allowed", hex::encode(value));
    let (vmpl, data, measurement) = (report.vmpl(), report.host_data(), report.measurement());
    trail.require(Check::Vmpl, pins.vmpl.is_none_or(|it| it == vmpl), "it is allowed", || {
        format!("it was asked for at VMPL {vmpl}, which the policy does not allow")
    })?;
    let is_listed = pins.host_data.is_empty() || pins.host_data.contains(&data);
    trail.require(Check::HostData, is_listed, "it is allowed", || unlisted(&data))?;
    let is_listed = pins.measurements.contains(&measurement);
    trail.require(Check::Measurement, is_listed, "it is listed", || unlisted(&measurement))
}

impl Generation {
    pub(crate) const ALL: [Self; 3] = [Self::Milan, Self::Genoa, Self::Turin];
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl FromStr for Generation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|each| each.to_string().eq_ignore_ascii_case(text));
        known.ok_or_else(|| format!("{text:?} is not milan, genoa or turin"))
    }
}

impl Protection {
    const ALL: [Self; 6] = [
        Self::AliasCheck,
        Self::CiphertextHiding,
        Self::Ecc,
        Self::NoRapl,
        Self::NoSmt,
        Self::Tsme,
    ];

    fn is_in(self, report: &Report) -> bool {
        let platform = report.platform();
        match self {
            Self::AliasCheck => platform.alias_check_complete(),
            Self::CiphertextHiding => platform.ciphertext_hiding_enabled(),
            Self::Ecc => platform.ecc_enabled(),
            Self::NoRapl => platform.rapl_disabled(),
            Self::NoSmt => !platform.smt_enabled(),
            Self::Tsme => platform.tsme_enabled(),
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AliasCheck => "alias_check",
            Self::CiphertextHiding => "ciphertext_hiding",
            Self::Ecc => "ecc",
            Self::NoRapl => "no_rapl",
            Self::NoSmt => "no_smt",
            Self::Tsme => "tsme",
        })
    }
}

impl FromStr for Protection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|each| each.to_string().eq_ignore_ascii_case(text));
        let all = Self::ALL.map(|each| each.to_string()).join(", ");
        known.ok_or_else(|| format!("{text:?} is none of {all}"))
    }
}
