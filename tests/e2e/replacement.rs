//! No change of nodes or endorsers leaves less than the operator can have meant.

use crate::harness::tamper::{home, overwrite};
use crate::harness::{Cluster, Endorsers, Model, Signal, Spec, Suite};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_replacement_copies_from_the_node_that_it_replaces,
        the_last_good_copy_is_removed_only_by_force,
        a_replacement_can_be_called_off,
        a_removal_first_mends_the_little_damage_that_nobody_has_seen,
        a_node_whose_name_has_gone_to_another_is_not_green,
        a_ledger_is_weakened_only_by_force,
    );
}

/// Only b has a good copy. At that rate a does not mend its own within a test.
fn with_a_damaged_primary() -> (Cluster, Model) {
    let mut cluster = Cluster::create(Spec::default());
    cluster.configure_node("a", |text| text + "scrub_rate = '1K'\n");
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    cluster.rbc("a", &["scrub"]).ok();
    overwrite(&cluster, "a", home(0)..home(4096));
    (cluster, model)
}

fn a_replacement_copies_from_the_node_that_it_replaces() {
    let (mut cluster, model) = with_a_damaged_primary();
    cluster.add_node("d", &["--remove", "b"]);
    cluster.wait("b", "it is leaving", |status| status["nodes"][1]["leaving"] == true);
    cluster.serve("d");
    cluster.wait("a", "d is a member", |status| status["nodes"][2]["member"] == true);
    assert_eq!(cluster.status("b")["removed"], false);
    cluster.wait("b", "it is removed", |status| {
        // This lifts the rate of the scrub that is under way.
        cluster.rbc("a", &["scrub"]);
        status["removed"] == true
    });
    assert!(cluster.rbc("b", &["status"]).ok().starts_with("This node was removed"));

    cluster.protected("a");
    cluster.kill(&["a", "b"]);
    cluster.attach("d", &["--takeover"]).ok();
    model.check(&mut cluster.client("d"));
}

fn the_last_good_copy_is_removed_only_by_force() {
    let (cluster, model) = with_a_damaged_primary();
    let remove = ["reconfigure", "--remove", "b", "--f", "0"];
    // On a machine without a node it is the primary that refuses, and on a node also the command.
    cluster.state("a", "syncing");
    cluster.rbc("elsewhere", &remove).fails(1, "no serving primary has confirmed");
    cluster.rbc("b", &remove).fails(1, "node \"a\" has no complete copy");
    let successor = format!("--add=d={}", cluster.addresses["b"]);
    cluster.rbc("b", &["reconfigure", "--remove", "b", &successor]).fails(1, "no complete copy");
    let status = cluster.wait("a", "all is as before", |status| status["anchored"] == false);
    assert!(status["f"] == 1 && status["nodes"][1]["leaving"] == false, "{status}");
    model.check(&mut cluster.client("a"));

    cluster.signal("a", Signal::STOP);
    cluster.rbc("b", &[&remove[..], &["--force"]].concat()).ok();
    assert_eq!(cluster.status("b")["removed"], true);
}

fn a_removal_first_mends_the_little_damage_that_nobody_has_seen() {
    for rest in ["--f=0", "--add=b=127.0.0.1:1"] {
        let (mut cluster, mut model) = (Cluster::start(Spec::default()), Model::new());
        model.fill(&mut cluster.client("a"));
        cluster.rbc("a", &["scrub"]).ok();
        overwrite(&cluster, "a", home(3000)..home(3001));
        cluster.rbc("a", &["reconfigure", "--remove=b", rest]).ok();
        cluster.kill(&["b"]);
        model.check(&mut cluster.client("a"));
    }
}

fn a_node_whose_name_has_gone_to_another_is_not_green() {
    let cluster = Cluster::start(Spec::default());
    cluster.rbc("a", &["reconfigure", "--remove=b", "--add=b=127.0.0.1:1"]).ok();
    cluster.wait("b", "it is no member", |status| status["nodes"][1]["member"] == false);
}

fn a_replacement_can_be_called_off() {
    let mut cluster = Cluster::start(Spec::default());
    cluster.add_node("d", &["--remove", "b"]);
    cluster.rbc("a", &["reconfigure", "--remove", "d", "--f=0"]).fails(1, "would go too");
    let keep = format!("--add=b={}", cluster.addresses["b"]);
    cluster.rbc("a", &["reconfigure", "--remove", "d", &keep]).ok();
    let nodes = &cluster.protected("a")["nodes"];
    assert!(
        nodes[1]["name"] == "b" && nodes[1]["leaving"] == false && nodes[2].is_null(),
        "{nodes}"
    );
}

fn a_ledger_is_weakened_only_by_force() {
    let endorsers = Endorsers::over("file:store");
    let first = endorsers.address(0);
    let one_machine =
        [7501, 7502].map(|port| format!("--endorser {}", first.replace("7500", &port.to_string())));
    let replace = format!("replace --key key --vouch --endorser {first}");
    endorsers.ledger(&replace).fails(2, "name those that stay too");
    endorsers.ledger(&format!("{replace} {}", one_machine.join(" "))).fails(2, "of its machines");
    assert_eq!(endorsers.status()["endorsers"].as_array().unwrap().len(), 3);
    endorsers.ledger(&format!("{replace} --force")).ok();

    // It is refused before anything is asked of that address.
    for count in [1, 3] {
        let named =
            String::from_iter((1..=count).map(|port| format!(" --endorser e.invalid:{port}")));
        let init = format!("init --store file:store --key key --vouch{named}");
        Endorsers::new().ledger(&init).fails(2, "name at least 3");
    }
}
