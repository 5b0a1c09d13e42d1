//! Evidence that real hardware signed. `docs/internals/testing.md` says where to get it. Without it,
//! these tests are reported as ignored.

mod changes;

use std::fs;
use std::path::PathBuf;

use libtest_mimic::{Arguments, Trial};
use rbc_attest::Generation::{self, Genoa, Milan, Turin};
use rbc_attest::{
    AttestError, Certificates, Check, Evidence, Pins, Policy, Protection, Report, SnpRules, Tcb,
    Trail, verify,
};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;

use crate::changes::a_change_to_any_signed_part_is_refused;

const IN_2025: u64 = 1_750_000_000;
const IN_2026: u64 = 1_780_000_000;
const IN_2040: u64 = 2_220_000_000;

/// Each with a time at which its certificates are valid.
const GOOD: [(&str, Generation, u64); 7] = [
    ("milan-v2", Milan, IN_2026),
    ("milan-v3", Milan, IN_2026),
    ("milan-v3-vlek", Milan, IN_2025),
    ("genoa-v3", Genoa, IN_2026),
    ("turin-v5", Turin, IN_2026),
    ("azure-milan-v3-vtpm", Milan, IN_2026),
    ("azure-genoa-vtpm", Genoa, IN_2026),
];

fn recordings() -> PathBuf {
    std::env::var_os("RBC_RECORDINGS").unwrap_or_default().into()
}

fn folder(sample: &str) -> PathBuf {
    recordings().join("snp").join(sample)
}

fn load(sample: &str) -> (Vec<u8>, Certificates) {
    let folder = folder(sample);
    (fs::read(folder.join("report.bin")).unwrap(), Certificates::from_folder(&folder).unwrap())
}

fn judge(
    report: &[u8],
    all: &Certificates,
    policy: &Policy,
    at: u64,
) -> Result<Generation, AttestError> {
    let evidence = Evidence::from_report(Report::parse(report)?, all.clone());
    let floors = verify(&evidence, policy, at, &mut Trail::default())?.policy().snp.minimum_tcb;
    Ok(floors.unwrap().into_keys().next().unwrap())
}

#[track_caller]
fn assert_fails(check: Check, sample: &str, policy: &Policy, at: u64) {
    let (report, certificates) = load(sample);
    let outcome = judge(&report, &certificates, policy, at);
    assert!(
        matches!(outcome, Err(AttestError::Refused(failed, _)) if failed == check),
        "{outcome:?}"
    );
}

fn every_generation_and_version_passes_the_policy_that_the_sev_crate_reads_from_it() {
    for (sample, generation, at) in GOOD {
        let (bytes, certificates) = load(sample);
        let (ours, theirs) =
            (Report::parse(&bytes).unwrap(), AttestationReport::from_bytes(&bytes).unwrap());
        let tcb = |TcbVersion { fmc, bootloader, tee, snp, microcode }| Tcb {
            fmc: fmc.unwrap_or(0),
            bootloader,
            tee,
            snp,
            microcode,
        };
        assert_eq!(ours.reported_tcb(), tcb(theirs.reported_tcb), "{sample}");
        assert_eq!(ours.launch_tcb(), tcb(theirs.launch_tcb), "{sample}");
        assert_eq!((ours.report_data(), ours.chip_id()), (theirs.report_data, theirs.chip_id));
        let pins = Pins {
            measurements: [[0; 48], theirs.measurement].into(),
            vmpl: Some(theirs.vmpl),
            host_data: [theirs.host_data].into(),
            ..Pins::default()
        };
        let policy = Policy { pins: Some(pins), ..Policy::default() };
        assert_eq!(judge(&bytes, &certificates, &policy, at), Ok(generation), "{sample}");
    }
}

fn a_debug_guest_is_refused() {
    assert_fails(Check::Debug, "milan-v2-debug", &Policy::default(), IN_2026);
}

fn a_certificate_is_refused_before_and_after_its_dates() {
    for (sample, at) in [("milan-v3-vlek", IN_2026), ("turin-v5", IN_2025), ("turin-v5", IN_2040)] {
        assert_fails(Check::Dates, sample, &Policy::default(), at);
    }
}

fn each_part_of_turins_tcb_has_its_minimum() {
    let has = Tcb { fmc: 1, bootloader: 1, tee: 1, snp: 4, microcode: 81 };
    let needing = |generation, tcb| {
        with(SnpRules { minimum_tcb: Some([(generation, tcb)].into()), ..SnpRules::default() })
    };
    let (report, certificates) = load("turin-v5");
    assert_eq!(judge(&report, &certificates, &needing(Turin, has), IN_2026), Ok(Turin));
    for newer in [
        Tcb { fmc: 2, ..has },
        Tcb { bootloader: 2, ..has },
        Tcb { tee: 2, ..has },
        Tcb { snp: 5, microcode: 0, ..has },
        Tcb { microcode: 82, ..has },
    ] {
        assert_fails(Check::MinimumTcb, "turin-v5", &needing(Turin, newer), IN_2026);
    }
    assert_fails(Check::MinimumTcb, "turin-v5", &needing(Milan, Tcb::default()), IN_2026);
}

