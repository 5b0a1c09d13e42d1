//! Registers tests, and decides which can run here.

use std::cell::Cell;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{LazyLock, RwLock};
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Resource, getrlimit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    Root,
    /// Root, FUSE and loop devices.
    Loop,
    /// This kernel has ublk, or the test runs in a VM whose kernel has.
    Ublk,
    /// This kernel's ublk devices can grow. The VM's cannot, so no run requires it.
    GrowingUblk,
    /// They cannot, so no run requires that either.
    FixedUblk,
    /// It runs in a VM with [`small_vm_mebibytes`] of memory and two blank disks.
    SmallVm,
    /// It starts a VM itself.
    Vm,
    Program(&'static str),
    Example(&'static str),
    /// No other test runs meanwhile, because this one measures time.
    Quiet,
    /// The binary has the fault injection that release builds lack.
    DebugBuild,
    /// The kernel writes core dumps into a process's own folder.
    CoreDumps,
    /// `RBC_RECORDINGS` names a folder of them. They are not ours to ship, so no run requires it.
    GenuineReports,
    /// `RBC_IMAGE` names a folder from `make image`. Only `make test-image` builds that.
    Image,
    /// `RBC_RELEASED` names the last release's binary. Only `make test-upgrade` builds that.
    Released,
    /// `RBC_CSI_SANITY` names that program. Only `make test-kubernetes` builds it.
    CsiSanity,
    /// `RBC_TIMED` says that this machine is idle and fast enough for a test to demand a speed.
    Timed,
    /// `RBC_SOAK` or `RBC_TIMED` is set. It runs alone for a minute, and a quicker test covers most of it.
    LongRun,
}

/// The full campaign has a backup in the VM too.
pub(crate) fn small_vm_mebibytes() -> u64 {
    super::scale(192, 352)
}

#[derive(Default)]
pub(crate) struct Suite {
    /// Each with whether it runs alone.
    trials: Vec<(bool, Trial)>,
    /// While tests are being added for another ledger, the parts of their names that select them.
    variant: Option<(Backing, &'static [&'static str])>,
}

/// A ledger in place of a file.
#[derive(Clone, Copy)]
pub(crate) enum Backing {
    Nimble,
    Bucket(super::Provider),
}

thread_local! {
    /// What this test's volumes get where they would get a file.
    pub(super) static BACKING: Cell<Option<Backing>> = const { Cell::new(None) };
}

static MACHINE: RwLock<()> = RwLock::new(());

