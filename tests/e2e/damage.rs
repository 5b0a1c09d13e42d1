//! A copy that verifies is never given up for one that does not.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::harness::tamper::{first_leaf, home, overwrite, pages};
use crate::harness::{Cluster, Model, Relay, Spec, Suite};

#[derive(Clone, Copy, Debug)]
enum Lost {
    Tree,
    Leaf,
    Data,
}

impl Lost {
    /// Each takes at least the first 128 blocks.
    fn place(self) -> Range<u64> {
        match self {
            Self::Tree => pages(),
            Self::Leaf => first_leaf(),
            Self::Data => home(0)..home(128),
        }
    }
}

pub(crate) fn add(suite: &mut Suite) {
    for lost in [Lost::Tree, Lost::Leaf, Lost::Data] {
        let name = |test| format!("{test}::lost_{lost:?}").to_lowercase();
        for (test, stops) in [
            ("a_later_final_mark_does_not_beat_a_live_backup", false),
            ("a_later_final_mark_does_not_beat_a_stopped_backup", true),
        ] {
            suite.add(module_path!(), &name(test), &[], move || later_mark(lost, stops));
        }
    }
    crate::tests!(suite, &[];
        a_stale_backup_is_kept_and_the_operator_can_go_back_to_it,
        a_stale_backup_is_kept_until_the_primary_is_mended,
        a_stale_backup_is_kept_until_the_operator_gives_up_the_blocks,
    );
}

/// The primary stops in order with a batch that never reached the backup, and is then damaged.
fn later_mark(lost: Lost, backup_stops: bool) {
    let mut cluster = Cluster::create(Spec::default());
    let (direct, mut model) = (cluster.addresses["b"].clone(), Model::new());
    let relay = Relay::to(&direct);
    cluster.configure_node("a", |text| text.replace(&direct, &relay.address));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let mut client = cluster.client("a");
    model.fill(&mut client);
    cluster.protected("a");

    // Without the ledger, the primary cannot drop the backup however long this takes.
    cluster.without_ledger(|cluster| {
        relay.set_severed(true);
        model.write(&mut client, 0..1).unwrap();
        cluster.stop("a");
        relay.set_severed(false);
    });
    if backup_stops {
        cluster.stop("b");
        cluster.serve("b");
    }
    overwrite(&cluster, "a", lost.place());

    cluster.serve("a");
    cluster.wait("a", "both are members", |status| {
        status["device"].is_string() && status["nodes"][1]["member"] == true
    });
    model.check(&mut cluster.client("a"));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
}

/// The backup returns to a primary that has lost what it wrote since. Returns what each has.
fn stale_backup_returns(lost: Lost) -> (Cluster, [Model; 2]) {
    let mut cluster = Cluster::start(Spec { settings: "cache = '64K'", ..Spec::default() });
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.protected("a");
    cluster.stop("b");
    let stale = model.clone();
    model.fill(&mut cluster.client("a"));
    // An orderly stop checkpoints.
    cluster.stop("a");
    cluster.serve("a");
    cluster.wait("a", "it has scrubbed", |status| status["nodes"][0]["complete"] == true);
    cluster.snapshot("a", "whole");
    overwrite(&cluster, "a", lost.place());
    // This takes the first leaf page out of the cache, and now no spot check can bring it back.
    cluster.client("a").read(1 << 20, 15 << 20).unwrap();

    cluster.serve("b");
    cluster.wait("a", "the backup is spared", |status| {
        assert_eq!(status["nodes"][1]["member"], false, "the backup was overwritten");
        status["reason"].as_str().is_some_and(|it| it.contains("no other copy is overwritten"))
    });
    (cluster, [stale, model])
}

fn a_stale_backup_is_kept_and_the_operator_can_go_back_to_it() {
    let (mut cluster, [stale, _]) = stale_backup_returns(Lost::Leaf);
    let outage = cluster.outage("a", "");
    assert!(outage["warnings"].to_string().contains("rbc recover --from b"), "{outage}");
    // Asking for that disk never offers to overwrite it.
    for node in ["a", "b"] {
        cluster.recover(node, "--from b").fails(1, "node \"a\" still serves");
    }
    cluster.detach("a");
    assert_eq!(cluster.accept("b", "--from b")["chosen"], "b");
    stale.check(&mut cluster.client("b"));
    cluster.serve("a");
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 1);
    stale.check(&mut cluster.client("b"));
}

fn a_stale_backup_is_kept_until_the_primary_is_mended() {
    let (mut cluster, [_, latest]) = stale_backup_returns(Lost::Data);
    let Range { start, end } = Lost::Data.place();
    let mut whole = vec![0; (end - start) as usize];
    fs::File::open(cluster.path("a.whole")).unwrap().read_exact_at(&mut whole, start).unwrap();
    let disk = fs::File::options().write(true).open(cluster.disk("a")).unwrap();
    disk.write_all_at(&whole, start).and_then(|()| disk.sync_all()).unwrap();
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
    cluster.kill(&["a"]);
    cluster.attach("b", &["--takeover"]).ok();
    latest.check(&mut cluster.client("b"));
}

fn a_stale_backup_is_kept_until_the_operator_gives_up_the_blocks() {
    let (cluster, [_, mut latest]) = stale_backup_returns(Lost::Data);
    cluster.wait("a", "all damage is known", |status| status["damaged_blocks"] == 128);
    assert!(cluster.recover("a", "").ok().contains("128 blocks"));
    assert_eq!(cluster.accept("a", "")["blocks_at_stake"], 128);
    cluster.wait("a", "the backup has joined", |status| status["nodes"][1]["member"] == true);
    assert_eq!(latest.check_or_error(&mut cluster.client("a")), 128);
    latest.fill(&mut cluster.client("a"));
    cluster.protected("a");
}
