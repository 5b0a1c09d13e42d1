//! What the tests are built from.

mod cluster;
mod endorsers;
mod etcd;
mod faulty_disk;
pub(crate) mod guest;
pub(crate) mod http_faults;
mod mount;
pub(crate) mod network;
pub(crate) mod newcomer;
mod paravisor;
pub(crate) mod record;
mod relay;
pub(crate) mod repo;
mod stores;
mod suite;
mod swtpm;
pub(crate) mod tamper;
pub(crate) mod watchdog;
mod writer;

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub(crate) use cluster::{Cluster, Ran, Spec};
pub(crate) use endorsers::Endorsers;
pub(crate) use etcd::Etcd;
pub(crate) use faulty_disk::{Fault, FaultyDisk};
pub(crate) use mount::{LoopDisk, Mount, check_file_system};
pub(crate) use network::Network;
pub(crate) use relay::Relay;
pub(crate) use rustix::process::Signal;
pub(crate) use stores::{Provider, Store};
pub(crate) use suite::{Backing, Need, Suite, in_vm, small_vm_mebibytes};
pub(crate) use swtpm::Swtpm;
pub(crate) use writer::{Model, Writer};

/// How long anything may take that should simply happen. Emulation is slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// Adds functions to a suite under their own names.
#[macro_export]
macro_rules! tests {
    ($suite:ident, $needs:expr; $($test:ident),+ $(,)?) => {
        $($suite.add(module_path!(), stringify!($test), $needs, $test);)+
    };
}

/// The same for tests that take whether to demand a speed. Each is added both ways.
#[macro_export]
macro_rules! timed_tests {
    ($suite:ident, $needs:expr; $($test:ident),+ $(,)?) => {
        $($suite.add_timed(module_path!(), stringify!($test), $needs, $test);)+
    };
}

/// How much of a campaign to run.
pub(crate) fn scale(quick: u64, soak: u64) -> u64 {
    if std::env::var_os("RBC_SOAK").is_some() { soak } else { quick }
}

#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Checks again and again until a `timer` in rbc, which gives no sign of itself, must have run out.
/// Wherever there is an event, wait for that instead.
pub(crate) fn outlast(timer: Duration, mut check: impl FnMut()) {
    let end = Instant::now() + timer;
    eventually("the timer has run out", || {
        let is_over = Instant::now() >= end;
        check();
        is_over.then_some(())
    });
}

/// The binary under test. `RBC_BINARY` names another, to see a regression test fail.
pub(crate) fn program() -> PathBuf {
    named_program("RBC_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_rbc").into())
}

/// The binary of the last release.
pub(crate) fn released() -> Option<PathBuf> {
    named_program("RBC_RELEASED")
}

fn named_program(variable: &str) -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(variable)?).ok()
}

/// Runs a program that must succeed, and returns what it printed.
#[track_caller]
pub(crate) fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(status.success(), "{command:?} gave {status}:\n{stdout}{stderr}");
    stdout
}

/// Runs a command line whose words have no spaces.
#[track_caller]
pub(crate) fn sh(line: &str) -> String {
    let mut words = line.split_whitespace();
    succeed(Command::new(words.next().unwrap()).args(words))
}

pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// An example's program, which `cargo test --workspace` builds.
pub(crate) fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_rbc")).with_file_name("examples").join(name)
}

/// A path in the repository.
pub(crate) fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A loopback address that no other test uses, so that ports never collide.
pub(crate) fn own_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let (process, nth) = (std::process::id() % 0xFFE + 1, NEXT.fetch_add(1, Ordering::Relaxed));
    assert!(nth < 1 << 12, "this process has used up its addresses; give it a wider range");
    Ipv4Addr::from(127 << 24 | process << 12 | nth)
}

/// A command that runs in a network namespace, or in this one.
pub(crate) fn command_in(namespace: Option<&str>, program: impl AsRef<OsStr>) -> Command {
    let Some(namespace) = namespace else { return Command::new(program) };
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/run/netns/{namespace}")).arg(program);
    command
}
