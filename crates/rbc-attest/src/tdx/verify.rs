//! Follows a quote's signatures up to Intel's root, and then judges the machine.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use dcap_qvl::verify::QuoteVerifier;
use dcap_qvl::{QuotePolicy, TcbStatus};
use x509_cert::der::DateTime;

use super::{Collateral, Quote};
use crate::{AttestError, Certificates, Check, Pins, Policy, Trail};

/// Bits of a guest's attributes.
const DEBUG: u64 = 1;
const SEPT_VE_DISABLE: u64 = 1 << 28;
const MIGRATABLE: u64 = 1 << 29;

/// The oldest firmware to allow. The default is what Intel called up to date, however long ago.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TdxFloor {
    /// The lowest `tcbEvaluationDataNumber`. Old collateral would call old firmware up to date for ever.
    pub evaluation: u32,
    /// Intel's verdicts to allow besides `UpToDate`.
    pub allow: BTreeSet<TdxStatus>,
}

/// One of Intel's verdicts on firmware that has a fault, short of being revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TdxStatus(&'static str);

pub(crate) struct Machine {
    /// The highest that it passes.
    pub(crate) floor: TdxFloor,
    pub(crate) warning: Option<String>,
    /// The PPID in its certificate.
    pub(crate) id: Vec<u8>,
}

/// `now` decides only the warning. The host owns the clock, and expiry must not stop a volume.
pub(crate) fn verify(
    quote: &Quote,
    collateral: Option<&Collateral>,
    policy: &Policy,
    now: u64,
    trail: &mut Trail,
) -> Result<Machine, AttestError> {
    let missing = |why: &str| {
        let wanted = quote.collateral();
        AttestError::MissingCollateral(format!("{why}put {wanted} into the folder of certificates"))
    };
    let collateral = collateral.filter(|it| it.is_for(quote)).ok_or_else(|| missing(""))?;
    let at = collateral.issued.max(quote.chain.last_issued());
    if at > collateral.expires {
        return Err(missing(
            "what is at hand had expired before the last certificate was issued; ",
        ));
    }
    check_attributes(quote, trail)?;

    let test_root = quote.chain.0.last().filter(|root| policy.test_roots.0.contains(root));
    let (verifier, root) = match test_root {
        Some(root) => {
            (QuoteVerifier::new(Certificates(vec![root.clone()]).to_der()), "a test root")
        }
        None => (QuoteVerifier::new_prod(), "Intel's root"),
    };
    let signed = &*collateral.signed;
    let claims =
        verifier.verify_with_policy(quote.as_bytes(), signed, at, &QuotePolicy::claims_only(at));
    let claims = claims.map_err(|error| Check::Quote.fails(format!("under {root}: {error:#}")))?;
    let (tcb, id) = (claims.tcb, claims.platform.pck.ppid);
    trail.note(
        Check::Quote,
        format!(
            "the quote, its enclave and the collateral are signed under {root}, and not revoked"
        ),
    );

    let unlisted = || Check::MinimumTcb.fails("the policy has none for tdx");
    let floor = policy.tdx.as_ref().ok_or_else(unlisted)?;
    let (status, evaluation) = (tcb.status.to_string(), tcb.eval_data_number);
    let fault =
        (tcb.status != TcbStatus::UpToDate).then(|| status.parse::<TdxStatus>()).transpose();
    let fault = fault.map_err(|why| Check::MinimumTcb.fails(why))?;
    Check::MinimumTcb.require(fault.is_none_or(|it| floor.allow.contains(&it)), || {
        let advisories = tcb.advisory_ids.join(", ");
        format!("Intel calls its firmware {status} ({advisories}); use another machine, or accept those flaws in min_tcb.tdx.allow")
    })?;
    let shown = format!("Intel calls the firmware {status}, in evaluation {evaluation}");
    trail.require(Check::MinimumTcb, evaluation >= floor.evaluation, &shown, || {
        format!("its collateral is of evaluation {evaluation}, and the policy needs {}; give that machine newer collateral", floor.evaluation)
    })?;

    let expiry = DateTime::from_unix_duration(Duration::from_secs(collateral.expires)).ok();
    let warning = expiry.filter(|_| now > collateral.expires).map(|expiry| {
        format!("{} expired at {expiry}, so it lacks what Intel has found since; fetch it again, and raise min_tcb.tdx.evaluation if Intel has", quote.collateral())
    });
    Ok(Machine { floor: TdxFloor { evaluation, allow: fault.into_iter().collect() }, warning, id })
}

/// The library refuses the same, but names no check.
fn check_attributes(quote: &Quote, trail: &mut Trail) -> Result<(), AttestError> {
    let has = |bit| u64::from_le_bytes(quote.body().td_attributes) & bit != 0;
    trail.require(Check::Debug, !has(DEBUG), "the host may not debug it", || {
        "the host may debug this guest, and so read its memory".into()
    })?;
    let is_settled = !has(MIGRATABLE) && !quote.has_service_td();
    trail.require(Check::MigrationAgent, is_settled, "it can have none", || {
        "it is migratable or bound to a service TD, which may export its memory".into()
    })?;
    trail.require(Check::Attributes, has(SEPT_VE_DISABLE), "SEPT_VE_DISABLE is set", || {
        "SEPT_VE_DISABLE is clear, so the host can raise exceptions on its private memory".into()
    })
}

/// For a guest without a paravisor.
pub(crate) fn check_pins(quote: &Quote, pins: &Pins, trail: &mut Trail) -> Result<(), AttestError> {
    let image = quote.image();
    trail.require(Check::Image, pins.tdx.contains(&image), "MRTD and RTMR0 to 2 are listed", || {
        format!("it has {image}, which no [[attestation.tdx]] allows")
    })
}

impl TdxFloor {
    /// All firmware that Intel knows and has not revoked.
    pub fn any() -> Self {
        Self { evaluation: 0, allow: TdxStatus::ALL.map(TdxStatus).into() }
    }
}

impl TdxStatus {
    const ALL: [&str; 7] = [
        "SWHardeningNeeded",
        "ConfigurationNeeded",
        "ConfigurationAndSWHardeningNeeded",
        "OutOfDate",
        "OutOfDateConfigurationNeeded",
        "TDRelaunchAdvised",
        "TDRelaunchAdvisedConfigurationNeeded",
    ];
}

impl fmt::Display for TdxStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl FromStr for TdxStatus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|each| each.eq_ignore_ascii_case(text));
        known.map(Self).ok_or_else(|| format!("{text:?} is none of {}", Self::ALL.join(", ")))
    }
}
