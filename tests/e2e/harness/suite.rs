//! Registers tests, and decides which can run here.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{LazyLock, RwLock};

use libtest_mimic::{Arguments, Trial};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    Root,
    /// Root, FUSE and loop devices.
    Loop,
    /// This kernel has ublk, or the test runs in a VM whose kernel has.
    Ublk,
    Program(&'static str),
    /// No other test runs meanwhile, because this one measures time.
    Quiet,
    /// The binary has the fault injection that release builds lack.
    DebugBuild,
}

#[derive(Default)]
pub(crate) struct Suite(Vec<Trial>);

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
    Need::Root.is_met() && Path::new("/dev/ublk-control").exists()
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
            Self::Program(name) => has_program(name),
            Self::Quiet => true,
            Self::DebugBuild => cfg!(debug_assertions),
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
        let unmet = needs.iter().copied().find(|need| !need.is_met());
        let (needs, own_name) = (needs.to_vec(), name.clone());
        let trial = Trial::test(name, move || {
            if let Some(need) = unmet {
                return Err(format!("this machine does not meet the need {need:?}").into());
            }
            let wants_vm = needs.contains(&Need::Ublk) && !has_ublk();
            let is_alone = needs.contains(&Need::Quiet) || wants_vm;
            let _alone = is_alone.then(|| MACHINE.write());
            let _shared = (!is_alone).then(|| MACHINE.read());
            if wants_vm {
                run_in_vm(&own_name)
            } else {
                test()
            }
            Ok(())
        });
        let skipped = unmet.filter(|_| std::env::var_os("RBC_REQUIRE_ALL").is_none());
        self.0.push(trial.with_ignored_flag(skipped.is_some()).with_kind(
            skipped.map_or_else(String::new, |need| format!("skipped: needs {need:?}")),
        ));
    }

    pub(crate) fn run(self) -> ExitCode {
        let mut arguments = Arguments::from_args();
        // Each test runs several busy processes, whatever the number of cores.
        arguments.test_threads.get_or_insert(2);
        libtest_mimic::run(&arguments, self.0).exit_code()
    }
}

fn run_in_vm(test: &str) {
    let script = r#"modprobe ublk_drv && RBC_REQUIRE_ALL=1 exec "$0" --exact "$1""#;
    let mut vm = Command::new("timeout");
    vm.args([
        "600",
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm/run-in-vm"),
        "--",
        "sh",
        "-c",
        script,
    ]);
    let output = super::succeed(vm.arg(std::env::current_exe().unwrap()).arg(test));
    assert!(output.contains("1 passed"), "{output}");
}
