//! Follows a report's signature up to a root, and then judges the machine.

use std::sync::LazyLock;

use sev::certs::snp::builtin::{genoa, milan, turin};
use sev::certs::snp::{self, Verifiable};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::asn1::Ia5StringRef;

use crate::certificates::{extension, public_key};
use crate::{AttestError, Certificates, Check, Generation, Policy, Report, SnpRules, Tcb, Trail};

/// The arc of the extensions in a VCEK's or VLEK's certificate.
const AMD: [u64; 8] = [1, 3, 6, 1, 4, 1, 3704, 1];
const HARDWARE_ID: u64 = 4;
const TCB: u64 = 3;
const PROVIDER: u64 = 5;

/// What a report and its certificate say of the machine.
pub(crate) struct Machine {
    /// The strictest that it passes, on any chip.
    pub(crate) rules: SnpRules,
    provider: Option<String>,
}

/// Each generation's root (ARK), and the issuer of its VCEKs (ASK).
static PINNED: LazyLock<[(Generation, [Certificate; 2]); 3]> = LazyLock::new(|| {
    Generation::ALL.map(|generation| {
        let pair = match generation {
            Generation::Milan => [milan::ark(), milan::ask()],
            Generation::Genoa => [genoa::ark(), genoa::ask()],
            Generation::Turin => [turin::ark(), turin::ask()],
        };
        (generation, pair.map(|built_in| built_in.expect("AMD's certificates parse").into()))
    })
});

/// Also returns the signing key's certificate and its issuer's.
pub(crate) fn verify(
    report: &Report,
    certificates: &Certificates,
    policy: &Policy,
    now: u64,
    trail: &mut Trail,
) -> Result<(Certificates, Machine), AttestError> {
    let signers = signers(report, certificates)?;
    trail.note(Check::Signature, format!("a {} signed the report", report.signing_key()));
    // A renewed certificate has the same key as the expired one that may lie beside it.
    let chains = signers.into_iter().map(|leaf| chain(leaf, certificates, policy, now));
    let (generation, root, chain) = chains.reduce(Result::or).expect("there is a signer")?;
    trail.note(Check::Chain, format!("its certificate leads to {root}"));
    trail.note(Check::Dates, "all three certificates are valid");
    describes(&chain.0[0], report)?;
    trail.note(Check::Tcb, "the report's firmware and chip are the certificate's");
    let provider = provider(&chain.0[0]).filter(|_| report.signing_key() == "VLEK");
    policy.snp.check(report, generation, provider.as_deref(), trail)?;
    let rules = SnpRules::of(report, generation, provider.clone());
    Ok((chain, Machine { rules, provider }))
}

impl Machine {
    /// Why its launch measurement cannot cover an image.
    pub(crate) fn flaw(&self) -> Option<String> {
        let is_aws = self.provider.as_ref().is_some_and(|name| name.contains(".amazonaws.com"));
        is_aws.then(|| firmware_alone("AWS"))
    }
}

pub(crate) fn firmware_alone(cloud: &str) -> String {
    format!(
        "on {cloud}, SEV-SNP measures only the firmware, so `measurements` cannot tell your image from a stranger's; use Azure or TDX, or a key service"
    )
}

/// Whom AMD has given this VLEK to.
fn provider(leaf: &Certificate) -> Option<String> {
    let name = extension(leaf, &[&AMD[..], &[PROVIDER]].concat())?;
    Some(Ia5StringRef::from_der(name).ok()?.to_string())
}

/// The certificates of the key that signed `report`.
fn signers<'a>(
    report: &Report,
    all: &'a Certificates,
) -> Result<Vec<&'a Certificate>, AttestError> {
    let kind = report.signing_key();
    let is_of_kind = |leaf: &&Certificate| common_name(leaf) == format!("SEV-{kind}");
    let leaves: Vec<_> = all.0.iter().filter(is_of_kind).collect();
    let signers: Vec<_> =
        leaves.iter().copied().filter(|leaf| report.is_signed_by(public_key(leaf))).collect();
    if !signers.is_empty() {
        return Ok(signers);
    }
    let wanted = report.signer();
    Err(if leaves.is_empty() {
        AttestError::MissingCertificate(format!("put {wanted} into the folder of certificates"))
    } else if leaves.iter().any(|leaf| describes(leaf, report).is_ok()) {
        Check::Signature.fails(format!("the {kind} did not sign these bytes"))
    } else {
        AttestError::MissingCertificate(format!(
            "each {kind} at hand is for another chip or TCB; unless the report was changed, it needs {wanted}"
        ))
    })
}

