//! `rbc attest verify` and `rbc attest report`.

use std::fs;
use std::time::UNIX_EPOCH;

use anyhow::Context;
use rbc_attest::{Certificates, Generation, Policy, Report, Tcb, read_small_file};
use rbc_config::usage;

use crate::cli::{Common, ReportArgs, VerifyArgs};

const MAX_REPORT_FILE_BYTES: usize = 4096;

pub(crate) fn verify(args: &VerifyArgs) -> anyhow::Result<()> {
    let bytes = read_small_file(&args.report, MAX_REPORT_FILE_BYTES).map_err(|error| {
        usage(format!("cannot read the report {}: {error}", args.report.display()))
    })?;
    let report = Report::parse(&bytes)?;
    let certificates = Certificates::from_folder(&args.certs).map_err(usage)?;
    let measurements =
        (!args.measurement.is_empty()).then(|| args.measurement.iter().copied().collect());
    let policy = Policy { measurements, ..Policy::default() };
    let at = args.at.unwrap_or_else(|| UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    let verified = rbc_attest::verify(&report, &certificates, &policy, at)?;
    say!("The report is genuine: it is signed under AMD's root for {}.", verified.generation);
    if policy.measurements.is_none() {
        say!("Its measurement was not checked. Compare it with the one that you expect.");
    }
    show(&report);
    say!(
        "\nTo allow no older firmware than this machine's, put this into the [attestation] table:\n"
    );
    say!("{}", floor(&report, verified.generation));
    Ok(())
}

/// The highest `min_tcb` that the report passes.
fn floor(report: &Report, generation: Generation) -> String {
    let Tcb { fmc, bootloader, tee, snp, microcode } = report.lowest_tcb();
    let named = [
        ("fmc", fmc),
        ("bootloader", bootloader),
        ("tee", tee),
        ("snp", snp),
        ("microcode", microcode),
    ]
    .into_iter();
    let named = named.filter(|(name, _)| *name != "fmc" || generation == Generation::Turin);
    let parts = Vec::from_iter(named.map(|(name, version)| format!("{name} = {version}")));
    format!("min_tcb.{} = {{ {} }}", generation.to_string().to_lowercase(), parts.join(", "))
}

/// It works before there is a configuration, because its output is what a policy is written from.
pub(crate) fn report(common: &Common, args: &ReportArgs) -> anyhow::Result<()> {
    let config = match common.config {
        Some(_) => Some(common.config()?),
        None => common.config().ok(),
    };
    let (source, vmpl) = config.and_then(|config| config.report_source()).unwrap_or_default();
    let (report, certificates) = source.answer(args.challenge.unwrap_or_default(), vmpl)?;
    let save = |name: &str, bytes: &[u8]| {
        let path = args.out.join(name);
        let saved = fs::create_dir_all(&args.out).and_then(|()| fs::write(&path, bytes));
        saved
            .with_context(|| format!("cannot write {}", path.display()))
            .map(|()| say!("Saved {}.", path.display()))
    };
    save("report.bin", report.as_bytes())?;
    if certificates.is_empty() {
        say!(
            "The host supplied no certificate. Fetch the {} for the chip and TCB below.",
            report.signing_key()
        );
    } else {
        save("certs.pem", certificates.to_pem().as_bytes())?;
    }
    if source.test_signer.is_some() {
        say!("It comes from a test signer, not from hardware.");
    }
    show(&report);
    Ok(())
}

fn show(report: &Report) {
    say!("");
    for (label, text) in [
        ("measurement", hex::encode(report.measurement())),
        ("host_data", hex::encode(report.host_data())),
        ("vmpl", report.vmpl().to_string()),
        ("tcb", report.reported_tcb().to_string()),
        ("launch tcb", report.launch_tcb().to_string()),
        ("report data", hex::encode(report.report_data())),
        ("chip id", hex::encode(report.chip_id())),
        ("format", format!("version {}, signed by a {}", report.version(), report.signing_key())),
    ] {
        say!("{label:<12} {text}");
    }
}
