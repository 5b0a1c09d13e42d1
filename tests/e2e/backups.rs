//! Backups stop, freeze, crawl and return while writes go on.

use std::time::{Duration, Instant};

use crate::harness::{
    Cluster, Fault, FaultyDisk, Model, Need, PATIENCE, Signal, Spec, Suite, Writer, eventually,
};

const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_returning_rolled_back_or_blank_backup_catches_up_under_load,
        on_backup_loss_block_holds_flushes_until_the_backup_is_back,
        a_client_that_left_during_a_held_flush_does_not_stop_a_detach,
    );
    crate::timed_tests!(suite, &[]; a_throttled_catch_up_does_not_hold_up_a_stop);
    crate::tests!(suite, &[Need::DebugBuild]; a_stalled_catch_up_shows_when_it_last_moved);
    crate::timed_tests!(suite, &[Need::Quiet];
        a_frozen_backup_costs_one_pause_of_at_most_the_timeout,
        an_orderly_stop_costs_under_a_second,
        a_catch_up_keeps_to_its_rate_and_overtakes_a_writer_at_full_speed,
    );
    crate::timed_tests!(suite, &[Need::Quiet, Need::Loop];
        a_slow_backup_slows_the_writer_within_bounded_memory,
    );
    crate::timed_tests!(suite, &[Need::LongRun, Need::Quiet, Need::Loop];
        of_three_nodes_one_slow_frozen_or_dead_backup_stalls_nothing,
    );
}

/// Shows that `backup` has every flushed write, by making it the only copy.
fn is_complete(cluster: &mut Cluster, backup: &str, writer: Writer) {
    assert_eq!(writer.rounds().errors, 0);
    cluster.protected("a");
    cluster.kill(&["a"]);
    cluster.attach(backup, &["--takeover"]).ok();
    writer.finish().check(&mut cluster.client(backup));
}

#[track_caller]
fn has_no_pause(writer: &Writer, limit: Option<Duration>) {
    let pauses = limit.map(|limit| writer.rounds().pauses(limit)).unwrap_or_default();
    assert!(pauses.is_empty(), "{pauses:?}");
}

fn filled(spec: Spec) -> (Cluster, Writer) {
    let (cluster, mut model) = (Cluster::start(spec), Model::new());
    model.fill(&mut cluster.client("a"));
    let writer = Writer::start(cluster.socket("a"), model);
    writer.advances();
    (cluster, writer)
}

fn a_returning_rolled_back_or_blank_backup_catches_up_under_load() {
    let (mut cluster, writer) = filled(Spec { settings: "timeout = 2", ..Spec::default() });
    cluster.snapshot("b", "old");
    let disks: [fn(&Cluster); 3] =
        [|_| {}, |cluster| cluster.restore("b", "old"), |cluster| cluster.blank("b")];
    for prepare in disks {
        cluster.kill(&["b"]);
        let status = cluster.wait("a", "it is anchored", |status| status["anchored"] == true);
        assert_eq!(
            (&status["state"], &status["safe_to_stop"]),
            (&"degraded".into(), &false.into())
        );
        writer.advances();
        prepare(&cluster);
        cluster.serve("b");
        let status = cluster.protected("a");
        assert_eq!((&status["anchored"], &status["safe_to_stop"]), (&false.into(), &true.into()));
    }
    assert!(cluster.status("b")["copied_blocks"].as_u64().unwrap() >= 4096);
    is_complete(&mut cluster, "b", writer);
}

fn on_backup_loss_block_holds_flushes_until_the_backup_is_back() {
    let (mut cluster, writer) =
        filled(Spec { settings: "on_backup_loss = \"block\"", ..Spec::default() });
    cluster.stop("b");
    let stopped = Instant::now();
    cluster.wait("a", "it has dropped b", |status| status["anchored"] == true);
    assert!(cluster.client("a").read(0, 4096).is_ok());
    let (mut client, before) = (cluster.client("a"), cluster.status("a")["write_index"].as_u64());
    let flush = std::thread::spawn(move || client.flush());
    cluster.wait("a", "it has the flush", |status| status["write_index"].as_u64() > before);
    // By the end of this, the disk and the ledger have had time for all that a flush asks of them.
    cluster.rbc("a", &["scrub"]).ok();
    assert!(cluster.status("a")["ledger_error"].is_null() && !flush.is_finished());
    assert!(writer.rounds().flushes.iter().all(|(began, _)| *began < stopped));
    cluster.serve("b");
    flush.join().unwrap().unwrap();
    writer.advances();
    is_complete(&mut cluster, "b", writer);
}

