//! The `rbc` command: configuration and wiring.

mod attach;
mod attest;
mod cli;
mod config;
mod created;
mod demo;
mod dm_crypt;
mod doctor;
mod exit;
mod exposure;
mod guest;
mod init;
mod inspection;
mod key;
mod ledger;
mod logging;
mod manual;
mod memory;
mod names;
mod nimble;
mod operate;
mod policy;
mod progress;
mod provision;
mod reconfigure;
mod recover;
mod redact;
mod serve;
mod status;
mod target;
mod units;

use std::process::ExitCode;

use clap::Parser;

use crate::cli::{AttestCommand, Cli, Command};
use crate::config::Config;
use crate::target::Target;

fn main() -> ExitCode {
    // Whatever the build's profile, no thread goes on after another has panicked.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    redact::note_arguments_and_variables();
    match Cli::try_parse().map(run) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => exit::report(&error),
        Err(error) => exit::report_usage(&error),
    }
}

fn run(Cli { common, command }: Cli) -> anyhow::Result<()> {
    memory::forbid_dumps()?;
    // Only nodes and endorsers mind if this fails, because other commands have a key for a moment at most.
    let locked = memory::lock();
    let target = |node| Target::find(&common, node);
    match command {
        Command::Init(args) => init::run(args),
        Command::Serve { disk, node } => serve::run(target(node)?, disk, locked),
        Command::Attach(args) => attach::run(&target(args.node.clone())?, &args),
        Command::Detach { force, node } => operate::detach(&target(node)?, force),
        Command::Status { json, node } => status::run(&target(node)?, json),
        Command::Scrub { node } => operate::scrub(&target(node)?),
        Command::Recover(args) => recover::run(&target(args.node.clone())?, args),
        Command::Grow { size, node } => operate::grow(&target(node)?, size),
        Command::Reconfigure(args) => {
            let here = target(args.node.clone()).ok();
            reconfigure::run(&Config::find(&common)?, here.as_ref(), &args)
        }
        Command::Provision(args) => provision::run(&Config::find(&common)?, &args),
        Command::Authority { .. } => provision::show_authority(&Config::find(&common)?),
        Command::Attest(AttestCommand::Verify(args)) => attest::verify(&args),
        Command::Attest(AttestCommand::Report(args)) => attest::report(&common, &args),
        Command::Endorser(args) => nimble::endorse(&args, locked),
        Command::Ledger(command) => nimble::run(&common, command),
        Command::Doctor { disk, json, node } => {
            doctor::run(&common, node, disk.as_deref(), json, &locked)
        }
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { dir } => manual::pages(&dir),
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

/// Prints a warning on standard error.
#[macro_export]
macro_rules! warn {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!($crate::redact::Stderr, "warning: {}", format_args!($($text)*)).ok();
    }};
}
