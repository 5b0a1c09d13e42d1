//! The `rbc` command: configuration and wiring.

mod attach;
mod cli;
mod config;
mod demo;
mod exit;
mod init;
mod ledger;
mod logging;
mod operate;
mod reconfigure;
mod serve;
mod status;
mod target;
mod units;

use std::process::ExitCode;

use clap::Parser;
use mimalloc::MiMalloc;
use zeroizing_alloc::ZeroAlloc;

use crate::cli::{Cli, Command};
use crate::target::Target;

/// glibc's allocator hands large buffers back to the kernel, and pays a page fault for each reuse.
/// Freed memory is wiped, because the libraries for ciphers and TLS do not wipe their keys.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<MiMalloc> = ZeroAlloc(MiMalloc);

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => exit::report(&error),
    }
}

fn run(Cli { common, command }: Cli) -> anyhow::Result<()> {
    let target = |node| Target::find(&common, node);
    match command {
        Command::Init(args) => init::run(args),
        Command::Serve { disk, node } => serve::run(target(node)?, disk),
        Command::Attach(args) => attach::run(&target(args.node.clone())?, &args),
        Command::Detach { node } => operate::detach(&target(node)?),
        Command::Status { json, node } => status::run(&target(node)?, json),
        Command::Scrub { node } => operate::scrub(&target(node)?),
        Command::Recover { json, accept_rollback, node } => {
            operate::recover(&target(node)?, json, accept_rollback)
        }
        Command::Grow { size, node } => operate::grow(&target(node)?, size),
        Command::Reconfigure(args) => {
            reconfigure::run(&config::Config::find(common.config.as_deref())?, &args)
        }
        Command::Demo { via, keep, .. } => demo::run(&via, keep),
    }
}

/// Runs `work` on this thread.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .thread_name("rbc-blocking")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A thread may be stuck on a disk or a device that no longer answers.
    runtime.shutdown_background();
    outcome
}

/// Prints a line. A reader that has gone, such as `head`, is no error.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($text)*).ok();
    }};
}
