//! Reports that no honest firmware here would sign, from the test signer.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::UNIX_EPOCH;

use rbc_attest::{
    AttestError, Certificates, Check, Generation, Pins, Policy, SnpRules, Source, Tcb, Trail,
    verify,
};
use sev::certs::snp::{Chain, Verifiable};
use sev::firmware::guest::AttestationReport;
use sev::parser::ByteParser;

struct Signer {
    folder: PathBuf,
    policy: Policy,
    _parent: tempfile::TempDir,
}

impl Signer {
    fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("signer");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/make-test-signer");
        let made = Command::new(script).arg(&folder).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let measurement = hex::decode(made.stdout.trim_ascii()).unwrap().try_into().unwrap();
        let tcb = Tcb { fmc: 0, bootloader: 4, tee: 1, snp: 24, microcode: 219 };
        let policy = Policy {
            pins: Some(Pins {
                measurements: [measurement].into(),
                vmpl: Some(0),
                host_data: [[0; 32]].into(),
                ..Pins::default()
            }),
            snp: SnpRules {
                minimum_tcb: Some([(Generation::Milan, tcb)].into()),
                ..SnpRules::default()
            },
            tdx: None,
            test_roots: Certificates::from_file(&folder.join("ark.pem")).unwrap(),
        };
        Self { folder, policy, _parent: parent }
    }

    fn source(&self) -> Source {
        Source { test_signer: Some(self.folder.clone()), ..Source::default() }
    }

    /// The check that fails once `change` has been made to the report before it is signed.
    fn failure(&self, change: impl FnOnce(&mut [u8])) -> Option<Check> {
        let path = self.folder.join("report.bin");
        let original = fs::read(&path).unwrap();
        let mut changed = original.clone();
        change(&mut changed);
        fs::write(&path, changed).unwrap();
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let outcome = (self.source().collect(&[7; 64], 0))
            .and_then(|evidence| verify(&evidence, &self.policy, now, &mut Trail::default()));
        fs::write(&path, original).unwrap();
        match outcome {
            Ok(_) => None,
            Err(AttestError::Refused(check, _)) => Some(check),
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn the_sev_crate_verifies_the_test_signers_report() {
    let signer = Signer::new();
    let report = &signer.source().collect(&[7; 64], 0).unwrap().files()["report.bin"];
    let [ark, ask, vcek] =
        ["ark.pem", "ask.pem", "vcek.pem"].map(|name| fs::read(signer.folder.join(name)).unwrap());
    let parsed = AttestationReport::from_bytes(report).unwrap();
    (&Chain::from_pem(&ark, &ask, &vcek).unwrap(), &parsed).verify().unwrap();
    assert_eq!(parsed.report_data, [7; 64]);
}

#[test]
fn a_refusal_names_the_check_that_failed() {
    let signer = Signer::new();
    for (byte, bits, check) in [
        (0x00, 2, Check::Format),
        (0x34, 2, Check::Format),
        (0x48, 7 << 2, Check::Format),
        (0x0A, 1 << 3, Check::Debug),
        (0x0A, 1 << 2, Check::MigrationAgent),
        (0x30, 1, Check::Vmpl),
        (0x90, 1, Check::Measurement),
        (0xC0, 1, Check::HostData),
        (0x186, 1, Check::Tcb),
        (0x1DF, 1, Check::Chip),
        (0x1F6, 8, Check::MinimumTcb),
    ] {
        assert_eq!(signer.failure(|report| report[byte] ^= bits), Some(check), "byte {byte:#x}");
    }
}

#[test]
fn later_versions_unknown_bits_and_a_masked_chip_id_pass() {
    let signer = Signer::new();
    for version in [2, 3, 4, 5, 6, 200] {
        assert_eq!(signer.failure(|report| report[0] = version), None);
        let with_news = |report: &mut [u8]| {
            report[0] = version;
            // In the policy, the platform and key information, the model, and reserved space.
            [0x0F, 0x47, 0x4B, 0x4C, 0x189, 0x190, 0x29F].iter().for_each(|at| report[*at] = 0xFF);
            report[0x1A0..0x1E0].fill(0);
        };
        assert_eq!(signer.failure(with_news), None);
    }
}

#[test]
fn a_root_counts_only_when_the_policy_names_it() {
    let mut signer = Signer::new();
    // The other has the same name, and another key.
    for roots in [Certificates::default(), Signer::new().policy.test_roots] {
        signer.policy.test_roots = roots;
        assert_eq!(signer.failure(|_| {}), Some(Check::Chain));
    }
}

#[test]
fn certificates_are_read_as_people_save_them() {
    let signer = Signer::new();
    let path = |name: &str| signer.folder.join(name);
    let [vcek, ask] =
        ["vcek.pem", "ask.pem"].map(|name| Certificates::from_file(&path(name)).unwrap());
    let bundle = format!("\u{feff}{}\n\n{}", signer.policy.test_roots.to_pem(), ask.to_pem());
    fs::write(path("Chain.PEM"), bundle.replace('\r', "").replace('\n', "\r\n")).unwrap();
    fs::write(path("chip.der"), vcek.to_der()).unwrap();
    ["ark.pem", "ask.pem", "vcek.pem"].iter().for_each(|name| fs::remove_file(path(name)).unwrap());
    assert_eq!(signer.failure(|_| {}), None);

    fs::write(path("vcek.pem"), "<html>Too many requests</html>").unwrap();
    let error = Certificates::from_folder(&signer.folder).unwrap_err().to_string();
    assert!(error.contains("vcek.pem: it is neither PEM nor DER"), "{error}");
}
