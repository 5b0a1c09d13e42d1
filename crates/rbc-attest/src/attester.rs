//! Evidence that a key lives in a guest that passes the policy.
//!
//! A report's data is two hashes. The first binds the key and what it is for, so the report is
//! useless to anyone else. The second states the configuration that the measured code has read,
//! because a host that writes the configuration could otherwise keep the code and drop the policy.
//!
//! Where there is a register for it, the configuration is measured too. Otherwise a host could boot
//! the image on a volume of its own, break in through the application, and state any configuration.

use std::time::{SystemTime, UNIX_EPOCH};

use ring::digest::{Context, SHA256};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::certificates::{extension, public_key};
use crate::{AttestError, Check, Evidence, Policy, Source, Trail, Verified, verify};

/// The X.509 extension that carries evidence. It is made from a random GUID, in the arc that
/// Microsoft leaves open for that.
pub const EXTENSION_OID: &[u64] = &[
    1, 2, 840, 113_556, 1, 8000, 2554, 27_318, 50_921, 11_047, 19_802, 41_733, 9_417_602, 5_308_391,
];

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
    /// Whether it trusts AMD's and Intel's roots alone.
    pub fn is_hardware(&self) -> bool {
        self.policy.test_roots.is_empty()
    }

    /// Evidence for `public_key`, such as for a certificate's extension, and a warning if it deserves one.
    /// It blocks, and fails unless this guest passes its own policy. If that is for want of nothing but
    /// [`Attester::measure`], the error is [`AttestError::Unmeasured`].
    pub fn prove(&self, public_key: &[u8]) -> Result<(Vec<u8>, Option<String>), AttestError> {
        let data = self.data(public_key, self.configuration);
        let vmpl = self.policy.pins.as_ref().and_then(|pins| pins.vmpl);
        let evidence = self.source.collect(&data, vmpl.unwrap_or(0))?;
        if let Some(flaw) = self.source.flaw(evidence.platform()) {
            return Err(Check::Image.fails(flaw));
        }
        let verified = self.verify(&evidence, public_key)?;
        Ok((verified.evidence.encode()?, verified.warning().map(str::to_owned)))
    }

    /// Commits this guest to the configuration until it reboots. It blocks.
    pub fn measure(&self) -> Result<(), AttestError> {
        self.source.measure(&self.configuration)
    }

    /// Checks the evidence in a peer's certificate, and returns the configuration that it states. The
    /// handshake must prove that the peer has the key.
    pub fn check(&self, certificate: &[u8]) -> Result<[u8; 32], AttestError> {
        let certificate = parse_certificate(certificate)?;
        let evidence = extension(&certificate, EXTENSION_OID).ok_or_else(|| {
            Check::Format.fails("the peer sent none; give it the same attestation policy")
        })?;
        self.check_evidence(evidence, public_key(&certificate))
    }

    /// The same for what [`Attester::prove`] gave the holder of `public_key`.
    pub fn check_evidence(
        &self,
        evidence: &[u8],
        public_key: &[u8],
    ) -> Result<[u8; 32], AttestError> {
        self.check_machine(evidence, public_key).map(|(stated, _)| stated)
    }

    /// The same, with the [chip](Verified::chip) that it is from.
    pub fn check_machine(
        &self,
        evidence: &[u8],
        public_key: &[u8],
    ) -> Result<([u8; 32], Option<Vec<u8>>), AttestError> {
        let evidence = Evidence::decode(evidence)?;
        Ok((stated(&evidence), self.verify(&evidence, public_key)?.chip()))
    }

    /// The same for a peer that is to get a secret, and so must guard it by the same rules.
    pub fn check_recipient(&self, certificate: &[u8]) -> Result<(), AttestError> {
        Check::Configuration.require(self.check(certificate)? == self.configuration, || {
            "the peer's pins, ledger, etcd_ca or bucket_ca, on_backup_loss or policy differ from these; run `rbc provision` with its configuration".into()
        })
    }

    fn verify(&self, evidence: &Evidence, public_key: &[u8]) -> Result<Verified, AttestError> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let verified = verify(evidence, &self.policy, now.as_secs(), &mut Trail::default())?;
        verified.check_reach()?;
        verified.check_data(&self.data(public_key, stated(evidence)))?;
        verified.check_measured(&stated(evidence))?;
        Ok(verified)
    }

    fn data(&self, public_key: &[u8], configuration: [u8; 32]) -> [u8; 64] {
        let data = [self.binding(public_key), configuration];
        data.as_flattened().try_into().expect("two hashes fill a report's data")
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
    let evidence = extension(&certificate, EXTENSION_OID).map(Evidence::decode).transpose()?;
    Ok(evidence.as_ref().map(stated))
}

fn parse_certificate(der: &[u8]) -> Result<Certificate, AttestError> {
    Certificate::from_der(der)
        .map_err(|_| Check::Format.fails("the peer's certificate is malformed"))
}

fn stated(evidence: &Evidence) -> [u8; 32] {
    *evidence.data().last_chunk().expect("it is the second half")
}
