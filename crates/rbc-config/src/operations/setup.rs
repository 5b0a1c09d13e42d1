//! systemd's units for a mount and its services, which run wherever the primary is.
//!
//! One target stands for "the device is here, and may be used". The device starts it, a demotion
//! stops it, and the rest is bound to it.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use rbc_loop::run_program;

use crate::config::Config;
use crate::error::usage;
use crate::places::SYSTEM_DIR;

const UNITS: &str = "etc/systemd/system";

pub struct Setup {
    pub mount: PathBuf,
    /// Of the mount.
    pub options: Option<String>,
    pub services: Vec<String>,
    /// The system to write into, if not the one that runs.
    pub root: Option<PathBuf>,
}

pub struct Units {
    /// The node's service.
    pub node: String,
    /// What starts the mount and the services.
    pub target: String,
    pub files: Vec<PathBuf>,
}

/// Replaces whatever an earlier call has written for the same configuration.
pub fn set_up(config: &Config, setup: &Setup) -> anyhow::Result<Units> {
    let root = setup.root.as_deref().unwrap_or("/".as_ref());
    let instance = instance(config, setup.root.is_none())?;
    let place = mount_point(&setup.mount, root)?;
    let services = setup.services.iter().map(|name| service(name));
    let services = services.collect::<anyhow::Result<Vec<_>>>()?;
    let options = setup.options.as_deref().map(value).transpose()?;
    let options = options.map_or_else(String::new, |options| format!(",{options}"));

    let link = format!("/dev/rbc/{}", config.link.as_ref().unwrap_or(&config.name));
    let (mount, device) = (unit_of(&place, "mount")?, unit_of(link.as_ref(), "device")?);
    let (node, target) =
        (format!("rbc@{instance}.service"), format!("rbc-primary@{instance}.target"));
    let (wanted, place) = (services.join(" "), value(&place.to_string_lossy())?);
    let own = format!("rbc-{instance}.conf");
    let mut files = vec![
        (
            target.clone(),
            format!(
                "[Unit]\nDescription=this machine as the primary of rbc volume {instance}\n\
                 # Otherwise it would stop before the units that it wants, and a demotion would not wait for them.\n\
                 DefaultDependencies=no\nRequires={node}\nBindsTo={device}\nAfter={node} {device}\n\
                 Wants={mount} {wanted}\n"
            ),
        ),
        (
            format!("{device}.d/{own}"),
            format!(
                "[Unit]\nWants={target}\n\
                 # A backup has no device, and its boot should not wait for one.\nJobRunningTimeoutSec=10\n"
            ),
        ),
        (
            mount.clone(),
            format!(
                "[Unit]\nDescription=rbc volume {instance}\nBindsTo={target}\nAfter={target}\n\n\
                 [Mount]\nWhat={link}\nWhere={place}\nOptions=_netdev,nofail{options}\nTimeoutSec=60\n"
            ),
        ),
        (
            format!("{node}.d/{own}"),
            format!(
                "[Service]\nEnvironment=\"RBC_ON_PROMOTE=systemctl start --no-block {target}\"\n\
                 Environment=\"RBC_ON_DEMOTE=systemctl stop {target}\"\nEnvironment=RBC_HOOK_TIMEOUT=150\n"
            ),
        ),
    ];
    let bound = format!("[Unit]\nBindsTo={mount}\nAfter={mount}\n\n[Service]\nTimeoutStopSec=60\n");
    files.extend(services.iter().map(|service| (format!("{service}.d/{own}"), bound.clone())));

    let header =
        format!("# `rbc setup` has written this for {node}, and replaces it when it runs again.\n");
    let files = replace(&root.join(UNITS), (&header, &own), files)?;
    if setup.root.is_none() && Path::new("/run/systemd/system").exists() {
        run_program("systemctl", &[], "daemon-reload".as_ref(), None)
            .context("the units are written, but `systemctl daemon-reload` has failed")?;
    }
    Ok(Units { node, target, files })
}

