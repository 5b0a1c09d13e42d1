//! The host attacks the primary's disk.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rbc_store::PageId;
use rbc_types::{BLOCK, BLOCK_BYTES};

use crate::harness::tamper::{LAYOUT, home, scribble};
use crate::harness::{Cluster, Model, Need, Signal, Spec, Suite, Writer, eventually};

#[derive(Clone, Copy, Debug)]
enum Attack {
    RolledBack,
    Blanked,
    PartlyOverwritten,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum When {
    Running,
    Killed,
    Stopped,
}

pub(crate) fn add(suite: &mut Suite) {
    for attack in [Attack::RolledBack, Attack::Blanked, Attack::PartlyOverwritten] {
        for when in [When::Running, When::Killed, When::Stopped] {
            let name = |outcome| format!("{outcome}::{attack:?}_while_{when:?}").to_lowercase();
            suite.add(module_path!(), &name("every_flushed_write_returns"), &[], move || {
                with_a_backup(attack, when)
            });
            suite.add(
                module_path!(),
                &name("f_0_gives_errors_and_never_stale_data"),
                &[],
                move || alone(attack, when),
            );
        }
    }
    crate::tests!(suite, &[];
        f_0_reopens_an_honest_disk_after_kill_9,
        a_restart_copies_only_what_changed,
        blanking_the_primary_under_load_loses_nothing,
        old_superblocks_on_the_primary_do_not_spread_to_the_backup,
        a_lost_page_waits_for_consent_and_costs_only_its_own_blocks,
        a_scrub_repairs_a_backup_and_fails_if_no_node_has_a_block,
        the_same_write_never_gives_the_same_ciphertext_even_after_a_rollback,
        a_full_queue_makes_writers_wait_and_never_lets_plaintext_through,
    );
    crate::tests!(suite, &[Need::Quiet]; unwritten_blocks_are_zeros_and_a_huge_volume_is_nearly_free);
}

/// Writes twice over, lets the host strike, and returns the model.
fn strike(cluster: &mut Cluster, attack: Attack, when: When) -> Model {
    let (mut model, mut client) = (Model::new(), cluster.client("a"));
    model.fill(&mut client);
    cluster.snapshot("a", "old");
    model.fill(&mut client);
    (0..50).for_each(|_| model.scatter(&mut client).unwrap());
    drop(client);
    match when {
        When::Running => {}
        When::Killed => cluster.kill(&["a"]),
        When::Stopped => cluster.stop("a"),
    }
    match attack {
        Attack::RolledBack => cluster.restore("a", "old"),
        Attack::Blanked => cluster.blank("a"),
        Attack::PartlyOverwritten => {
            // The first superblock, the slots of some leaf pages, and data.
            scribble(cluster, "a", 0, BLOCK);
            scribble(cluster, "a", home(0) - 250 * BLOCK_BYTES, 8 * BLOCK);
            scribble(cluster, "a", home(1000), 300 * BLOCK);
        }
    }
    model
}

fn with_a_backup(attack: Attack, when: When) {
    let mut cluster = Cluster::start(Spec { settings: "cache = \"64K\"", ..Spec::default() });
    let mut model = strike(&mut cluster, attack, when);
    if when != When::Running {
        cluster.attach("a", &[]).ok();
    }
    model.check(&mut cluster.client("a"));
    model.scatter(&mut cluster.client("a")).unwrap();
    let status = cluster.protected("a");
    assert!(
        status["repaired_blocks"].as_u64().unwrap() + status["copied_blocks"].as_u64().unwrap()
            >= 300,
        "{status}"
    );
    assert_eq!((&status["damaged_blocks"], &status["rollbacks_accepted"]), (&0.into(), &0.into()));

    // The repairs reached the primary's own disk: it now does without the backup.
    cluster.rbc("a", &["scrub"]).ok();
    cluster.detach("a");
    cluster.stop("b");
    cluster.blank("b");
    cluster.serve("b");
    cluster.attach("a", &[]).ok();
    model.check(&mut cluster.client("a"));
}

fn alone(attack: Attack, when: When) {
    let mut cluster =
        Cluster::start(Spec { nodes: &["a"], settings: "cache = \"64K\"", ..Spec::default() });
    let model = strike(&mut cluster, attack, when);
    if when != When::Running {
        let attached = cluster.attach("a", &[]);
        if !matches!(attack, Attack::PartlyOverwritten) {
            attached.fails(3, "freshness cannot be proved");
            assert_eq!(cluster.status("a")["state"], "needs-consent");
            return assert!(!cluster.socket("a").exists() || when == When::Killed);
        }
        attached.ok();
    }
    assert!(model.check_or_error(&mut cluster.client("a")) >= 100);
    assert!(cluster.state("a", "degraded")["damaged_blocks"].as_u64().unwrap() >= 100);
    assert!(cluster.log("a").lines().count() < 25, "{}", cluster.log("a"));
}

fn f_0_reopens_an_honest_disk_after_kill_9() {
    let mut cluster =
        Cluster::start(Spec { nodes: &["a"], settings: "io = \"threads\"", ..Spec::default() });
    let mut model = Model::new();
    for _ in 0..3 {
        let writer = Writer::start(cluster.socket("a"), model);
        writer.advances();
        cluster.kill(&["a"]);
        model = writer.finish();
        cluster.attach("a", &[]).ok();
        model.check(&mut cluster.client("a"));
    }
    let status = cluster.protected("a");
    assert_eq!((&status["anchored"], &status["safe_to_stop"]), (&true.into(), &false.into()));
}

fn blanking_the_primary_under_load_loses_nothing() {
    let cluster = Cluster::start(Spec { settings: "cache = \"64K\"", ..Spec::default() });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    let (writer, mut client) = (Writer::start(cluster.socket("a"), model), cluster.client("a"));
    for _ in 0..4 {
        // Together these fill half the journal, so checkpoints are always under way.
        (0..100).for_each(|nth| client.write((64 + nth % 60) << 18, &[1; 1 << 18], true).unwrap());
        cluster.blank("a");
    }
    assert_eq!(writer.rounds().errors, 0);
    let model = writer.finish();
    cluster.rbc("a", &["scrub"]).ok();
    model.check(&mut client);
}

fn old_superblocks_on_the_primary_do_not_spread_to_the_backup() {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    let mut client = cluster.client("a");
    model.fill(&mut client);
    let superblock = || {
        let mut superblock = [0; BLOCK];
        File::open(cluster.disk("a")).unwrap().read_exact_at(&mut superblock, 0).unwrap();
        superblock
    };
    // Checkpoints within one lap of the journal. After the stop's, the first one's root is gone.
    let [old, _] = [(); 2].map(|()| {
        let before = superblock();
        while superblock() == before {
            model.scatter(&mut client).unwrap();
        }
        superblock()
    });
    model.scatter(&mut client).unwrap();
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    let disk = File::options().write(true).open(cluster.disk("a")).unwrap();
    for offset in [0, (cluster.disk_bytes / BLOCK_BYTES - 1) * BLOCK_BYTES] {
        disk.write_all_at(&old, offset).unwrap();
    }
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    model.check(&mut cluster.client("a"));
}

fn a_lost_page_waits_for_consent_and_costs_only_its_own_blocks() {
    let mut cluster =
        Cluster::start(Spec { settings: "timeout = 2\ncache = \"64K\"", ..Spec::default() });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    // An orderly stop checkpoints.
    cluster.stop("a");
    cluster.serve("a");
    cluster.protected("a");
    cluster.stop("b");
    let slots = LAYOUT.slots(PageId::new(0, 0).unwrap()) * BLOCK_BYTES;
    scribble(&cluster, "a", slots, 2 * BLOCK);
    // This takes the page out of the cache.
    let mut client = cluster.client("a");
    client.read(1 << 20, 15 << 20).unwrap();
    client.trim(0, BLOCK as u32).unwrap();
    let writing = std::thread::spawn(move || {
        (0..300).for_each(|_| client.write(16 << 20, &[1; 1 << 18], true).unwrap())
    });
    cluster.wait("a", "writes wait", |status| {
        assert!(!writing.is_finished(), "the page was given up unasked");
        status["reason"].as_str().is_some_and(|reason| reason.contains("writes wait"))
    });
    assert_eq!(cluster.accept("a", "")["blocks_at_stake"], 127);
    writing.join().unwrap();
    model.forget(0);
    assert_eq!(model.check_or_error(&mut cluster.client("a")), 127);
}

fn a_restart_copies_only_what_changed() {
    let mut cluster = Cluster::start(Spec::default());
    Model::new().fill(&mut cluster.client("a"));
    cluster.stop("a");
    cluster.snapshot("a", "old");
    cluster.serve("a");
    cluster.client("a").write(40 * BLOCK_BYTES, &[7; 3 * BLOCK], true).unwrap();
    cluster.kill(&["a"]);
    cluster.restore("a", "old");
    cluster.serve("a");
    assert_eq!(
        cluster.client("a").read(40 * BLOCK_BYTES, 3 * BLOCK as u32).unwrap(),
        [7; 3 * BLOCK]
    );
    assert_eq!(cluster.protected("a")["copied_blocks"], 3);
}

fn a_scrub_repairs_a_backup_and_fails_if_no_node_has_a_block() {
    let mut cluster = Cluster::start(Spec::default());
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    // The primary's stop checkpoints, so it is not the replay that finds the damage.
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
    scribble(&cluster, "b", home(10), 5 * BLOCK);
    // Nothing reads a backup, so only the scrub after its start can find this.
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    assert_eq!(cluster.protected("b")["repaired_blocks"], 5);
    scribble(&cluster, "b", home(20), 2 * BLOCK);
    assert!(cluster.rbc("b", &["scrub"]).ok().contains("2 blocks were repaired"));

    ["a", "b"].iter().for_each(|node| scribble(&cluster, node, home(30), BLOCK));
    cluster.rbc("a", &["scrub"]).fails(1, "1 blocks are damaged");
    assert_eq!(model.check_or_error(&mut cluster.client("a")), 1);
    assert_eq!(cluster.status("a")["state"], "degraded");
    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
}

fn the_same_write_never_gives_the_same_ciphertext_even_after_a_rollback() {
    let mut cluster = Cluster::start(Spec::default());
    cluster.snapshot("a", "old");
    let mut seen = vec![vec![0; BLOCK]];
    for round in 0..4 {
        cluster.client("a").write(0, &[0; BLOCK], true).unwrap();
        let sealed = eventually("the ciphertext changes", || {
            let mut sealed = vec![0; BLOCK];
            File::open(cluster.disk("b")).unwrap().read_exact_at(&mut sealed, home(0)).unwrap();
            (Some(&sealed) != seen.last()).then_some(sealed)
        });
        assert!(!seen.contains(&sealed));
        seen.push(sealed);
        if round == 1 {
            cluster.kill(&["a"]);
            cluster.restore("a", "old");
            cluster.serve("a");
        }
    }
}

fn a_full_queue_makes_writers_wait_and_never_lets_plaintext_through() {
    let mut cluster =
        Cluster::start(Spec { settings: "buffer = \"4M\"\ntimeout = 60", ..Spec::default() });
    let secret = b"the PIN is 1234!".repeat(1 << 16);
    let mut client = cluster.client("a");
    cluster.signal("b", Signal::STOP);
    std::thread::scope(|scope| {
        let writing =
            scope.spawn(|| (0..32).try_for_each(|nth| client.write(nth << 20, &secret, false)));
        let mut last = None;
        eventually("the writes have stopped, with b behind", || {
            let status = cluster.status("a");
            let index = status["write_index"].as_u64();
            let is_behind = status["nodes"][1]["lag_bytes"].as_u64() >= Some(1 << 20);
            (std::mem::replace(&mut last, index) == index && is_behind).then_some(())
        });
        assert!(!writing.is_finished());
        cluster.signal("b", Signal::CONT);
        writing.join().unwrap().unwrap();
    });
    assert!(client.read(31 << 20, 1 << 20).unwrap() == secret);
    for node in ["a", "b"] {
        cluster.stop(node);
        assert!(
            !fs::read(cluster.disk(node))
                .unwrap()
                .windows(16)
                .any(|window| window == &secret[..16])
        );
    }
}

fn unwritten_blocks_are_zeros_and_a_huge_volume_is_nearly_free() {
    use std::os::unix::fs::MetadataExt;

    let mut cluster = Cluster::start(Spec { mebibytes: 1 << 20, ..Spec::default() });
    let (mut client, last) = (cluster.client("a"), (1 << 40) - BLOCK_BYTES);
    scribble(&cluster, "a", home(5), BLOCK);
    client.write(last, &[9; BLOCK], false).unwrap();
    client.write(0, &[9; 2 * BLOCK], false).unwrap();
    (0..512).for_each(|nth| client.trim(nth << 31, (1 << 31) - BLOCK as u32).unwrap());
    client.flush().unwrap();
    cluster.kill(&["a"]);
    cluster.serve("a");
    let mut client = cluster.client("a");
    assert_eq!(client.read(0, 8 * BLOCK as u32).unwrap(), [0; 8 * BLOCK]);
    assert_eq!(client.read(last, BLOCK as u32).unwrap(), [9; BLOCK]);
    assert!(cluster.disk("a").metadata().unwrap().blocks() * 512 < 64 << 20);
}
