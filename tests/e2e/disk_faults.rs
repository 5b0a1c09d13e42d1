//! A disk gives errors (R4).

use crate::harness::{Cluster, Fault, FaultyDisk, Model, Need, Spec, Suite, Writer};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[Need::Loop]; detach_gives_up_on_a_stuck_disk_and_says_so);
    for node in ["a", "b"] {
        for fault in [Fault::Io, Fault::NoSpace, Fault::ShortReads] {
            let name =
                format!("{fault:?}_on_the_{}", if node == "a" { "primary" } else { "backup" })
                    .to_lowercase();
            suite.add(module_path!(), &name, &[Need::Loop], move || survives(node, fault));
        }
    }
}

fn detach_gives_up_on_a_stuck_disk_and_says_so() {
    // Unlike a disk's driver, FUSE blocks the thread that submits to io_uring.
    let mut cluster = Cluster::create(Spec { settings: "io = 'threads'", ..Spec::default() });
    let disk = FaultyDisk::over(&cluster.disk("b"));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    disk.set(Fault::Stuck);
    cluster.rbc("b", &["detach"]).fails(1, "b.img does not answer");
    model.check(&mut cluster.client("a"));
}

fn survives(node: &str, fault: Fault) {
    let mut cluster = Cluster::create(Spec::default());
    let disk = FaultyDisk::over(&cluster.disk(node));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let (mut model, mut client) = (Model::new(), cluster.client("a"));
    model.fill(&mut client);
    let writer = Writer::start(cluster.socket("a"), model);
    writer.advances();
    disk.set(fault);

    if fault == Fault::ShortReads {
        cluster.rbc(node, &["scrub"]);
    }
    let disk_name = cluster.disk(node).display().to_string();
    let status = cluster.wait(node, "status names the disk", |status| {
        status["reason"].as_str().is_some_and(|reason| reason.contains(&disk_name))
    });
    let device_works = node == "b" || fault == Fault::ShortReads;
    assert_eq!(status["state"], if fault == Fault::ShortReads { "degraded" } else { "failed" });
    if device_works {
        writer.advances();
        assert_eq!(writer.rounds().errors, 0);
    } else {
        assert!(client.flush().is_err() && status["device"].is_null());
    }
    let model = writer.finish();
    if device_works {
        model.check(&mut client);
    }
    drop(client);

    cluster.detach(node);
    disk.set(Fault::None);
    cluster.serve(node);
    cluster.protected("a");
    model.check(&mut cluster.client("a"));
}
