//! Runs a range of seeds on every core, or replays one with its log.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};

use clap::Parser;
use rbc_sim::{Summary, run_on_threads, run_seed, watch};
use rbc_types::Mutex;
use tracing_subscriber::fmt::format::Writer;

/// Runs rbc's nodes under simulated faults, and checks its promises.
#[derive(Parser)]
struct Cli {
    /// The first seed
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Stop after this many seeds have failed
    #[arg(long, default_value_t = 10)]
    max_failures: u64,
    /// Run in real time on real threads, with yields before locks. Such a run does not replay
    #[arg(long)]
    threads: bool,
    /// Name the seeds that reach the branch which logs this mark; it can be repeated
    #[arg(long, conflicts_with_all = ["threads", "log"])]
    mark: Vec<String>,
    /// Print a log: info has the faults, debug the steps of ballots, and trace every request
    #[arg(long, value_name = "LEVEL")]
    log: Option<tracing::Level>,
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

thread_local! {
    static RUNNING: Cell<u64> = const { Cell::new(0) };
    static EPOCH: Cell<Option<tokio::time::Instant>> = const { Cell::new(None) };
}

fn report(seed: u64, failure: impl std::fmt::Display) {
    eprintln!("seed {seed} failed: {failure}\n  replay it with: rbc-sim {seed} --log debug");
}

fn simulated_time(out: &mut Writer<'_>) -> std::fmt::Result {
    let epoch = EPOCH.get().unwrap_or_else(tokio::time::Instant::now);
    EPOCH.set(Some(epoch));
    write!(out, "{:8.3}", epoch.elapsed().as_secs_f64())
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Some(level) = cli.log {
        let timer: fn(&mut Writer<'_>) -> std::fmt::Result = simulated_time;
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_target(false)
            .with_timer(timer)
            .log_internal_errors(false)
            .init();
    }
    std::panic::set_hook(Box::new(|panic| report(RUNNING.get(), panic)));

    let (next, failures) = (AtomicU64::new(0), AtomicU64::new(0));
    let summaries = Mutex::new(BTreeMap::new());
    let work = || {
        while let nth = next.fetch_add(1, Ordering::Relaxed)
            && nth < cli.count
            && failures.load(Ordering::Relaxed) < cli.max_failures
        {
            RUNNING.set(cli.seed.wrapping_add(nth));
            let run = || if cli.threads { run_on_threads } else { run_seed }(RUNNING.get());
            let (outcome, reached) =
                if cli.mark.is_empty() { (run(), Default::default()) } else { watch(run) };
            for mark in cli.mark.iter().filter(|mark| reached.contains(*mark)) {
                println!("seed {} reaches {mark}", RUNNING.get());
            }
            match outcome {
                Ok(summary) => drop(summaries.lock().insert(RUNNING.get(), summary)),
                Err(failure) => {
                    failures.fetch_add(1, Ordering::Relaxed);
                    report(RUNNING.get(), failure);
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let (summaries, failures) = (summaries.into_inner(), failures.into_inner());
    let total = |field: fn(&Summary) -> u64| summaries.values().map(field).sum::<u64>();
    let (passed, on_nimble) = (summaries.len(), total(|run| run.on_nimble));
    println!("{passed} seeds passed, {on_nimble} of them on Nimble, and {failures} failed");
    println!(
        "{} ballots, {} devices, {} consents, {} foundings, {} snapshots, {} moves, {} timed failovers, {} switchovers, {} restarts, {} old disks found; rounds under Resistance {}, under Outage {}, with one whole copy {}, beyond all {}",
        total(|run| run.ballots),
        total(|run| run.devices),
        total(|run| run.consents),
        total(|run| run.foundings),
        total(|run| run.snapshots),
        total(|run| run.moves),
        total(|run| run.failovers),
        total(|run| run.switchovers),
        total(|run| run.restarts),
        total(|run| run.old_disks),
        total(|run| run.resisted),
        total(|run| run.outages),
        total(|run| run.salvaged),
        total(|run| run.overwhelmed),
    );
    // A change that only moves code leaves this as it was.
    let histories: Vec<_> = summaries.values().map(|run| run.fingerprint).collect();
    println!("fingerprint {:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(histories));
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
