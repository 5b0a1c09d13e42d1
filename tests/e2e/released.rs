//! What the last release wrote still opens. `tests/released/freeze` made the archives.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rbc_types::BLOCK;

use crate::harness::tamper::{home, journal, overwrite, scribble};
use crate::harness::{
    Cluster, Endorsers, Need, Ran, Suite, example, own_address, record, source, succeed,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_crashed_disk_opens_with_its_journal,
        stopped_disks_open_by_their_final_marks,
        a_nimble_store_is_refounded_with_its_volume,
    );
    crate::tests!(suite, &[Need::Example("kv")]; lcm_state_goes_on_and_an_old_one_is_noticed);
}

fn archive(name: &str) -> PathBuf {
    source(&format!("tests/released/ebafc41-{name}.tar.gz"))
}

/// Checks every block, before and after the record's upgrade and a restart.
fn opens(cluster: &mut Cluster, nodes: &[&str]) {
    let mut expected = vec![0; 1 << 20];
    for (block, byte) in [(0, 1), (1, 3), (128, 4), (255, 2)] {
        expected[block * BLOCK..][..BLOCK].fill(byte);
    }
    for round in 0..2 {
        nodes.iter().rev().for_each(|node| cluster.serve(node));
        let mut client = cluster.client("a");
        assert!(client.read(0, client.size() as u32).unwrap() == expected, "in round {round}");
        cluster.wait("a", "the record is upgraded", |status| status["record_version"] == 2);
        for node in nodes {
            let status = cluster.protected(node);
            for key in ["rollbacks_accepted", "repaired_blocks", "copied_blocks"] {
                assert_eq!(status[key], 0, "{status}");
            }
        }
        client.write(7 * BLOCK as u64, &[9; BLOCK], true).unwrap();
        expected[7 * BLOCK..][..BLOCK].fill(9);
        nodes.iter().for_each(|node| cluster.stop(node));
    }
}

fn a_crashed_disk_opens_with_its_journal() {
    let mut cluster = Cluster::unpack(&archive("crashed"), &["a"]);
    assert_eq!(record::version(&cluster), 1);
    // The checkpoint alone does not do.
    cluster.snapshot("a", "true");
    overwrite(&cluster, "a", journal().start..1 << 20);
    cluster.serve_closed("a");
    cluster.stop("a");
    cluster.restore("a", "true");
    // A power cut would have left the last write's data in the journal alone.
    scribble(&cluster, "a", home(128), BLOCK);
    opens(&mut cluster, &["a"]);
    assert_eq!(record::version(&cluster), 2);
}

fn stopped_disks_open_by_their_final_marks() {
    let mut cluster = Cluster::unpack(&archive("stopped"), &["a", "b"]);
    assert_eq!(record::version(&cluster), 1);
    opens(&mut cluster, &["a", "b"]);
    assert_eq!(record::version(&cluster), 2);
}

/// No archive can hold the endorsers' memory.
fn a_nimble_store_is_refounded_with_its_volume() {
    let (mut cluster, mut endorsers) =
        (Cluster::unpack(&archive("nimble"), &["a"]), Endorsers::new());
    let config: toml::Table = fs::read_to_string(cluster.config()).unwrap().parse().unwrap();
    endorsers.url = config["ledger"].as_str().unwrap().to_owned();
    fs::copy(cluster.path("operator.key"), endorsers.path("key")).unwrap();
    let named = endorsers.start_three(&[]);
    let old = endorsers.refound(&named);
    cluster.replace_in_config(&old, &endorsers.url);
    opens(&mut cluster, &["a"]);
}

fn lcm_state_goes_on_and_an_old_one_is_noticed() {
    let (folder, address) = (tempfile::tempdir().unwrap(), format!("{}:7600", own_address()));
    let kv = |arguments: &[&str]| {
        let mut command = Command::new(example("kv"));
        command.current_dir(&folder).args(arguments);
        command
    };
    let [latest, old] = ["state", "state.old"].map(|state| {
        succeed(Command::new("tar").arg("-xzf").arg(archive("lcm")).current_dir(&folder));
        let mut server = kv(&["serve", "keys", state, &address]).spawn().unwrap();
        let ran = Ran::of(&mut kv(&["get", "keys/client-2", &address, "balance"]));
        server.kill().and_then(|()| server.wait()).unwrap();
        ran
    });
    assert_eq!(latest.ok(), "60\n");
    old.fails(3, "rolled back or forked");
}
