//! `rbc attest`: getting evidence, judging it, and writing a policy from it.

use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::Context;
use rbc_attest::{
    AttestError, Certificates, Evidence, Pins, Platform, Policy, Report, Source, TdxFloor, Trail,
    Verified, read_small_file,
};
use rbc_config::{Config, ENDORSER_CONFIGURATION, floor_lines, policy_table, read_policy, usage};

use crate::cli::{Common, JudgeArgs, PolicyArgs, ReportArgs, VerifyArgs};

const MAX_REPORT_FILE_BYTES: usize = 4096;

pub(crate) fn verify(args: &VerifyArgs) -> anyhow::Result<()> {
    let evidence = match &args.evidence {
        Some(folder) => Evidence::from_folder(folder).map_err(as_input)?,
        None => raw_report(args.report.as_deref().expect("one of the two is required"))?,
    };
    let measurements = args.measurement.iter().copied().collect();
    let pins = (!args.measurement.is_empty()).then(|| Pins { measurements, ..Pins::default() });
    let (policy, volume) = args.policy.as_deref().map(read_policy).transpose()?.unzip();
    let policy = policy.unwrap_or(Policy { pins, ..Policy::default() });
    let (is_pinned, mut trail) = (policy.pins.is_some(), Trail::default());
    let verified = judge(evidence.clone(), policy, &args.judge, &mut trail);
    trail.0.iter().for_each(|(check, shown)| say!("ok  {check:<16} {shown}"));
    let verified = verified?;
    match verified.check_reach() {
        Err(flaw) if args.policy.is_some() => return Err(flaw.into()),
        Err(flaw) => warn!("no policy can admit this guest: {flaw}"),
        Ok(()) => {}
    }
    if let Some(challenge) = args.challenge {
        verified.check_data(&Source::answer_to(challenge))?;
        say!("ok  {:<16} it answers the challenge", "binding");
    }
    if evidence.platform() != Platform::Snp {
        let fingerprint = volume.flatten().map(|config| config.fingerprint()).transpose()?;
        let (mark, shown) = match fingerprint.map(|it| verified.check_measured(&it)) {
            None => ("-", "not checked; give a volume's configuration as --policy"),
            Some(Err(AttestError::Unmeasured)) => ("-", "the guest has measured none yet"),
            Some(measured) => measured.map(|()| ("ok", "the guest has measured this one"))?,
        };
        say!("{mark:<3} {:<16} {shown}", "configuration");
    }
    say!("\nThe evidence is genuine.");
    if !is_pinned {
        say!("What the guest runs was not checked. Compare the values below, or give --policy.");
    }
    show(&evidence);
    say!(
        "\nTo allow no older firmware than this machine's, put this into the [attestation] table:\n"
    );
    say!("{}", floor_lines(&verified.policy()).join("\n"));
    Ok(())
}

pub(crate) fn policy(args: &PolicyArgs) -> anyhow::Result<()> {
    let evidence = Evidence::from_folder(&args.evidence).map_err(as_input)?;
    let tdx = Some(if args.allow_out_of_date { TdxFloor::any() } else { TdxFloor::default() });
    let (platform, lax) = (evidence.platform(), Policy { tdx, ..Policy::default() });
    let verified = judge(evidence, lax, &args.judge, &mut Trail::default())?;
    verified.check_reach()?;
    if platform == Platform::Snp {
        warn!(
            "`measurements` covers your image only if the launch measures its kernel, initrd and command line. On AWS and GCP it does not, and this policy would give the key to a stranger"
        );
    }
    if matches!(verified.check_measured(&ENDORSER_CONFIGURATION), Err(AttestError::Refused(..))) {
        warn!(
            "the register for the configuration is in use. Unless that is rbc's doing, no node can attest in this image; do not boot through GRUB"
        );
    }
    let images = verified.policy().pins.unwrap_or_default().azure;
    if images.iter().any(|image| image.0[&11] == [0; 32]) {
        warn!(
            "pcr11 is zero, as in a cloud's stock images. A stranger can boot those too, so pin only an image of your own, such as from `make image`"
        );
    }
    say!("# For {platform}. It admits whatever that machine ran: compare it with what you built.");
    say!("{}", policy_table(&verified.policy()));
    Ok(())
}

