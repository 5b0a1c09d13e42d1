//! Where configurations and running nodes are kept, unless the operator says.
//!
//! They are in the system's folders for whoever may write there, and otherwise in the user's own.

use std::fs;
use std::path::{Path, PathBuf};

use rbc_daemon::RunDir;
use rustix::fs::{Access, access};
use rustix::process::geteuid;

use crate::error::usage;

pub const SYSTEM_DIR: &str = "/etc/rbc";
pub const SYSTEM_RUN_DIR: &str = "/run/rbc";

/// Where a new volume's files go.
pub(crate) fn new_configuration_dir() -> PathBuf {
    own_dir().filter(|_| !may_fill(Path::new(SYSTEM_DIR))).unwrap_or_else(|| SYSTEM_DIR.into())
}

/// The run directory of a `node` of the `volume` whose configuration is `file`.
pub(crate) fn run_root(file: &Path, volume: &str, node: &str) -> PathBuf {
    let system = Path::new(SYSTEM_RUN_DIR);
    let has_run_in = |root: &Path| RunDir::new(root, volume, node).path().exists();
    let own = own_run_roots();
    // A node that was started without a session is found from within one.
    if let Some(root) = own.iter().find(|root| has_run_in(root)) {
        return root.clone();
    }
    let is_own_volume = own_dir().is_some_and(|dir| file.starts_with(dir));
    let is_the_systems = may_fill(system) || (has_run_in(system) && !is_own_volume);
    own.into_iter().find(|_| !is_the_systems).unwrap_or_else(|| system.into())
}

fn own_run_roots() -> Vec<PathBuf> {
    let session = dirs::runtime_dir().filter(|dir| dir.is_dir() && may_fill(dir));
    let own = session.into_iter().chain(dirs::state_dir()).map(|dir| dir.join("rbc"));
    own.filter(|_| !geteuid().is_root()).collect()
}

/// Wherever something of this machine may run.
pub(crate) fn run_roots() -> Vec<PathBuf> {
    own_run_roots().into_iter().chain([SYSTEM_RUN_DIR.into()]).collect()
}

/// The user's own configurations or, if there are none, the system's.
pub fn installed_configurations() -> Vec<PathBuf> {
    let listed = |dir: PathBuf| {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_toml =
            |path: &PathBuf| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml"));
        let mut found = Vec::from_iter(entries.filter(is_toml));
        found.sort();
        found
    };
    searched().map(listed).find(|found| !found.is_empty()).unwrap_or_default()
}

pub(crate) fn only_configuration() -> anyhow::Result<PathBuf> {
    let found = installed_configurations();
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => Err(usage(format!(
            "there is no configuration in {}; run `rbc init`, or name one with --config",
            searched_in_words()
        ))),
        _ => Err(usage(format!(
            "there are several configurations, {found:?}; choose one with --config NAME"
        ))),
    }
}

pub(crate) fn searched_in_words() -> String {
    Vec::from_iter(searched().map(|dir| dir.display().to_string())).join(" or ")
}

fn searched() -> impl Iterator<Item = PathBuf> {
    own_dir().into_iter().chain([SYSTEM_DIR.into()])
}

/// Root has none, because `sudo` can leave it another user's variables.
fn own_dir() -> Option<PathBuf> {
    dirs::config_dir().filter(|_| !geteuid().is_root()).map(|dir| dir.join("rbc"))
}

/// Whether this user can make files in `dir`, after making that if need be.
fn may_fill(dir: &Path) -> bool {
    let nearest = dir.ancestors().find(|dir| dir.exists());
    nearest.is_some_and(|dir| access(dir, Access::WRITE_OK | Access::EXEC_OK).is_ok())
}
