//! A node is killed, or told to stop, at each step of a ballot and of a catch-up.
//!
//! A debug build stops itself at the step that `RBC_STOP_AT` names, and the test strikes there.

use crate::harness::{Cluster, Model, Spec, Suite, Writer, scale};

/// Where a restarted primary, `a`, recovers from its backup.
const BALLOT: [(&str, &str); 12] = [
    ("a", "probed"),
    ("a", "proposed"),
    ("b", "promised"),
    ("a", "fenced"),
    ("b", "prepared"),
    ("b", "prepared,opened"),
    ("a", "syncing"),
    ("a", "copied-blocks"),
    ("a", "copied"),
    ("a", "opened"),
    ("a", "reconfigured"),
    ("a", "activated"),
];

/// Where the primary brings a blank backup, `b`, up to date, and makes it a member.
const CATCH_UP: [(&str, &str); 12] = [
    ("a", "round"),
    ("b", "syncing"),
    ("b", "copied-blocks"),
    ("b", "copied-round"),
    ("a", "caught-up"),
    ("a", "caught-up,proposed"),
    ("a", "caught-up,prepared"),
    ("b", "copied"),
    ("b", "opened"),
    ("a", "caught-up,opened"),
    ("a", "caught-up,reconfigured"),
    ("a", "caught-up,activated"),
];

const STRIKES: [(&str, Strike); 3] = [
    ("kill_the_primary", Strike::Kill("a")),
    ("kill_the_backup", Strike::Kill("b")),
    ("sigterm", Strike::Terminate),
];

#[derive(Clone, Copy, PartialEq)]
enum Strike {
    Kill(&'static str),
    /// SIGTERM to the node that is at the step.
    Terminate,
}

pub(crate) fn add(suite: &mut Suite) {
    let needs = [crate::harness::Need::DebugBuild];
    for (name, strike) in STRIKES {
        suite.add(module_path!(), &format!("ballot::{name}"), &needs, move || in_ballots(strike));
        suite.add(module_path!(), &format!("catch_up::{name}"), &needs, move || {
            in_catch_ups(strike)
        });
    }
}

fn serve_until(cluster: &mut Cluster, node: &str, (stepper, step): (&str, &str)) {
    cluster.serve_until(node, (node == stepper).then_some(step));
}

fn strike_at(cluster: &mut Cluster, (stepper, _): (&str, &str), strike: Strike) {
    cluster.await_pause(stepper);
    let victim = match strike {
        Strike::Kill(victim) => victim,
        Strike::Terminate => stepper,
    };
    match strike {
        Strike::Kill(_) => cluster.kill(&[victim]),
        Strike::Terminate => cluster.stop(victim),
    }
    if victim != stepper {
        cluster.signal(stepper, crate::harness::Signal::CONT);
    }
    cluster.serve(victim);
}

/// Runs `scenario` for each step, and checks that the volume mends itself quietly each time.
/// Outside a soak, each step is left out for one of the strikes.
fn for_each_step(
    steps: &[(&str, &str)],
    strike: Strike,
    commit: &str,
    scenario: impl Fn(&mut Cluster, (&str, &str), &Writer),
) {
    let mut cluster = Cluster::start(Spec {
        init: &["--commit", commit],
        settings: "timeout = 2",
        ..Spec::default()
    });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.snapshot("a", "old");
    let noise = |cluster: &Cluster| {
        (cluster.log("a") + &cluster.log("b")).lines().count() as u64
            + cluster.status("a")["ballot"].as_u64().unwrap()
    };
    let is_struck = |nth: usize| scale(0, 1) == 1 || STRIKES[nth % STRIKES.len()].1 != strike;
    for (_, &step) in steps.iter().enumerate().filter(|(nth, _)| is_struck(*nth)) {
        let (before, writer) = (noise(&cluster), Writer::start(cluster.socket("a"), model));
        scenario(&mut cluster, step, &writer);
        assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
        writer.advances();
        model = writer.finish();
        model.check(&mut cluster.client("a"));
        assert!(noise(&cluster) - before < 60, "too many log lines and ballots at {step:?}");
    }
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
}

fn in_ballots(strike: Strike) {
    // Killing the backup too is a crash of all members, which only this mode mends unaided.
    let commit = if matches!(strike, Strike::Kill("b")) { "ledger" } else { "disk" };
    for_each_step(&BALLOT, strike, commit, |cluster, step, writer| {
        if step.0 == "b" {
            // It joins by catching up, which passes none of its steps in order.
            cluster.stop("b");
            serve_until(cluster, "b", step);
            cluster.protected("a");
        }
        writer.advances();
        cluster.kill(&["a"]);
        cluster.restore("a", "old");
        serve_until(cluster, "a", step);
        strike_at(cluster, step, strike);
    });
}

fn in_catch_ups(strike: Strike) {
    for_each_step(&CATCH_UP, strike, "disk", |cluster, step, writer| {
        cluster.stop("b");
        cluster.blank("b");
        if step.0 == "a" {
            cluster.stop("a");
            serve_until(cluster, "a", step);
        }
        writer.advances();
        serve_until(cluster, "b", step);
        strike_at(cluster, step, strike);
    });
}