/// It works before there is a configuration, because its output is what a policy is written from.
pub(crate) fn report(common: &Common, args: &ReportArgs) -> anyhow::Result<()> {
    let config = match common.config {
        Some(_) => Some(common.config()?),
        None => common.config().ok(),
    };
    let (mut source, vmpl) = config.and_then(|config| config.report_source()).unwrap_or_default();
    source.metadata_url = args.metadata_url.clone().or(source.metadata_url);
    source.certificates = args.certs.clone().or(source.certificates);
    let evidence = source.collect(&Source::answer_to(args.challenge.unwrap_or_default()), vmpl)?;
    let files = evidence.files();
    // It would pass for a part of the new evidence.
    let is_stale = |name: &&str| !files.contains_key(*name) && args.out.join(name).exists();
    if let Some(name) = Evidence::RIVALS.into_iter().find(is_stale) {
        let out = args.out.display();
        return Err(usage(format!("{out} has {name} from another platform; name a new folder")));
    }
    for (name, bytes) in files {
        let path = args.out.join(name);
        let saved = fs::create_dir_all(&args.out).and_then(|()| fs::write(&path, bytes));
        saved.with_context(|| format!("cannot write {}", path.display()))?;
        say!("Saved {}.", path.display());
    }
    if let Some(lacking) = evidence.lacks() {
        say!("The host did not supply {lacking}. Fetch that, and name its folder with --certs.");
    }
    if source.test_signer.is_some() {
        say!("It comes from a test signer, not from hardware.");
    }
    source.flaw(evidence.platform()).inspect(|flaw| warn!("{flaw}"));
    show(&evidence);
    Ok(())
}

/// An image runs this on a file from the host, so no setting may turn it away from the hardware.
pub(crate) fn measure(common: &Common, is_endorser: bool) -> anyhow::Result<()> {
    let config = (!is_endorser).then(|| common.config()).transpose()?;
    let source = config.as_ref().and_then(Config::report_source);
    if source.is_some_and(|(source, _)| source.test_signer.is_some()) {
        return Err(usage(
            "with test_signer, the node would never look at what is measured here; remove it",
        ));
    }
    let configuration = config.map_or(Ok(ENDORSER_CONFIGURATION), |it| it.fingerprint())?;
    Source::default().measure(&configuration)?;
    say!("This guest runs configuration {} until it reboots.", hex::encode(&configuration[..4]));
    Ok(())
}

fn judge(
    mut evidence: Evidence,
    mut policy: Policy,
    args: &JudgeArgs,
    trail: &mut Trail,
) -> anyhow::Result<Verified> {
    if let Some(folder) = &args.certs {
        evidence.add_from(folder).map_err(usage)?;
    }
    if let Some(root) = &args.test_root {
        policy.test_roots = Certificates::from_file(root).map_err(usage)?;
    }
    if !policy.test_roots.is_empty() {
        warn!("a test root is trusted, so this may prove nothing about any hardware");
    }
    let at = args.at.unwrap_or_else(|| UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    let verified = rbc_attest::verify(&evidence, &policy, at, trail)?;
    verified.warning().inspect(|warning| warn!("{warning}"));
    Ok(verified)
}

fn raw_report(path: &Path) -> anyhow::Result<Evidence> {
    let bytes = read_small_file(path, MAX_REPORT_FILE_BYTES)
        .map_err(|error| usage(format!("cannot read the report {}: {error}", path.display())))?;
    Ok(Evidence::from_report(Report::parse(&bytes)?, Certificates::default()))
}

/// A file that cannot be read is the caller's mistake, and no refusal.
fn as_input(error: AttestError) -> anyhow::Error {
    if matches!(error, AttestError::Unavailable(_)) { usage(error) } else { error.into() }
}

fn show(evidence: &Evidence) {
    say!("");
    evidence.facts().iter().for_each(|(label, text)| say!("{label:<12} {text}"));
}
