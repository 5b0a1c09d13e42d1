//! What keys need of the guest's kernel: memory that stays inside, and randomness from inside.

use std::path::Path;
use std::{fs, io};

use crate::dm_crypt;
use crate::error::usage;

/// The processor's own generators, on x86 and on ARM.
const GENERATORS: [&str; 3] = ["rdrand", "rdseed", "rng"];

/// For a node or an endorser, before it has a key. A report tells others that keys are safe here,
/// so what is attested refuses to run where they are not.
pub(crate) fn check(locked: &io::Result<()>, is_attested: bool) -> anyhow::Result<()> {
    for problem in [memory(locked), randomness()].into_iter().filter_map(Result::err) {
        if is_attested {
            return Err(usage(format!("refusing to run attested: {problem}")));
        }
        tracing::warn!("{problem}");
    }
    Ok(())
}

/// Each of these says what is well, or else what is wrong and what to do.
pub(crate) fn memory(locked: &io::Result<()>) -> Result<&'static str, String> {
    locked.as_ref().map(|()| "all of it can be locked").map_err(|error| {
        format!(
            "cannot lock all of its memory ({error}), so keys could be swapped out, and low memory could hang a kernel device; grant CAP_IPC_LOCK, or lift the limit"
        )
    })
}

/// The kernel mixes in the processor's generator if it sees one. The host has a hand in all its
/// other sources: virtio-rng, the timing of interrupts, and seeds from the firmware or a disk.
pub(crate) fn randomness() -> Result<&'static str, String> {
    let processor = read("/proc/cpuinfo")?;
    let lists = processor.lines().filter_map(|line| line.split_once(':'));
    let lists = lists.filter(|(name, _)| ["flags", "Features"].contains(&name.trim()));
    match lists.flat_map(|(_, list)| list.split_whitespace()).any(|flag| GENERATORS.contains(&flag)) {
        true => Ok("the kernel draws on the processor's generator"),
        false => Err("the kernel sees no RDRAND, RDSEED or RNDR, so the host may be able to predict keys and nonces; choose a machine type that has one, and boot without nordrand or clearcpuid".into()),
    }
}

pub(crate) fn swap() -> Result<&'static str, String> {
    // A kernel that cannot swap has no such file.
    let list = if Path::new("/proc/swaps").exists() { read("/proc/swaps")? } else { String::new() };
    let areas = list.lines().skip(1).filter_map(|line| {
        let mut fields = line.split_whitespace();
        Some((fields.next()?.replace("\\040", " "), fields.next()? == "file"))
    });
    let areas = Vec::from_iter(areas);
    match areas.iter().find(|(path, is_file)| !stays_inside(Path::new(path), *is_file)) {
        None if areas.is_empty() => Ok("there is none"),
        None => Ok("it is on dm-crypt, or in memory"),
        Some((path, _)) => Err(format!(
            "the host can read and change the swap on {path}, and so the memory of the volume's applications, unless something that rbc cannot see protects it; run `swapoff -a`, or put it on dm-crypt"
        )),
    }
}

fn stays_inside(area: &Path, is_file: bool) -> bool {
    if is_file {
        return dm_crypt::holds(area);
    }
    let name = area.file_name().unwrap_or_default();
    let device = Path::new("/sys/class/block").join(name);
    // zram can write pages out to a device.
    let spills = fs::read_to_string(device.join("backing_dev")).is_ok_and(|to| to.trim() != "none");
    dm_crypt::is_encrypted(&device) || (name.as_encoded_bytes().starts_with(b"zram") && !spills)
}

fn read(file: &str) -> Result<String, String> {
    let bytes = fs::read(file)
        .map_err(|error| format!("cannot read {file} ({error}); mount all of /proc"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
