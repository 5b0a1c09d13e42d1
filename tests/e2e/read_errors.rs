//! Nothing is given up because it cannot be read just now, and every EIO logs its cause.

use std::ops::Range;
use std::time::Duration;

use rbc_types::{BLOCK, BLOCK_BYTES};

use crate::harness::tamper::{first_leaf, home, journal, overwrite, pages};
use crate::harness::{Cluster, Fault, FaultyDisk, Model, Need, Spec, Suite, eventually, outlast};

/// Several times the `timeout` below, so that any timer would have run out.
const SPELL: Duration = Duration::from_millis(2500);

pub(crate) fn add(suite: &mut Suite) {
    for fault in [Fault::Unreadable, Fault::Garbage] {
        let name = |when| format!("a_bad_spell_loses_nothing::{fault:?}_{when}").to_lowercase();
        suite.add(module_path!(), &name("in_a_checkpoint"), &[Need::Loop], move || {
            in_a_checkpoint(fault)
        });
        for (when, place) in [
            ("journal_at_the_start", journal()),
            ("tree_at_the_start", pages()),
            ("data_at_the_start", home(0)..home(4096)),
        ] {
            suite.add(module_path!(), &name(when), &[Need::Loop], move || {
                at_the_start(fault, place)
            });
        }
    }
    crate::tests!(suite, &[Need::Loop];
        the_operator_can_give_up_an_unreadable_journal,
        each_kind_of_eio_logs_its_cause,
        an_eio_from_a_closed_device_says_why_it_closed,
    );
    crate::tests!(suite, &[];
        an_eio_names_the_node_that_did_not_answer,
    );
}

/// One node, with every block checkpointed and a tree that is larger than its cache.
fn only_copy() -> (Cluster, FaultyDisk, Model) {
    let settings = "io = 'threads'\ncache = '64K'\ntimeout = 0.5";
    let mut cluster = Cluster::start(Spec { nodes: &["a"], settings, ..Spec::default() });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.stop("a");
    let disk = FaultyDisk::over(&cluster.disk("a"));
    cluster.serve("a");
    cluster.protected("a");
    (cluster, disk, model)
}

/// After this, a checkpoint needs every leaf page.
fn touch_every_page(cluster: &Cluster, model: &mut Model) {
    let mut client = cluster.client("a");
    (0..4096).step_by(128).for_each(|block| model.write(&mut client, block..block + 1).unwrap());
    model.flush(&mut client).unwrap();
}

fn in_a_checkpoint(fault: Fault) {
    let (mut cluster, disk, mut model) = only_copy();
    touch_every_page(&cluster, &mut model);
    disk.set(fault);
    let mut client = cluster.client("a");
    // More than the journal holds.
    let writing = std::thread::spawn(move || {
        (0..220).for_each(|_| client.write(16 << 20, &[1; 1 << 18], true).unwrap())
    });
    cluster.wait("a", "writes wait or end", |status| {
        writing.is_finished()
            || status["reason"].as_str().is_some_and(|reason| reason.contains("writes wait"))
    });
    eventually("a read is spoiled", || (disk.strikes() > 0).then_some(()));
    let mut went_on = false;
    outlast(SPELL, || went_on |= writing.is_finished());
    disk.set(Fault::None);
    writing.join().unwrap();
    model.check(&mut cluster.client("a"));
    assert!(!went_on);

    cluster.rbc("a", &["scrub"]).ok();
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
    cluster.kill(&["a"]);
    cluster.serve("a");
    model.check(&mut cluster.client("a"));
}

fn at_the_start(fault: Fault, place: Range<u64>) {
    let (mut cluster, disk, mut model) = only_copy();
    touch_every_page(&cluster, &mut model);
    cluster.kill(&["a"]);
    disk.set_at(fault, place.clone());
    cluster.serve("a");
    eventually("a read is spoiled", || (disk.strikes() > 0).then_some(()));
    outlast(SPELL, || drop(cluster.status("a")));
    disk.set(Fault::None);
    model.check(&mut cluster.client("a"));
    cluster.rbc("a", &["scrub"]).ok();
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
}