fn a_client_that_left_during_a_held_flush_does_not_stop_a_detach() {
    let mut cluster =
        Cluster::start(Spec { settings: "on_backup_loss = \"block\"", ..Spec::default() });
    cluster.stop("b");
    assert!(rbc_nbd::NbdClient::connect(&cluster.socket("a"), SECOND).unwrap().flush().is_err());
    cluster.detach("a");
}

/// At this rate, a stop that waited for the next blocks would miss every deadline.
fn a_throttled_catch_up_does_not_hold_up_a_stop(is_timed: bool) {
    let (mut cluster, _writer) =
        filled(Spec { settings: "catch_up_rate = \"4K\"", ..Spec::default() });
    cluster.stop("b");
    cluster.blank("b");
    cluster.serve("b");
    cluster.wait("b", "it copies", |status| status["copied_blocks"] != 0);
    let began = Instant::now();
    cluster.stop("b");
    assert!(!is_timed || began.elapsed() < 10 * SECOND);
}

fn a_stalled_catch_up_shows_when_it_last_moved() {
    let (mut cluster, writer) = filled(Spec::default());
    cluster.stop("b");
    cluster.blank("b");
    cluster.serve_until("b", Some("copied-blocks"));
    let status = cluster.wait("a", "the stall shows", |status| {
        status["catch_up"][0]["seconds_since_progress"].as_f64() > Some(2.0)
    });
    assert_eq!(
        (&status["catch_up"][0]["node"], &status["safe_to_stop"]),
        (&"b".into(), &false.into())
    );
    assert!(cluster.rbc("a", &["status"]).ok().contains("last progress"));
    writer.advances();
    cluster.signal("b", Signal::CONT);
    cluster.wait("a", "the catch-up is over", |status| status["catch_up"][0].is_null());
    is_complete(&mut cluster, "b", writer);
}

fn a_frozen_backup_costs_one_pause_of_at_most_the_timeout(is_timed: bool) {
    let (mut cluster, writer) = filled(Spec::default());
    cluster.signal("b", Signal::STOP);
    writer.advances();
    cluster.wait("a", "it has dropped b, and tried to reach it again", |status| {
        status["anchored"] == true && status["nodes"][1]["problem"].is_string()
    });
    writer.advances();
    cluster.signal("b", Signal::CONT);
    cluster.protected("a");
    writer.advances();
    let pauses = writer.rounds().pauses(SECOND);
    assert_eq!(cluster.times_logged("a", "backup_lost"), 1);
    assert!(!is_timed || matches!(pauses[..], [pause] if pause <= 5 * SECOND), "{pauses:?}");
    is_complete(&mut cluster, "b", writer);
}

fn an_orderly_stop_costs_under_a_second(is_timed: bool) {
    let (mut cluster, writer) = filled(Spec::default());
    cluster.stop("b");
    writer.advances();
    // It has been told, and has not waited for b to fall silent.
    cluster.await_log("a", "leaves the configuration: it is stopping", 1);
    cluster.serve("b");
    cluster.protected("a");
    has_no_pause(&writer, is_timed.then_some(SECOND));
    is_complete(&mut cluster, "b", writer);
}

/// Writes mebibytes above the model's blocks, without flushing, until `is_done`. Returns the rate.
fn stream(cluster: &Cluster, mut is_done: impl FnMut() -> bool) -> f64 {
    let (mut client, began, mut mebibytes) = (cluster.client("a"), Instant::now(), 0);
    let (data, room) = (vec![7; 1 << 20], (client.size() >> 20) - 16);
    while !is_done() {
        client.write((16 + mebibytes % room) << 20, &data, false).unwrap();
        mebibytes += 1;
    }
    (mebibytes << 20) as f64 / began.elapsed().as_secs_f64()
}

fn stream_for(cluster: &Cluster, duration: Duration) -> f64 {
    let began = Instant::now();
    stream(cluster, || began.elapsed() > duration)
}

