//! Any node can move, and a node can be added before another is removed.

use crate::harness::{Cluster, Model, Signal, Spec, Suite, Writer, own_address, record};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        the_configuration_gives_an_added_node_a_new_address,
        reconfigure_moves_any_node_under_an_old_configuration,
        a_name_is_used_again_under_old_configurations,
        a_fourth_node_is_added_before_one_is_removed,
        four_nodes_with_f_1_need_three_answers,
    );
}

fn new_address() -> String {
    format!("{}:7400", own_address())
}

fn filled(cluster: &Cluster) -> Model {
    let mut model = Model::new();
    model.fill(&mut cluster.client("a"));
    model
}

#[track_caller]
fn protected_by(cluster: &Cluster, primary: &str, count: usize) {
    let status = cluster.wait(primary, &format!("{count} nodes protect it"), |status| {
        status["state"] == "protected" && status["nodes"].as_array().unwrap().len() == count
    });
    assert_eq!(status["rollbacks_accepted"], 0);
}

#[track_caller]
fn listens(cluster: &Cluster, node: &str, address: &str) {
    std::net::TcpStream::connect(address).unwrap();
    assert_eq!(cluster.status(node)["copied_blocks"], 0);
}

fn the_configuration_gives_an_added_node_a_new_address() {
    let mut cluster = Cluster::start(Spec::default());
    let model = filled(&cluster);
    cluster.add_node("c", &[]);
    cluster.serve("c");
    protected_by(&cluster, "a", 3);
    ["a", "b", "c"].iter().for_each(|node| cluster.stop(node));

    let address = new_address();
    cluster.configure(&format!("nodes.c = '{address}'"));
    ["c", "b", "a"].iter().for_each(|node| cluster.serve(node));
    protected_by(&cluster, "a", 3);
    listens(&cluster, "c", &address);

    // The others also find it when a request names it as their source.
    cluster.attach("c", &["--takeover"]).ok();
    cluster.kill(&["b"]);
    cluster.blank("b");
    cluster.serve("b");
    protected_by(&cluster, "c", 3);
    model.check(&mut cluster.client("c"));
}

fn reconfigure_moves_any_node_under_an_old_configuration() {
    let mut cluster = Cluster::start(Spec::default());
    let model = filled(&cluster);
    for node in ["b", "a"] {
        let address = new_address();
        cluster.rbc("a", &["reconfigure", &format!("--add={node}={address}")]).fails(2, "--move");
        cluster.stop(node);
        cluster.rbc("a", &["reconfigure", &format!("--move={node}={address}")]).ok();
        cluster.serve(node);
        protected_by(&cluster, "a", 2);
        listens(&cluster, node, &address);
        cluster.await_log(
            node,
            &format!("node {node:?} is at {address} by the ledger's record"),
            1,
        );
    }
    model.check(&mut cluster.client("a"));
    cluster.rbc("a", &["reconfigure", "--move=z=127.0.0.1:1"]).fails(2, "has no node \"z\"");
    cluster
        .rbc("a", &["reconfigure", "--move=a=127.0.0.1:1", "--move=b=127.0.0.1:1"])
        .fails(2, "share a name or an address");
}

fn a_name_is_used_again_under_old_configurations() {
    for (is_edited_first, is_one_step) in [(false, true), (true, true), (true, false)] {
        let mut cluster = Cluster::start(Spec::default());
        let (old, new) = (cluster.addresses["b"].clone(), new_address());
        // Node a has read the file as it was.
        if is_edited_first {
            cluster.replace_in_config(&old, &new);
        }
        let add = format!("--add=b={new}");
        if is_one_step {
            cluster.rbc("a", &["reconfigure", "--remove=b", &add]).ok();
            cluster.kill(&["b"]);
        } else {
            cluster.rbc("a", &["reconfigure", "--remove=b", "--f=0", "--force"]).ok();
            cluster.kill(&["b"]);
            cluster.rbc("a", &["reconfigure", &add, "--f=1"]).ok();
        }
        cluster.blank("b");
        cluster.serve("b");
        protected_by(&cluster, "b", 2);
        protected_by(&cluster, "a", 2);
        std::net::TcpStream::connect(new).unwrap();
    }
}

fn a_fourth_node_is_added_before_one_is_removed() {
    let spec = Spec { nodes: &["a", "b", "c"], init: &["--f=1"], ..Spec::default() };
    let mut cluster = Cluster::start(spec);
    let writer = Writer::start(cluster.socket("a"), Model::new());
    cluster.add_node("d", &[]);
    assert_eq!(record::features(&cluster), ["spares"]);
    cluster.serve("d");
    protected_by(&cluster, "a", 4);
    writer.advances();
    cluster.rbc("a", &["reconfigure", "--remove=b"]).ok();
    protected_by(&cluster, "a", 3);
    assert!(record::features(&cluster).is_empty());
    assert_eq!((writer.rounds().errors, &cluster.status("a")["f"]), (0, &1.into()));
    writer.finish().check(&mut cluster.client("a"));
}

/// A flush may have reached the silent backup alone.
fn four_nodes_with_f_1_need_three_answers() {
    let spec = Spec { nodes: &["a", "b", "c", "d"], init: &["--f=1"], ..Spec::default() };
    let mut cluster = Cluster::start(spec);
    let model = filled(&cluster);
    cluster.kill(&["a"]);
    cluster.signal("d", Signal::STOP);
    cluster.blank("a");
    cluster.serve("a");
    cluster.reason("a", "too few members");
    cluster.signal("d", Signal::CONT);
    model.check(&mut cluster.client("a"));
}
