//! The `rbc` command. It parses arguments and prints; `rbc-config` and `rbc-daemon` do the work.

#[macro_use]
mod output;

mod attach;
mod attest;
mod backlog;
mod cli;
mod demo;
mod destroy;
mod doctor;
mod exit;
mod history;
mod init;
mod kubernetes;
mod ledger;
mod list;
mod logging;
mod manual;
mod memory;
mod operate;
mod progress;
mod provision;
mod reconfigure;
mod recover;
mod setup;
mod snapshot;
mod status;
#[cfg(test)]
mod tests;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use rbc_config::{block_on, client_certificate, redact, serve};
use rbc_daemon::{Commands, end_devices, keep_device};

use crate::cli::{AttestCommand, Cli, Command, DiskArgs};

fn main() -> ExitCode {
    // Whatever the build's profile, no thread goes on after another has panicked.
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (std::thread::current(), Backtrace::capture());
        writeln!(output::Stderr, "thread '{}' {panic}", thread.name().unwrap_or_default()).ok();
        if trace.status() == BacktraceStatus::Captured {
            writeln!(output::Stderr, "{trace}").ok();
        }
        backlog::flush();
        std::process::abort();
    }));
    redact::note_arguments_and_variables();
    let code = match Cli::read().map(run) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => exit::report(&error),
        Err(error) => exit::report_usage(&error),
    };
    backlog::flush();
    code
}

fn run(Cli { common, command, restart_step }: Cli) -> anyhow::Result<()> {
    memory::forbid_dumps()?;
    // Only nodes and endorsers mind if this fails, because other commands have a key only while they run.
    let locked = memory::lock();
    let target = |node| common.target(node);
    match command {
        Command::Init(args) => init::run(&common, args),
        Command::Serve { disk: args, node } => {
            let DiskArgs { disk, via, overwrite, on_promote, on_demote, hook_timeout, log } = args;
            let commands = Commands { on_promote, on_demote, limit: hook_timeout };
            backlog::start()?;
            logging::start(&log);
            let (disk, via) = (disk.as_deref(), via.unwrap_or_default());
            let next = serve(target(node)?, disk, via, overwrite, commands, locked, restart_step)?;
            let Some(next) = next else { return Ok(()) };
            backlog::flush();
            Err(next.exec()).context("cannot run the installed program, so the device has failed; install it again, and start the node")
        }
        Command::Restart { node, .. } => operate::restart(&target(node)?),
        Command::KeepDevice { id } => Ok(keep_device(id)?),
        Command::EndDevices { node } => Ok(end_devices(&target(node)?.run_dir)?),
        Command::Attach(args) => attach::run(&target(args.node.clone())?, &args),
        Command::Detach { force, node, .. } => operate::detach(&target(node)?, force),
        Command::Setup(args) => setup::run(&common.config()?, args),
        Command::Switchover { to, wait, node, .. } => {
            operate::switch_over(&target(node)?, &to, wait)
        }
        Command::Status { json, can_reboot: true, node, .. } => {
            status::can_reboot(&common.machine(&node)?, json)
        }
        Command::Status { json, node, .. } => status::run(&common, &target(node)?, json),
        Command::List { json, node } => list::run(&common, &node, json),
        Command::History { json, .. } => history::run(&common.config()?, json),
        Command::Destroy { volume, yes, force, .. } => {
            destroy::run(&common.config()?, &volume, yes, force)
        }
        Command::Recover(args) if args.all => recover::all(common.machine(&args.node)?, &args),
        Command::Scrub { node, .. } => operate::scrub(&target(node)?),
        Command::Recover(args) => {
            recover::run(&target(args.node.clone())?, common.volume.as_deref(), args)
        }
        Command::Grow { size, node, .. } => operate::grow(&target(node)?, size),
        Command::Snapshot(command) => block_on(snapshot::run(&common, command)),
        Command::Import { image, force, node } => {
            block_on(snapshot::import(&target(node)?, &image, force))
        }
        Command::Reconfigure(args) => reconfigure::run(&common, args),
        Command::Provision(args) => provision::run(&common.config()?, &args),
        Command::Authority { .. } => {
            client_certificate(&common.config()?).map(|pem| say!("{}", pem.trim_end()))
        }
        Command::Attest(AttestCommand::Verify(args)) => attest::verify(&args),
        Command::Attest(AttestCommand::Report(args)) => attest::report(&common, &args),
        Command::Attest(AttestCommand::Policy(args)) => attest::policy(&args),
        Command::Attest(AttestCommand::Measure { endorser, .. }) => {
            attest::measure(&common, endorser)
        }
        Command::Endorser(args) => ledger::endorse(&common, args, locked),
        Command::Kubernetes(command) => kubernetes::run(&common, command),
        Command::Ledger(command) => ledger::run(&common, command),
        Command::Doctor { disk, json, node } => {
            doctor::run(&common, node, disk.as_deref(), json, &locked)
        }
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { dir } => manual::pages(&dir),
        Command::Demo { via, keep, .. } => demo::run(&via, keep),
    }
}
