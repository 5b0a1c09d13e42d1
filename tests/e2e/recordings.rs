//! Evidence that real machines have signed, on the command line. `docs/internals/testing.md` says where to get it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{Need, Ran, Suite, program};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::GenuineReports];
        each_recording_passes_or_is_refused_by_name,
        a_written_policy_admits_its_machine_and_no_other,
        out_of_date_firmware_passes_only_where_the_policy_allows_it,
    );
}

const GOOD: [&str; 12] = [
    "azure/snp-genoa",
    "azure/snp-milan",
    "azure/snp-milan-user-data",
    "azure/snp-milan-v2",
    "azure/tdx",
    "azure/tdx-pcr11",
    "azure/tdx-user-data",
    "tdx/v4",
    "tdx/v4-gcp",
    "tdx/v4-second",
    "tdx/v5",
    "tdx/v5-extended",
];
const OUT_OF_DATE: &str = "tdx/v4-gcp-out-of-date";
const BAD: [(&str, &str); 4] = [
    ("azure/tdx-out-of-date", "the attributes check: SEPT_VE_DISABLE"),
    ("tdx/v4-debug", "the debug check"),
    ("tdx/v5-service-td", "the migration agent check"),
    ("tdx/v5-no-tcb-level", "No matching TCB level"),
];

pub(crate) fn folder(set: &str) -> PathBuf {
    Path::new(&std::env::var_os("RBC_RECORDINGS").unwrap()).join(set)
}

fn facts(set: &str) -> Value {
    serde_json::from_slice(&fs::read(folder(set).join("facts.json")).unwrap()).unwrap()
}

fn command(verb: &str, set: &str) -> Command {
    let mut rbc = Command::new(program());
    rbc.args(["attest", verb, "--evidence"]).arg(folder(set));
    rbc
}

fn attest(verb: &str, set: &str, options: &[&str]) -> Ran {
    Ran::of(command(verb, set).arg(format!("--at={}", facts(set)["verify_at"])).args(options))
}

fn verify_by(policy: &str, set: &str) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, policy).unwrap();
    attest("verify", set, &["--policy", file.path().to_str().unwrap()])
}

fn each_recording_passes_or_is_refused_by_name() {
    for set in GOOD {
        let (ran, expected) = (attest("verify", set, &[]), &facts(set)["expected"]);
        assert!(!ran.stderr.contains("expired"), "{ran:?}");
        let said = ran.ok();
        let fields = match set.starts_with("azure") {
            true => ["/user_data", "/nonce", "/pcrs/4", "/pcrs/8", "/pcrs/11"],
            false => ["/mr_td", "/rtmr0", "/rtmr2", "/rtmr3", "/report_data"],
        };
        for value in fields.map(|field| expected.pointer(field).unwrap().as_str().unwrap()) {
            assert!(said.contains(&value.to_lowercase()), "{set} lacks {value}:\n{said}");
        }
        if set.contains("tdx") {
            let late = Ran::of(command("verify", set).arg("--at=2400000000"));
            assert!(late.code == 0 && late.stderr.contains("expired at"), "{late:?}");
        }
    }
    attest("verify", OUT_OF_DATE, &[]).fails(1, "Intel calls its firmware OutOfDate");
    for (set, why) in BAD {
        attest("verify", set, &[]).fails(1, why);
        attest("policy", set, &["--allow-out-of-date"]).fails(1, why);
    }
    attest("verify", "tdx/v4", &["--certs=/nowhere"]).fails(2, "cannot read collateral");
    Ran::of(&mut command("verify", "tdx")).fails(2, "name a folder from `rbc attest report`");
}

fn a_written_policy_admits_its_machine_and_no_other() {
    let policies = GOOD.map(|set| attest("policy", set, &[]).ok());
    for (own, policy) in GOOD.iter().zip(&policies) {
        for set in GOOD {
            let ran = verify_by(policy, set);
            assert_eq!(ran.code, i32::from(set != *own), "{set} under that of {own}: {ran:?}");
        }
    }
    verify_by(&format!("timout = 5\n{}", policies[0]), GOOD[0]).fails(2, "timout");
    let warned = attest("policy", "azure/snp-genoa", &[]).stderr;
    assert!(warned.contains("GRUB") && warned.contains("stock images"), "{warned}");
    let (set, measurement) = ("azure/snp-milan", "/expected/snp/measurement");
    let text = |pointer| facts(set).pointer(pointer).unwrap().as_str().unwrap().to_owned();
    let other_paravisor = policies[1].replace(&text(measurement), &"11".repeat(48));
    verify_by(&other_paravisor, set).fails(1, "the paravisor check");
    let signer =
        format!("paravisor_signers = '{}'\nparavisors", text("/expected/snp/id_key_digest"));
    verify_by(&other_paravisor.replace("paravisors", &signer), set).ok();
    // Listing the paravisor as an image does not admit its guests.
    verify_by(
        &format!("[attestation]\nmeasurements = '{}'\nmin_tcb = 'any'", text(measurement)),
        set,
    )
    .fails(1, "the paravisor check");
    Ran::of(command("policy", "snp/milan-v3-vlek").arg("--at=1750000000")).fails(1, "on AWS");
}

fn out_of_date_firmware_passes_only_where_the_policy_allows_it() {
    attest("policy", OUT_OF_DATE, &[]).fails(1, "the minimum TCB check");
    let policy = attest("policy", OUT_OF_DATE, &["--allow-out-of-date"]).ok();
    verify_by(&policy, OUT_OF_DATE).ok();
    verify_by(&policy.replace("OutOfDate", "SWHardeningNeeded"), OUT_OF_DATE).fails(1, "OutOfDate");
}
