//! By default, rbc harms nothing that belongs to someone else.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rbc_types::BLOCK_BYTES;

use crate::harness::{Cluster, Etcd, Model, Need, Spec, Suite, eventually, succeed};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_disk_with_blank_ends_is_taken_only_if_it_is_blank_or_its_own,
        commands_tell_two_volumes_of_one_name_apart,
    );
    crate::tests!(suite, &[Need::Loop]; a_volume_does_not_take_the_link_of_another_of_its_name);
    crate::tests!(suite, &[Need::Program("etcd"), Need::Program("etcdctl")]; etcd_is_compacted_only_while_it_has_no_other_keys);
}

const MIB: u64 = 1 << 20;

fn a_disk_with_blank_ends_is_taken_only_if_it_is_blank_or_its_own() {
    let cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    let (disk, size) =
        (File::options().write(true).open(cluster.disk("a")).unwrap(), cluster.disk_bytes);
    for used in [MIB..size - MIB - BLOCK_BYTES, 70 * MIB..71 * MIB] {
        disk.write_all_at(&vec![1; (used.end - used.start) as usize], used.start).unwrap();
        cluster.attach("a", &[]).fails(1, "it is not blank");
        cluster.blank("a");
    }

    let mut cluster = Cluster::start(Spec::default());
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.kill(&["a"]);
    let disk = File::options().write(true).open(cluster.disk("a")).unwrap();
    [0, size - MIB].iter().for_each(|at| disk.write_all_at(&[0; MIB as usize], *at).unwrap());
    cluster.serve("a");
    model.check(&mut cluster.client("a"));
}

/// A second volume with the name of `first`.
fn namesake(first: &Cluster, spec: Spec) -> Cluster {
    let mut second = Cluster::create(spec);
    let node = format!("--node=a={}", second.addresses["a"]);
    second.rbc("a", &["init", &first.volume, "--dir=.", "--ledger=file:ledger", &node]).ok();
    second.volume = first.volume.clone();
    second
}

fn commands_tell_two_volumes_of_one_name_apart() {
    let spec = || Spec { nodes: &["a"], ..Spec::default() };
    let first = Cluster::start(spec());
    let mut second = namesake(&first, spec());
    second.environment.insert(("a", "RBC_RUN_DIR"), first.path("run").into());
    for command in ["status", "detach", "scrub", "grow", "recover"] {
        second.rbc("a", &[command]).fails(2, "belongs to another volume");
    }
    second.attach("a", &["--takeover"]).fails(2, "belongs to another volume");
    assert!(second.rbc("a", &["doctor"]).stdout.contains("belongs to another volume"));
    assert_eq!(first.status("a")["state"], "protected");
}

fn a_volume_does_not_take_the_link_of_another_of_its_name() {
    let spec = || Spec { nodes: &["a"], via: Some("loop"), ..Spec::default() };
    let mut first = Cluster::start(spec());
    let mut second = namesake(&first, spec());
    let link = format!("/dev/rbc/{}", first.volume);
    let leads_to = || fs::read_link(&link).unwrap().display().to_string();
    second.attach("a", &[]).ok();
    assert_eq!(leads_to(), first.device("a"));
    second.detach("a");
    assert_eq!(leads_to(), first.device("a"));
    first.detach("a");
    assert_eq!(second.attach("a", &[]).ok().trim_end(), leads_to());
}

fn etcd_is_compacted_only_while_it_has_no_other_keys() {
    let etcd = Etcd::start(1, false, None);
    succeed(etcd.control().args(["put", "tenant/setting", "first"]));
    let cluster =
        Cluster::start(Spec { nodes: &["a"], ledger: Some(&etcd.url()), ..Spec::default() });
    let is_compacted = || {
        !etcd
            .control()
            .args(["get", "tenant/setting", "--rev=2"])
            .output()
            .unwrap()
            .status
            .success()
    };
    let mut client = cluster.client("a");
    // Every thousandth append may compact, and the second is the first that would drop anything.
    (0..3010).for_each(|_| client.flush().unwrap());
    cluster.await_log("a", "does not compact it", 1);
    assert!(!is_compacted());
    succeed(etcd.control().args(["del", "tenant/setting"]));
    (0..1000).for_each(|_| client.flush().unwrap());
    eventually("etcd is compacted", || is_compacted().then_some(()));
}