/// The generation, a name for the root, and the chain below that.
fn chain(
    leaf: &Certificate,
    others: &Certificates,
    policy: &Policy,
    now: u64,
) -> Result<(Generation, String, Certificates), AttestError> {
    let known = || others.0.iter().chain(PINNED.iter().map(|(_, [_, ask])| ask));
    if !known().any(|issuer| issuer.tbs_certificate.subject == leaf.tbs_certificate.issuer) {
        return Err(AttestError::MissingCertificate(format!(
            "put the ASK or ASVK {:?} into the folder of certificates",
            leaf.tbs_certificate.issuer.to_string()
        )));
    }
    let pinned = PINNED.iter().map(|(generation, [ark, _])| (*generation, ark));
    let roots = pinned.chain(policy.test_roots.0.iter().map(|root| (Generation::Milan, root)));
    let (issuer, (generation, root)) = known()
        .filter(|issuer| signs(issuer, leaf))
        .find_map(|issuer| Some((issuer, roots.clone().find(|(_, root)| signs(root, issuer))?)))
        .ok_or_else(|| Check::Chain.fails("its certificate does not lead to one of AMD's roots"))?;
    [leaf, issuer, root].into_iter().try_for_each(|certificate| is_valid(certificate, now))?;
    let is_test = policy.test_roots.0.contains(root);
    let name = if is_test { "a test root".into() } else { format!("AMD's root for {generation}") };
    Ok((generation, name, Certificates(vec![leaf.clone(), issuer.clone()])))
}

fn signs(issuer: &Certificate, subject: &Certificate) -> bool {
    let wrap = |certificate: &Certificate| snp::Certificate::from(certificate.clone());
    issuer.tbs_certificate.subject == subject.tbs_certificate.issuer
        && (&wrap(issuer), &wrap(subject)).verify().is_ok()
}

fn is_valid(certificate: &Certificate, now: u64) -> Result<(), AttestError> {
    let validity = certificate.tbs_certificate.validity;
    let [from, to] = [validity.not_before, validity.not_after];
    let name = common_name(certificate);
    Check::Dates.require(now >= from.to_unix_duration().as_secs(), || {
        format!("the certificate {name:?} is not valid before {from}; check the clock")
    })?;
    Check::Dates.require(now <= to.to_unix_duration().as_secs(), || {
        format!("the certificate {name:?} expired at {to}; get a new one")
    })
}

/// Whether `leaf` is for the report's TCB and chip. Otherwise a key that leaked from old firmware
/// could sign reports that claim newer.
fn describes(leaf: &Certificate, report: &Report) -> Result<(), AttestError> {
    let amd = |arcs: &[u64]| extension(leaf, &[&AMD[..], arcs].concat());
    let part = |arc| u8::from_der(amd(&[TCB, arc])?).ok();
    let tcb = || {
        let (bootloader, tee, snp, microcode) = (part(1)?, part(2)?, part(3)?, part(8)?);
        Some(Tcb { fmc: part(9).unwrap_or(0), bootloader, tee, snp, microcode })
    };
    Check::Tcb.require(tcb() == Some(report.reported_tcb()), || {
        format!("it claims {}, which is not its certificate's", report.reported_tcb())
    })?;
    let chip = report.chip_id();
    let is_this_chip =
        |id: &[u8]| chip.strip_prefix(id).is_some_and(|rest| rest.iter().all(|byte| *byte == 0));
    // A VLEK serves many chips, and a host may mask the id.
    let is_unnamed = report.signing_key() == "VLEK" || chip == [0; 64];
    Check::Chip.require(is_unnamed || amd(&[HARDWARE_ID]).is_some_and(is_this_chip), || {
        "its certificate is for another chip".into()
    })
}

fn common_name(certificate: &Certificate) -> String {
    let parts = certificate.tbs_certificate.subject.0.iter().map(ToString::to_string);
    parts.filter_map(|part| Some(part.strip_prefix("CN=")?.to_owned())).next().unwrap_or_default()
}