/// Writes `files` into `folder`, and removes every other mount and `drop_in` that begins with `header`.
fn replace(
    folder: &Path,
    (header, drop_in): (&str, &str),
    files: Vec<(String, String)>,
) -> anyhow::Result<Vec<PathBuf>> {
    let is_own = |path: &Path| {
        !path.is_symlink() && fs::read_to_string(path).is_ok_and(|text| text.starts_with(header))
    };
    let paths = Vec::from_iter(files.iter().map(|(name, _)| folder.join(name)));
    if let Some(other) = paths.iter().find(|it| it.symlink_metadata().is_ok() && !is_own(it)) {
        return Err(usage(format!(
            "{} is not from `rbc setup` for this volume; remove it, or choose another mount point",
            other.display()
        )));
    }
    for (path, (_, text)) in paths.iter().zip(files) {
        fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(path, format!("{header}{text}")))
            .with_context(|| format!("cannot write {}; run this as root", path.display()))?;
    }
    let inside =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    // A linked folder has the files of another, and a copy under another name is the operator's.
    let entries = inside(folder).filter(|entry| !entry.is_symlink());
    let all = entries.map(|entry| match entry.extension() {
        Some(kind) if kind == "mount" => entry,
        _ => entry.join(drop_in),
    });
    let written = Vec::from_iter(paths.iter().flat_map(|path| path.canonicalize()));
    let is_old = |path: &PathBuf| path.canonicalize().is_ok_and(|real| !written.contains(&real));
    for old in all.filter(|path| is_old(path) && is_own(path)) {
        fs::remove_file(&old).with_context(|| format!("cannot remove {}", old.display()))?;
    }
    Ok(paths)
}

/// The NAME of `rbc@NAME`, which reads NAME.toml.
fn instance(config: &Config, must_be_installed: bool) -> anyhow::Result<String> {
    let stem = config.path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
    let installed = Path::new(SYSTEM_DIR).join(format!("{stem}.toml"));
    let is_installed = installed.canonicalize().ok() == config.path.canonicalize().ok();
    if crate::names::parse_name(stem).is_ok() && (is_installed || !must_be_installed) {
        return Ok(stem.to_owned());
    }
    Err(usage(format!(
        "systemd's unit would not read {}; move it to {SYSTEM_DIR}/{}.toml",
        config.path.display(),
        config.name
    )))
}

/// The path as systemd wants it: absolute, plain, and without links.
fn mount_point(path: &Path, root: &Path) -> anyhow::Result<PathBuf> {
    let plain = PathBuf::from_iter(path.components());
    let real = plain.ancestors().find_map(|it| Some((it, it.canonicalize().ok()?)));
    let refusal = if !path.is_absolute() || path.components().any(|it| it == Component::ParentDir) {
        "must be an absolute path without `..`".to_owned()
    } else if plain.parent().is_none() || plain.to_str().is_none() {
        "must be a folder below /, with a name in UTF-8".to_owned()
    } else if let Some((link, real)) =
        real.filter(|(it, real)| it != real && root == Path::new("/"))
    {
        format!("leads through a link; write {} for {}", real.display(), link.display())
    } else if is_in_fstab(&plain, root) {
        "is in /etc/fstab; remove that line, because these units take its place".to_owned()
    } else {
        return Ok(plain);
    };
    Err(usage(format!("the mount point {} {refusal}", path.display())))
}

fn is_in_fstab(place: &Path, root: &Path) -> bool {
    let table = root.join("etc/fstab");
    let options = ["--fstab", "--tab-file", &table.to_string_lossy(), "--mountpoint"];
    table.exists() && run_program("findmnt", &options, place, None).is_ok()
}

fn unit_of(path: &Path, kind: &str) -> anyhow::Result<String> {
    let name = run_program("systemd-escape", &["--path", "--suffix", kind], path, None);
    Ok(name.context("cannot run systemd-escape, which comes with systemd")?.trim_end().to_owned())
}

fn service(name: &str) -> anyhow::Result<String> {
    const OTHERS: [&str; 6] = ["target", "socket", "timer", "mount", "path", "slice"];
    let stem = name.strip_suffix(".service").unwrap_or(name);
    let is_plain = stem.chars().all(|it| it.is_ascii_alphanumeric() || ":-_.\\@".contains(it));
    let is_other = name.rsplit_once('.').is_some_and(|(_, kind)| OTHERS.contains(&kind));
    if !is_plain || is_other || stem.is_empty() || stem.len() > 240 || stem.ends_with('@') {
        return Err(usage(format!(
            "{name:?} is not a service; name one such as postgresql@15-main"
        )));
    }
    if stem.starts_with("rbc@") {
        return Err(usage(format!("{name} must run before the mount; leave it out")));
    }
    Ok(format!("{stem}.service"))
}

/// `text` as the value of a setting.
fn value(text: &str) -> anyhow::Result<String> {
    if text.contains(char::is_control) || text.ends_with('\\') || text.trim() != text {
        return Err(usage(format!("a unit cannot hold {text:?}; choose a plainer name")));
    }
    Ok(text.replace('%', "%%"))
}
