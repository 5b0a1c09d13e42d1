//! Moving a volume to another ledger.

use std::fs;
use std::time::Duration;

use crate::harness::repo::Background;
use crate::harness::{
    Cluster, Endorsers, Model, Provider, Ran, Signal, Spec, Store, Suite, eventually,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, Provider::Azure.needs(); a_volume_goes_from_ledger_to_ledger_and_back);
    crate::tests!(suite, &[];
        a_move_can_be_killed_and_never_brings_a_record_back,
        a_move_that_cannot_work_changes_nothing,
    );
}

fn file(cluster: &Cluster, name: &str) -> String {
    format!("file:{}", cluster.path(name).display())
}

fn move_to(cluster: &Cluster, url: &str) -> Ran {
    let mut command = cluster.command("a");
    Ran::of(command.args(["ledger", "move", "--to", url]).envs(Provider::Azure.credentials()))
}

/// Puts what a move has printed into the configuration.
fn adopt(cluster: &Cluster, lines: &str) {
    let text = fs::read_to_string(cluster.config()).unwrap();
    let kept = text.lines().filter(|it| !it.starts_with("ledger =") && !it.starts_with("bucket_"));
    fs::write(cluster.config(), format!("{lines}{}\n", Vec::from_iter(kept).join("\n"))).unwrap();
}

fn serve_and_stop(cluster: &mut Cluster, model: &mut Model) {
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    assert_eq!(cluster.protected("a")["rollbacks_accepted"], 0);
    model.check(&mut cluster.client("a"));
    model.scatter(&mut cluster.client("a")).unwrap();
    assert!(["a", "b"].iter().all(|node| cluster.status(node)["copied_blocks"] == 0));
    ["a", "b"].iter().for_each(|node| cluster.stop(node));
}

fn a_volume_goes_from_ledger_to_ledger_and_back() {
    let (mut cluster, mut model) = (Cluster::create(Spec::default()), Model::new());
    let (store, shared) = (Store::shared(Provider::Azure), file(&cluster, "store"));
    // Two operators' keys, over one store.
    let [first, second] = [(); 2].map(|()| Endorsers::over(&shared));
    let urls =
        [first.url.clone(), second.url.clone(), store.url("moved"), file(&cluster, "ledger")];
    for url in urls.iter().chain(&urls[..3]) {
        serve_and_stop(&mut cluster, &mut model);
        let lines = move_to(&cluster, url).ok();
        cluster.attach("a", &[]).fails(2, "the volume has moved to the ledger");
        assert_eq!(move_to(&cluster, url).ok().lines().next(), lines.lines().next());
        adopt(&cluster, &lines);
    }
    serve_and_stop(&mut cluster, &mut model);
    let history = cluster.history();
    assert!(history[0]["kind"] == "created" && history.last().unwrap()["number"] == history.len());
    assert!(history.len() > 12 && cluster.events("moved").len() == 7);
}

fn a_move_can_be_killed_and_never_brings_a_record_back() {
    let (mut cluster, mut model) = (Cluster::create(Spec::default()), Model::new());
    serve_and_stop(&mut cluster, &mut model);
    let (old, url) = (fs::read(cluster.config()).unwrap(), file(&cluster, "new"));
    for pause in (0..).map(|nth| Duration::from_micros(500) * nth * nth) {
        let mut running =
            Background::start(cluster.command("a").args(["ledger", "move", "--to", &url]));
        std::thread::sleep(pause);
        if running.0.try_wait().unwrap().is_some() {
            running.finish().ok();
            break;
        }
    }
    move_to(&cluster, &file(&cluster, "third")).fails(1, "the volume has moved to the ledger");
    adopt(&cluster, &move_to(&cluster, &url).ok());
    serve_and_stop(&mut cluster, &mut model);

    fs::remove_dir_all(cluster.path("new")).unwrap();
    let new = fs::read(cluster.config()).unwrap();
    fs::write(cluster.config(), old).unwrap();
    move_to(&cluster, &url).fails(1, "has lost the record since");
    fs::write(cluster.config(), new).unwrap();
    for node in ["b", "a"] {
        cluster.serve_closed(node);
    }
    cluster.accept("a", "--size 32M");
    model.check(&mut cluster.client("a"));
}

fn a_move_that_cannot_work_changes_nothing() {
    let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
    let url = file(&cluster, "new");
    cluster.stop("a");
    move_to(&cluster, &url).fails(1, "these nodes still run: b.");
    cluster.signal("b", Signal::STOP);
    move_to(&cluster, &url).fails(1, "may still run: b.");
    cluster.stop("b");
    move_to(&cluster, &file(&cluster, "ledger")).fails(2, "names that ledger already");
    move_to(&cluster, "etcd://127.0.0.1:1").fails(1, "in the new ledger");
    let _namesake = Cluster::create(Spec {
        name: Some(&cluster.volume),
        ledger: Some(&url),
        ..Spec::default()
    });
    move_to(&cluster, &url).fails(1, "already has a record");
    serve_and_stop(&mut cluster, &mut model);

    // A node that the command cannot see stops by itself.
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    cluster.configure_node("elsewhere", |text| text.replace(":740", ":741"));
    let moved =
        cluster.rbc("elsewhere", &["ledger", "move", "--to", &file(&cluster, "other")]).ok();
    assert!(["a", "b"].iter().all(|node| cluster.exit_code(node) == Some(2)));
    eventually("it says why", || cluster.log("a").contains("the volume has moved").then_some(()));
    adopt(&cluster, &moved);
    serve_and_stop(&mut cluster, &mut model);
}
