//! What the kernel and the processor offer.

use std::fs::File;
use std::io;
use std::time::Duration;

use rbc_daemon::{Via, check_io_uring, try_device};
use rustix::process::geteuid;

use super::finding::{Finding, Verdict};
use crate::guest;

pub(super) async fn examine(locked: &io::Result<()>) -> Vec<Finding> {
    let fuse = match File::options().read(true).write(true).open("/dev/fuse") {
        Ok(_) => Verdict::Ok.on("fuse", "/dev/fuse opens"),
        Err(error) => Verdict::Warning.on(
            "fuse",
            format!(
                "cannot open /dev/fuse ({error}), which a loop device needs; run `modprobe fuse`"
            ),
        ),
    };
    let (ublk, mut over_fuse) = (device("ublk", Via::Ublk).await, device("loop", Via::Loop).await);
    // Without root there is only NBD, and nothing is amiss with that.
    if ublk.verdict != Verdict::Ok && over_fuse.verdict != Verdict::Ok && geteuid().is_root() {
        over_fuse.verdict = Verdict::Failed;
    }
    let mut findings = vec![ublk, fuse, over_fuse, io_uring(), aes(), sev()];
    let fatal = ". An attested node or endorser does not start like this";
    for (check, outcome, consequence) in [
        ("memory", guest::memory(locked), fatal),
        ("randomness", guest::randomness(), fatal),
        ("swap", guest::swap(), ""),
    ] {
        findings.push(match outcome {
            Ok(found) => Verdict::Ok.on(check, found),
            Err(problem) => Verdict::Warning.on(check, problem + consequence),
        });
    }
    findings
}

/// Makes a small device, and removes it again.
async fn device(check: &'static str, via: Via) -> Finding {
    if let Err(why) = via.resolve() {
        return Verdict::Warning.on(check, why);
    }
    let trial = async { try_device(&via, tempfile::tempdir()?.path(), Duration::ZERO).await };
    match trial.await {
        Ok(()) => Verdict::Ok.on(check, "a trial device was made and removed"),
        Err(error) => Verdict::Failed.on(
            check,
            format!("cannot make a device: {error}. Mend that, or choose another --via"),
        ),
    }
}

fn io_uring() -> Finding {
    match check_io_uring() {
        Ok(()) => Verdict::Ok.on("io_uring", "it is allowed"),
        Err(error) => Verdict::Warning.on(
            "io_uring",
            format!(
                "it is not available ({error}), so slower threads reach the disk; run `sysctl kernel.io_uring_disabled=0`, or allow it in the seccomp profile"
            ),
        ),
    }
}

fn aes() -> Finding {
    let processor = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if processor.split_whitespace().any(|flag| flag == "aes") {
        return Verdict::Ok.on("aes", "the processor has AES instructions");
    }
    Verdict::Warning.on(
        "aes",
        "the processor shows no AES instructions, so encryption is many times slower; choose a machine type that has them",
    )
}

fn sev() -> Finding {
    if let Some(platform) = rbc_attest::Source::apparent_platform() {
        return Verdict::Ok.on("sev", format!("this guest is on {platform}, by its own word"));
    }
    Verdict::Warning.on(
        "sev",
        "there is no sign of SEV-SNP or TDX, so the host may be able to read this node's memory; use a confidential VM, and on SEV-SNP run `modprobe sev-guest`",
    )
}