fn a_catch_up_keeps_to_its_rate_and_overtakes_a_writer_at_full_speed(is_timed: bool) {
    let (mut cluster, writer) =
        filled(Spec { mebibytes: 256, settings: "catch_up_rate = \"100M\"", ..Spec::default() });
    let mut mebibytes = 0..240;
    stream(&cluster, || mebibytes.next().is_none());
    cluster.stop("b");
    cluster.blank("b");
    let began = Instant::now();
    cluster.serve("b");
    std::thread::scope(|scope| {
        let joined = scope
            .spawn(|| cluster.wait("a", "b is a member", |status| status["anchored"] == false));
        stream(&cluster, || joined.is_finished());
    });
    assert!(began.elapsed() > 2 * SECOND);
    has_no_pause(&writer, is_timed.then_some(3 * SECOND));
    is_complete(&mut cluster, "b", writer);
}

fn with_faulty_disk(spec: Spec, faulty: &str) -> (Cluster, FaultyDisk, Writer) {
    let (nodes, mut cluster) = (spec.nodes, Cluster::create(spec));
    let disk = FaultyDisk::over(&cluster.disk(faulty));
    cluster.log_steps("a");
    nodes.iter().rev().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let writer = Writer::start(cluster.socket("a"), Model::new());
    (cluster, disk, writer)
}

fn peak_mebibytes(cluster: &Cluster, node: &str) -> u64 {
    cluster.process_field(node, "VmHWM").parse::<u64>().unwrap() >> 10
}

fn a_slow_backup_slows_the_writer_within_bounded_memory(is_timed: bool) {
    let (mut cluster, disk, writer) =
        with_faulty_disk(Spec { mebibytes: 512, ..Spec::default() }, "b");
    let free = stream_for(&cluster, 2 * SECOND);
    disk.set(Fault::Slow(free / 10.0));
    stream_for(&cluster, 2 * SECOND);
    let slowed = stream_for(&cluster, 8 * SECOND);
    assert!(
        slowed < free / 6.0 && (!is_timed || slowed > free / 40.0),
        "from {free} to {slowed} bytes per second"
    );
    assert_eq!(cluster.status("a")["ballot"], 1);
    ["a", "b"].iter().for_each(|node| {
        assert!(peak_mebibytes(&cluster, node) < 300, "{node}: {}", peak_mebibytes(&cluster, node))
    });
    disk.set(Fault::None);
    is_complete(&mut cluster, "b", writer);
}

fn of_three_nodes_one_slow_frozen_or_dead_backup_stalls_nothing(is_timed: bool) {
    let spec =
        Spec { nodes: &["a", "b", "c"], init: &["--f", "1"], mebibytes: 256, ..Spec::default() };
    let (mut cluster, disk, writer) = with_faulty_disk(spec, "c");
    disk.set(Fault::Slow(2e6));
    let (began, has_left) = (Instant::now(), || cluster.log("a").contains("backup \"c\" leaves"));
    let rate = stream_for(&cluster, 4 * SECOND);
    assert!(!is_timed || (rate > 20e6 && has_left()), "{rate} bytes per second");
    stream(&cluster, || has_left() || began.elapsed() > PATIENCE);
    assert!(has_left() && peak_mebibytes(&cluster, "a") < 512);
    disk.set(Fault::None);
    cluster.protected("a");
    // It comes back while it is still slow, with a few seconds' worth left for its last round.
    cluster.stop("c");
    disk.set(Fault::Slow(5e5));
    let (caught_up, rounds) = (r#"step="caught-up""#, r#"step="round""#);
    let before = [caught_up, rounds].map(|step| cluster.times_logged("a", step));
    cluster.serve("c");
    eventually("a ballot has been tried for c, or it keeps copying", || {
        let has_come = |step, times| cluster.times_logged("a", step) >= times;
        (has_come(caught_up, before[0] + 1) || has_come(rounds, before[1] + 3)).then_some(())
    });
    writer.advances();
    disk.set(Fault::None);
    cluster.protected("a");

    let ballot = cluster.status("a")["ballot"].as_u64();
    cluster.signal("c", Signal::STOP);
    cluster.wait("a", "frozen c is dropped", |status| status["ballot"].as_u64() > ballot);
    cluster.signal("c", Signal::CONT);
    let ballot = cluster.protected("a")["ballot"].as_u64();
    cluster.kill(&["c"]);
    cluster.wait("a", "dead c is dropped", |status| status["ballot"].as_u64() > ballot);
    writer.advances();
    assert_eq!(cluster.status("a")["anchored"], false);
    has_no_pause(&writer, is_timed.then_some(SECOND));
    cluster.serve("c");
    is_complete(&mut cluster, "c", writer);
}
