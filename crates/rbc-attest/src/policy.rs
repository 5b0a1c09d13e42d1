//! What an authentic report has to say.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use crate::{AttestError, Certificates, Check, Report, Tcb};

/// `None` allows any value. Guests that the host can debug or migrate are always refused.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub measurements: Option<BTreeSet<[u8; 48]>>,
    /// A generation that is not listed is refused.
    pub minimum_tcb: Option<BTreeMap<Generation, Tcb>>,
    pub vmpl: Option<u32>,
    pub host_data: Option<BTreeSet<[u8; 32]>>,
    /// Roots to trust besides AMD's, whose reports count as Milan's. No hardware stands behind them.
    pub test_roots: Certificates,
}

/// A family of processors with a root of its own. Each numbers its TCB differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Generation {
    Milan,
    Genoa,
    Turin,
}

impl Policy {
    pub(crate) fn check(&self, report: &Report, generation: Generation) -> Result<(), AttestError> {
        Check::Debug.require(!report.policy().debug_allowed(), || {
            "the host may debug this guest, and so read its memory".into()
        })?;
        Check::MigrationAgent.require(!report.policy().migrate_ma_allowed(), || {
            "a migration agent may export this guest's memory".into()
        })?;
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
        }
        Check::Vmpl.require(self.vmpl.is_none_or(|vmpl| vmpl == report.vmpl()), || {
            format!("it was asked for at VMPL {}, which the policy does not allow", report.vmpl())
        })?;
        one_of(Check::HostData, &self.host_data, report.host_data())?;
        one_of(Check::Measurement, &self.measurements, report.measurement())
    }
}

fn one_of<const N: usize>(
    check: Check,
    allowed: &Option<BTreeSet<[u8; N]>>,
    value: [u8; N],
) -> Result<(), AttestError> {
    check.require(allowed.as_ref().is_none_or(|allowed| allowed.contains(&value)), || {
        format!("it has {}, which is not one that is allowed", hex::encode(value))
    })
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