fn with(snp: SnpRules) -> Policy {
    Policy { snp, ..Policy::default() }
}

fn chips_providers_and_protections_are_pinned() {
    let own = |sample: &str, at| {
        let evidence = Evidence::from_folder(&folder(sample)).unwrap();
        verify(&evidence, &Policy::default(), at, &mut Trail::default()).unwrap()
    };
    let passes =
        |sample, policy: &Policy, at| judge(&load(sample).0, &load(sample).1, policy, at).unwrap();
    let chips = [Report::parse(&load("genoa-v3").0).unwrap().chip_id()].into();
    let vlek = own("milan-v3-vlek", IN_2025);
    assert!(vlek.check_reach().unwrap_err().to_string().contains("on AWS"));
    let providers = vlek.policy().snp.providers;
    let machines = with(SnpRules { chips, providers, ..SnpRules::default() });
    passes("genoa-v3", &machines, IN_2026);
    passes("milan-v3-vlek", &machines, IN_2025);
    assert_fails(Check::Machine, "milan-v3", &machines, IN_2026);
    let other = with(SnpRules { providers: ["other".to_owned()].into(), ..SnpRules::default() });
    assert_fails(Check::Machine, "milan-v3-vlek", &other, IN_2025);

    let unaliased =
        with(SnpRules { protections: [Protection::AliasCheck].into(), ..SnpRules::default() });
    passes("turin-v5", &unaliased, IN_2026);
    assert_fails(Check::Protections, "milan-v2", &unaliased, IN_2026);
    let theirs = AttestationReport::from_bytes(&load("turin-v5").0).unwrap();
    let mut rules = own("turin-v5", IN_2026).policy().snp;
    assert_eq!(Some(rules.mitigations[&Turin]), theirs.launch_mit_vector);
    passes("turin-v5", &with(rules.clone()), IN_2026);
    rules.mitigations.insert(Turin, 1 << 40);
    assert_fails(Check::Protections, "turin-v5", &with(rules), IN_2026);
}

fn any_flipped_byte_is_refused() {
    for (sample, _, at) in GOOD {
        let (report, certificates) = load(sample);
        // The signed bytes, the signature, and a part of its padding.
        for byte in 0..0x340 {
            let mut changed = report.clone();
            changed[byte] ^= 1 << (byte % 8);
            let outcome = judge(&changed, &certificates, &Policy::default(), at);
            assert!(outcome.is_err(), "{sample} passes with byte {byte:#x} changed");
            let is_forged = matches!(outcome, Err(AttestError::Refused(Check::Signature, _)));
            assert!(is_forged || !(0x50..0x180).contains(&byte), "{outcome:?}");
        }
    }
}

fn a_missing_certificate_is_not_a_bad_report() {
    let only =
        |sample: &str, file: &str| Certificates::from_file(&folder(sample).join(file)).unwrap();
    let judge =
        |sample, certificates, at| judge(&load(sample).0, &certificates, &Policy::default(), at);
    for outcome in [
        judge("milan-v3", only("milan-v3", "ask.pem"), IN_2026),
        judge("milan-v3-vlek", only("milan-v3-vlek", "vlek.pem"), IN_2025),
    ] {
        assert!(matches!(outcome, Err(AttestError::MissingCertificate(_))), "{outcome:?}");
    }
    assert_eq!(judge("genoa-v3", only("genoa-v3", "vcek.pem"), IN_2026), Ok(Genoa));
    let other_chip = judge("milan-v3", load("azure-milan-v3-vtpm").1, IN_2026).unwrap_err();
    assert!(
        matches!(&other_chip, AttestError::MissingCertificate(why) if why.contains("another chip")),
        "{other_chip}"
    );
}

fn main() -> std::process::ExitCode {
    macro_rules! named {
        ($($test:ident),+ $(,)?) => { [$((stringify!($test), $test as fn())),+] };
    }
    let tests = named![
        every_generation_and_version_passes_the_policy_that_the_sev_crate_reads_from_it,
        a_debug_guest_is_refused,
        a_certificate_is_refused_before_and_after_its_dates,
        each_part_of_turins_tcb_has_its_minimum,
        chips_providers_and_protections_are_pinned,
        any_flipped_byte_is_refused,
        a_change_to_any_signed_part_is_refused,
        a_missing_certificate_is_not_a_bad_report,
    ];
    let is_absent = !folder("milan-v3").exists();
    let trials = tests.map(|(name, test)| {
        let trial = Trial::test(name, move || {
            test();
            Ok(())
        });
        let kind = if is_absent { "skipped: needs RBC_RECORDINGS" } else { "" };
        trial.with_ignored_flag(is_absent).with_kind(kind)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}