static HAS_VM: LazyLock<bool> = LazyLock::new(|| {
    let kernel = || {
        Command::new("apt-cache")
            .args(["show", "linux-image-6.12-amd64"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
    };
    has_program("qemu-system-x86_64") && kernel().is_ok_and(|status| status.success())
});

fn has_program(name: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(name).is_file())
}

fn has_ublk() -> bool {
    Need::Root.is_met()
        && Command::new("modprobe").arg("ublk_drv").output().is_ok()
        && Path::new("/dev/ublk-control").exists()
}

pub(crate) fn in_vm() -> bool {
    Path::new("/run/vm/main").exists()
}

impl Need {
    fn is_met(self) -> bool {
        match self {
            Self::Root => rustix::process::geteuid().is_root(),
            Self::Loop => {
                Self::Root.is_met()
                    && ["/dev/fuse", "/dev/loop-control"]
                        .iter()
                        .all(|device| Path::new(device).exists())
            }
            Self::Ublk => has_ublk() || *HAS_VM,
            Self::GrowingUblk => {
                let system = rustix::system::uname();
                let release = system.release().to_string_lossy();
                let numbers = release.split(['.', '-']).map(|it| it.parse().unwrap_or(0));
                numbers.ge([6, 16]) && has_ublk()
            }
            Self::FixedUblk => !Self::GrowingUblk.is_met(),
            Self::SmallVm => in_vm() || *HAS_VM,
            Self::Vm => *HAS_VM,
            Self::Program(name) => has_program(name),
            Self::Example(name) => super::example(name).exists(),
            Self::Quiet => true,
            Self::DebugBuild => cfg!(debug_assertions),
            Self::CoreDumps => {
                std::fs::read("/proc/sys/kernel/core_pattern")
                    .is_ok_and(|pattern| pattern.starts_with(b"core"))
                    && getrlimit(Resource::Core).maximum.is_none()
            }
            Self::GenuineReports => std::env::var_os("RBC_RECORDINGS")
                .is_some_and(|folder| Path::new(&folder).join("snp").exists()),
            Self::Image => std::env::var_os("RBC_IMAGE").is_some(),
            Self::Released => super::released().is_some(),
            Self::CsiSanity => std::env::var_os("RBC_CSI_SANITY").is_some(),
            Self::Timed => std::env::var_os("RBC_TIMED").is_some(),
            Self::LongRun => super::scale(0, 1) == 1 || Self::Timed.is_met(),
        }
    }
}

impl Suite {
    pub(crate) fn add(
        &mut self,
        module: &str,
        name: &str,
        needs: &[Need],
        test: impl FnOnce() + Send + 'static,
    ) {
        let name = format!("{}::{name}", module.trim_start_matches("e2e::"));
        let backing = self.variant.map(|(backing, _)| backing);
        // The stores do not start under emulation.
        let is_wanted = |parts: &[&str]| {
            parts.iter().any(|part| name.contains(part)) && !needs.contains(&Need::Ublk)
        };
        if self.variant.is_some_and(|(_, parts)| !is_wanted(parts)) {
            return;
        }
        let (name, more) = match backing {
            None => (name, &[][..]),
            Some(Backing::Nimble) => (format!("on_nimble::{name}"), &[][..]),
            Some(Backing::Bucket(it)) => {
                (format!("on_{it:?}::").to_lowercase() + &name, it.needs())
            }
        };
        let unmet = needs.iter().chain(more).copied().find(|need| !need.is_met());
        let (is_small, own_name) = (needs.contains(&Need::SmallVm), name.clone());
        let wants_vm = (is_small && !in_vm()) || (needs.contains(&Need::Ublk) && !has_ublk());
        let is_alone = needs.contains(&Need::Quiet) || needs.contains(&Need::Vm) || wants_vm;
        // A VM has a deadline of its own, which should come first.
        let has_vm = wants_vm || needs.contains(&Need::Vm) || in_vm();
        let limit = Duration::from_mins(super::scale(if has_vm { 30 } else { 10 }, 360));
        let trial = Trial::test(name, move || {
            if let Some(need) = unmet {
                return Err(format!("this machine does not meet the need {need:?}").into());
            }
            let _alone = is_alone.then(|| MACHINE.write());
            let _shared = (!is_alone).then(|| MACHINE.read());
            Ok(super::watchdog::watch(&own_name.clone(), limit, move || {
                BACKING.set(backing);
                if Need::Root.is_met() {
                    super::mount::keep_mounts_apart();
                }
                if wants_vm { run_in_vm(&own_name, is_small) } else { test() }
            })?)
        });
        let skipped = unmet.filter(|need| {
            matches!(need, Need::GenuineReports | Need::Image | Need::Released | Need::Timed)
                || matches!(
                    need,
                    Need::GrowingUblk | Need::FixedUblk | Need::LongRun | Need::CsiSanity
                )
                || std::env::var_os("RBC_REQUIRE_ALL").is_none()
        });
        let kind = skipped.map_or_else(String::new, |need| format!("skipped: needs {need:?}"));
        self.trials.push((is_alone, trial.with_ignored_flag(skipped.is_some()).with_kind(kind)));
    }

    /// Adds `test` twice: as one that any machine passes, and as one that demands a speed too.
    pub(crate) fn add_timed(&mut self, module: &str, name: &str, needs: &[Need], test: fn(bool)) {
        self.add(module, name, needs, move || test(false));
        let needs = [&[Need::Timed], needs].concat();
        self.add(module, &format!("timed::{name}"), &needs, move || test(true));
    }

    /// Adds a module's tests once more, on `backing`: those with `parts` in their names, or in a soak all.
    pub(crate) fn add_on(
        &mut self,
        backing: Backing,
        add: fn(&mut Self),
        parts: &'static [&'static str],
    ) {
        self.variant = Some((backing, if super::scale(0, 1) == 1 { &[""] } else { parts }));
        add(self);
        self.variant = None;
    }

    pub(crate) fn run(mut self) -> ExitCode {
        let mut arguments = Arguments::from_args();
        // Each test runs several busy processes, whatever the number of cores.
        arguments.test_threads.get_or_insert(4);
        // Those that run alone come last, so that the others never wait for them.
        self.trials.sort_by_key(|(is_alone, _)| *is_alone);
        libtest_mimic::run(&arguments, self.trials.into_iter().map(|(_, trial)| trial).collect())
            .exit_code()
    }
}

fn run_in_vm(test: &str, is_small: bool) {
    let mut vm = Command::new("timeout");
    vm.args(["900", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm/run-in-vm")]);
    let disks = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    if is_small {
        vm.args(["--mem", &small_vm_mebibytes().to_string()]);
        for disk in &disks {
            disk.as_file().set_len((6 * small_vm_mebibytes()) << 20).unwrap();
            vm.arg("--disk").arg(disk.path());
        }
    }
    vm.args(["--", "env", "RBC_REQUIRE_ALL=1"])
        .args(std::env::var_os("RBC_SOAK").map(|_| "RBC_SOAK=1"));
    vm.args(["sh", "-c", r#"modprobe -a ublk_drv fuse loop && exec "$0" --exact "$1""#]);
    let output = super::succeed(vm.arg(std::env::current_exe().unwrap()).arg(test));
    assert!(output.contains("1 passed"), "{output}");
}
