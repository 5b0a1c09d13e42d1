//! Evidence that a key lives in a guest that passes the policy.
//!
//! A report's data is two hashes. The first binds the key and what it is for, so the report is
//! useless to anyone else. The second states the configuration that the measured code has read,
//! because a host that writes the configuration could otherwise keep the code and drop the policy.

use std::time::{SystemTime, UNIX_EPOCH};

use ring::digest::{Context, SHA256};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::certificates::{extension, public_key};
use crate::report::REPORT_BYTES;
use crate::{AttestError, Certificates, Check, Policy, Report, Source, Verified, verify};

/// The X.509 extension that carries evidence. It is made from a random GUID, in the arc that
/// Microsoft leaves open for that.
pub const EXTENSION_OID: &[u64] = &[
    1, 2, 840, 113_556, 1, 8000, 2554, 27_318, 50_921, 11_047, 19_802, 41_733, 9_417_602, 5_308_391,
];
const VERSION: u8 = 1;

/// One party's means to prove itself, and its demands of the others.
#[derive(Debug)]
pub struct Attester {
    pub policy: Policy,
    pub source: Source,
    /// What the keys are for, such as a volume's id.
    pub subject: [u8; 16],
    /// A hash of the settings that decide who gets a secret and whom it trusts.
    pub configuration: [u8; 32],
}

impl Attester {
    /// Whether it trusts AMD's roots alone.
    pub fn is_hardware(&self) -> bool {
        self.policy.test_roots.is_empty()
    }

    /// Evidence for `public_key`, such as for a certificate's extension. It blocks, and fails unless this
    /// guest passes its own policy.
    pub fn prove(&self, public_key: &[u8]) -> Result<Vec<u8>, AttestError> {
        let data = [self.binding(public_key), self.configuration];
        let data = data.as_flattened().try_into().expect("two hashes fill a report's data");
        let (report, certificates) = self.source.report(data, self.policy.vmpl.unwrap_or(0))?;
        let verified = self.verify(&report, &certificates, public_key)?;
        Ok([&[VERSION], report.as_bytes(), &verified.chain.to_der()].concat())
    }

    /// Checks the evidence in a peer's certificate. The handshake must prove that it has the key.
    pub fn check(&self, certificate: &[u8]) -> Result<Report, AttestError> {
        let certificate = parse_certificate(certificate)?;
        let evidence = extension(&certificate, EXTENSION_OID).ok_or_else(|| {
            Check::Format.fails("the peer sent none; give it the same attestation policy")
        })?;
        self.check_evidence(evidence, public_key(&certificate))
    }

    /// Checks what [`Attester::prove`] gave the holder of `public_key`.
    pub fn check_evidence(
        &self,
        evidence: &[u8],
        public_key: &[u8],
    ) -> Result<Report, AttestError> {
        let (report, chain) = parse_evidence(evidence)?;
        self.verify(&report, &chain, public_key)?;
        Ok(report)
    }

    /// The same for a peer that is to get a secret, and so must guard it by the same rules.
    pub fn check_recipient(&self, certificate: &[u8]) -> Result<(), AttestError> {
        let report = self.check(certificate)?;
        Check::Configuration.require(report.report_data().ends_with(&self.configuration), || {
            "the peer's pins, ledger, etcd_ca, on_backup_loss or policy differ from these; run `rbc provision` with its configuration".into()
        })
    }

    fn verify(
        &self,
        report: &Report,
        certificates: &Certificates,
        public_key: &[u8],
    ) -> Result<Verified, AttestError> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let verified = verify(report, certificates, &self.policy, now.as_secs())?;
        Check::Binding
            .require(report.report_data().starts_with(&self.binding(public_key)), || {
                "it was made for another key or another volume".into()
            })?;
        Ok(verified)
    }

    fn binding(&self, public_key: &[u8]) -> [u8; 32] {
        let mut hash = Context::new(&SHA256);
        [b"rbc/1 attest", &self.subject[..], public_key].iter().for_each(|part| hash.update(part));
        hash.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }
}

/// The [`Attester::configuration`] that a certificate's report states, if it has one. Nothing is
/// verified, so something else must vouch for the certificate.
pub fn stated_configuration(certificate: &[u8]) -> Result<Option<[u8; 32]>, AttestError> {
    let certificate = parse_certificate(certificate)?;
    let evidence = extension(&certificate, EXTENSION_OID).map(parse_evidence).transpose()?;
    Ok(evidence.and_then(|(report, _)| report.report_data().last_chunk().copied()))
}

fn parse_certificate(der: &[u8]) -> Result<Certificate, AttestError> {
    Certificate::from_der(der)
        .map_err(|_| Check::Format.fails("the peer's certificate is malformed"))
}

fn parse_evidence(evidence: &[u8]) -> Result<(Report, Certificates), AttestError> {
    let malformed = || Check::Format.fails("the peer's evidence is malformed");
    let (&version, evidence) = evidence.split_first().ok_or_else(malformed)?;
    Check::Format.require(version == VERSION, || {
        format!("the peer's evidence has version {version}, which needs a newer rbc")
    })?;
    let (report, chain) = evidence.split_at_checked(REPORT_BYTES).ok_or_else(malformed)?;
    Ok((Report::parse(report)?, Certificates::from_der(chain).ok_or_else(malformed)?))
}
