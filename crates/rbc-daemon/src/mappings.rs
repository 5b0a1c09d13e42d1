//! Mapped devices, such as LVM's volumes, on a device that has ended.
//!
//! They would keep their names and point at nothing, so they go with it. None is ever pointed at
//! the next device (R7). The udev rules have LVM make new ones.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rbc_loop::run_program;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(10));

struct Mapping {
    /// Such as `dm-0`.
    kernel_name: String,
    /// The kernel's names of the devices beneath it. It still lists those that are gone.
    beneath: Vec<String>,
}

impl Mapping {
    fn all() -> Vec<Self> {
        let mapped = names_in(Path::new("/sys/block")).filter(|name| name.starts_with("dm-"));
        Vec::from_iter(mapped.map(|kernel_name| Self {
            beneath: names_in(&folder(&kernel_name).join("slaves")).collect(),
            kernel_name,
        }))
    }

    /// All that are stacked on `device` or its partitions, each before those beneath it.
    fn over(device: &Path) -> Vec<Self> {
        let (mut others, mut stack) = (Self::all(), Vec::new());
        while let Some(next) =
            others.iter().position(|it| it.beneath.iter().any(|name| is_in(name, device, &stack)))
        {
            stack.push(others.swap_remove(next));
        }
        let mut ordered = Vec::new();
        while let Some(top) = (stack.iter())
            .position(|it| stack.iter().all(|upper| !upper.beneath.contains(&it.kernel_name)))
        {
            ordered.push(stack.swap_remove(top));
        }
        ordered
    }

    /// `None` once it is gone.
    fn attribute(&self, name: &str) -> Option<String> {
        let text = fs::read_to_string(folder(&self.kernel_name).join("dm").join(name)).ok()?;
        Some(text.trim_end_matches('\n').to_owned())
    }

    /// Removes it now, or when its last user lets go. Until then it may get a `dead_name`.
    fn remove(&self, dead_name: Option<String>) -> io::Result<()> {
        let Some(name) = self.attribute("name") else { return Ok(()) };
        let remains = || self.attribute("name").as_ref() == Some(&name);
        // In a service's own IPC namespace, udev's answer would never come.
        let dmsetup = |words: &[&str], last: &str| {
            let options = [&["--noudevsync", "--manglename=none"], words].concat();
            match run_program("dmsetup", &options, Path::new(last), PATIENCE) {
                Err(error) if remains() => Err(error),
                _ => Ok(()),
            }
        };
        dmsetup(&["remove", "--deferred", "--"], &name)?;
        match dead_name.filter(|dead_name| *dead_name != name && remains()) {
            Some(dead_name) => dmsetup(&["rename", "--", &name], &dead_name),
            None => Ok(()),
        }
    }
}

/// Removes what is mapped onto `device`, which is `owner`'s and serves no more. It blocks.
///
/// One that is still open is renamed, by which systemd learns that it is dead and unmounts it.
pub(crate) fn remove_over(device: &Path, owner: u64) {
    let stack = Mapping::over(device);
    // With another disk beneath it, as in a mirror, it may well go on working.
    let is_dead = stack.iter().flat_map(|it| &it.beneath).all(|name| is_in(name, device, &stack));
    for mapping in &stack {
        let number = mapping.kernel_name.trim_start_matches("dm-");
        if let Err(error) = mapping.remove(is_dead.then(|| dead_prefix(owner) + number)) {
            tracing::warn!(
                "cannot remove /dev/{}, which is on the ended device {}: {error}; unmount it, and remove it with `dmsetup remove`",
                mapping.kernel_name,
                device.display()
            );
        }
    }
}

/// Fails while a logical volume on an earlier device of `owner` is open. LVM would take it for an
/// active one on the new device, and its next reload would revive it.
pub(crate) fn check_none_is_left(owner: u64) -> io::Result<()> {
    let is_left = |mapping: &Mapping| {
        mapping.attribute("name").is_some_and(|name| name.starts_with(&dead_prefix(owner)))
            && mapping.attribute("uuid").is_some_and(|uuid| uuid.starts_with("LVM-"))
    };
    match Mapping::all().into_iter().find(is_left) {
        Some(Mapping { kernel_name, .. }) => Err(io::Error::other(format!(
            "the logical volume /dev/{kernel_name} is still open on the last device; unmount or close it"
        ))),
        None => Ok(()),
    }
}

/// The name of the topmost device that is mapped onto `device`.
pub(crate) fn name_over(device: &Path) -> Option<String> {
    Mapping::over(device).first()?.attribute("name")
}

/// Whether the kernel's `name` is that of `device` or of one of its partitions.
pub(crate) fn is_part_of(name: &str, device: &Path) -> bool {
    let rest = device.file_name().and_then(|device| name.strip_prefix(device.to_str()?));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('p'))
}

fn is_in(name: &str, device: &Path, stack: &[Mapping]) -> bool {
    is_part_of(name, device) || stack.iter().any(|it| it.kernel_name == name)
}

/// The udev rules know it. It has no dash, at which LVM's rules would split it into two names.
fn dead_prefix(owner: u64) -> String {
    format!("rbc_dead_{owner:016x}_")
}

fn folder(kernel_name: &str) -> PathBuf {
    Path::new("/sys/block").join(kernel_name)
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