fn the_operator_can_give_up_an_unreadable_journal() {
    let (mut cluster, disk, mut model) = only_copy();
    let checkpointed = model.clone();
    touch_every_page(&cluster, &mut model);
    cluster.kill(&["a"]);
    disk.set_at(Fault::Unreadable, journal());
    cluster.serve_closed("a");
    let outage = cluster.accept("a", "");
    assert_eq!(outage["disks"][0]["damaged"], true, "{outage}");
    // That consent was to the rollback. The journal is tried again until it is given up too.
    cluster.reason("a", "has damage");
    assert!(cluster.recover("a", "").ok().contains("Its journal cannot be read"));
    assert_eq!(cluster.accept("a", "")["blocks_at_stake"], 0);
    // The blocks that were overwritten in place have lost their old versions too.
    assert!(checkpointed.check_or_error(&mut cluster.client("a")) <= 32);
}

#[track_caller]
fn logs_eio(cluster: &Cluster, causes: &[&str]) {
    let is_it = |line: &str| line.contains("io_error") && causes.iter().all(|it| line.contains(it));
    assert!(cluster.log("a").lines().any(is_it), "no io_error has {causes:?}");
}

#[track_caller]
fn read_fails(cluster: &Cluster, block: u64) {
    let error = cluster.client("a").read(block * BLOCK_BYTES, BLOCK as u32).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(5));
}

fn each_kind_of_eio_logs_its_cause() {
    let (cluster, disk, _) = only_copy();
    disk.set_at(Fault::Garbage, home(5)..home(6));
    read_fails(&cluster, 5);
    logs_eio(&cluster, &["block 5 ", "corrupt or rolled back"]);

    disk.set_at(Fault::Unreadable, home(6)..home(7));
    read_fails(&cluster, 6);
    logs_eio(&cluster, &["block 6 ", "a.img", "Input/output error"]);

    disk.set_at(Fault::Garbage, first_leaf());
    let mut client = cluster.client("a");
    eventually("the page has left the cache", || {
        client.read(1 << 20, 15 << 20).unwrap();
        client.read(7 * BLOCK_BYTES, BLOCK as u32).err()
    });
    logs_eio(&cluster, &["block 7 ", "tree page is lost"]);

    (8..12).for_each(|block| read_fails(&cluster, block));
    let count = |line: &str| line.rsplit_once("requests=")?.1.parse::<u64>().ok();
    eventually("every request is accounted for", || {
        (cluster.log("a").lines().filter_map(count).sum::<u64>() == 7).then_some(())
    });
}

fn an_eio_from_a_closed_device_says_why_it_closed() {
    // The socket closes with the device, which may be before the reply. Then it starts over.
    let (cluster, _disk) = eventually("a write gets its EIO", || {
        let (cluster, disk, _) = only_copy();
        let mut client = cluster.client("a");
        disk.set(Fault::NoSpace);
        let error = client.write(0, &[1; BLOCK], true).unwrap_err();
        cluster.await_log("a", "device_closed", 1);
        (error.raw_os_error() == Some(5)).then_some((cluster, disk))
    });
    logs_eio(&cluster, &["the device is closed", "a.img", "No space left"]);
}

fn an_eio_names_the_node_that_did_not_answer() {
    let mut cluster = Cluster::start(Spec::default());
    Model::new().fill(&mut cluster.client("a"));
    cluster.stop("a");
    cluster.serve("a");
    cluster.protected("a");
    cluster.stop("b");
    overwrite(&cluster, "a", home(5)..home(6));
    read_fails(&cluster, 5);
    logs_eio(&cluster, &["block 5 ", "corrupt or rolled back", "did not answer"]);
}
