//! Follows a report's signature up to a root, and then applies the policy.

use std::sync::LazyLock;

use sev::certs::snp::builtin::{genoa, milan, turin};
use sev::certs::snp::{self, Verifiable};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::certificates::{extension, public_key};
use crate::{AttestError, Certificates, Check, Generation, Policy, Report, Tcb};

/// The arc of the extensions in a VCEK's or VLEK's certificate.
const AMD: [u64; 8] = [1, 3, 6, 1, 4, 1, 3704, 1];
const HARDWARE_ID: u64 = 4;
const TCB: u64 = 3;

/// A report that has passed.
#[derive(Debug)]
pub struct Verified {
    pub generation: Generation,
    /// The signing key's certificate and its issuer's, which are all that another verifier needs.
    pub chain: Certificates,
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

/// `now` is in seconds since 1970.
pub fn verify(
    report: &Report,
    certificates: &Certificates,
    policy: &Policy,
    now: u64,
) -> Result<Verified, AttestError> {
    let mut refusal = None;
    // A renewed certificate has the same key as the expired one that may lie beside it.
    for leaf in signers(report, certificates)? {
        match chain(leaf, certificates, policy, now) {
            Ok(verified) => {
                describes(leaf, report)?;
                return policy.check(report, verified.generation).map(|()| verified);
            }
            Err(error) => refusal = Some(error),
        }
    }
    Err(refusal.expect("there is at least one signer"))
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
    let wanted = format!(
        "the {kind} of chip {} at TCB {}",
        hex::encode(report.chip_id()),
        report.reported_tcb()
    );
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

fn chain(
    leaf: &Certificate,
    others: &Certificates,
    policy: &Policy,
    now: u64,
) -> Result<Verified, AttestError> {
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
    Ok(Verified { generation, chain: Certificates(vec![leaf.clone(), issuer.clone()]) })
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
