//! What is in the host's reach is refused at first, and shown ever after.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use serde_json::json;

use crate::doctor::{PLAIN_SWAP, faking, under};
use crate::harness::network::{MACHINES, address};
use crate::harness::{
    Cluster, Endorsers, Etcd, Need, Network, Ran, Spec, Suite, command_in, program, sh,
};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; init_refuses_what_the_host_can_reach_until_it_is_named);
    crate::tests!(suite, &[Need::Root, Need::Program("unshare")]; status_names_each_exposure_on_any_node);
    crate::tests!(suite, &[Need::Root, Need::Program("ip"), Need::Program("nft"), Need::Program("etcd"), Need::Program("etcdctl"), Need::Program("openssl")];
        an_etcd_that_lets_anyone_in_is_exposed,
    );
    crate::tests!(suite, &[Need::Program("etcd"), Need::Program("etcdctl"), Need::Program("openssl")]; a_volumes_key_makes_nobody_another_user_of_etcd);
}

const IN_MEMORY: &str = "/dev/shm";
/// The build folder, because `/tmp` may be in memory.
const ON_DISK: &str = env!("CARGO_TARGET_TMPDIR");

fn init_refuses_what_the_host_can_reach_until_it_is_named() {
    let store = tempfile::tempdir().unwrap();
    let nimble = Endorsers::over(&format!("file:{}", store.path().display()));
    let init = |parent: &str, ledger: &str, options: &[&str]| {
        let folder = tempfile::tempdir_in(parent).unwrap();
        let name = format!("v{}", fastrand::u32(..));
        let mut init = Command::new(program());
        init.current_dir(&folder).args(["init", &name, "--dir=new", "--ledger", ledger]);
        let ran =
            Ran::of(init.args(["--node=a=127.0.0.1:1", "--node=b=b.invalid:1"]).args(options));
        assert_eq!(fs::read_dir(&folder).unwrap().count() > 0, ran.code == 0, "{ran:?}");
        ran
    };
    init(ON_DISK, "file:ledger", &[]).fails(2, "add --trust-host-with ledger,key");
    init(ON_DISK, "file:ledger", &["--trust-host-with=ledger"]).fails(2, "key: ");
    init(ON_DISK, "etcd://b.invalid:2379", &["--trust-host-with=key"])
        .fails(2, "one of the volume's nodes");
    init(IN_MEMORY, "etcd://c.invalid:2379", &[]).fails(2, "without TLS");
    init(ON_DISK, "file:ledger", &["--trust-host-with", "Key,LEDGER"]).ok();
    init(IN_MEMORY, &nimble.url, &[]).ok();
}

fn status_names_each_exposure_on_any_node() {
    let store = tempfile::tempdir().unwrap();
    let nimble = Endorsers::over(&format!("file:{}", store.path().display()));
    let spec =
        Spec { ledger: Some(&nimble.url), parent: Some(Path::new(ON_DISK)), ..Spec::default() };
    let mut cluster = Cluster::create(spec);
    let (key, memory) = (cluster.key_file(), tempfile::tempdir_in(IN_MEMORY).unwrap());
    let kept = memory.path().join("key");
    fs::copy(&key, &kept).unwrap();
    for node in ["a", "b"] {
        cluster.configure_node(node, |text| {
            text.replace("key_file = ", &format!("key_file = {kept:?}\n#"))
        });
    }
    let attach = |cluster: &Cluster, swaps| {
        Ran::of(&mut under(&faking(cluster, "swaps", swaps), &cluster.on_disk("attach", "a"))).ok()
    };
    let first_line =
        |cluster: &Cluster| cluster.rbc("a", &["status"]).ok().lines().next().unwrap().to_owned();
    cluster.serve("b");
    attach(&cluster, "");
    assert_eq!(cluster.protected("a")["nodes"][0]["exposed"], json!([]));

    cluster.stop("b");
    cluster.environment.remove(&("b", "RBC_CONFIG"));
    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    cluster.serve("b");
    assert_eq!(key.metadata().unwrap().mode() & 0o777, 0o600);
    cluster.detach("a");
    attach(&cluster, PLAIN_SWAP);
    cluster.wait("a", "both show", |it| {
        it["state"] == "protected" && it["exposed"] == json!(["key", "swap"])
    });
    assert!(
        first_line(&cluster).contains("NOT against the host, which can reach its key and swap")
    );
    assert!(first_line(&Cluster::start(Spec::default())).contains("can reach its ledger"));
}

fn an_etcd_that_lets_anyone_in_is_exposed() {
    let network = Network::new();
    let [a, _, ledger] = MACHINES.map(|host| (network.namespace(host), address(host)));
    let mut etcd = Etcd::start(1, true, Some((&ledger.0, &ledger.1)));
    let folder = tempfile::tempdir_in(IN_MEMORY).unwrap();
    ["ca.pem", "client.pem", "client.key"]
        .iter()
        .for_each(|it| drop(fs::copy(etcd.file(it), folder.path().join(it))));
    let url = etcd.url();
    let init = |name: &str| {
        let mut init = command_in(Some(&a.0), program());
        init.current_dir(&folder).args(["init", name, "--dir=.", "--ledger", &url]);
        init.args(["--etcd-ca=ca.pem", "--etcd-cert=client.pem", "--etcd-key=client.key"]);
        Ran::of(init.arg(format!("--node=a={}:7400", a.1)))
    };
    init("guarded").ok();
    etcd.let_anyone_in();
    init("open").fails(2, "takes changes from anyone");

    // The probe connects as itself, and then as a stranger.
    let reset_one_connection = |after: u8| {
        let nft = |command: &str| sh(&format!("ip netns exec {} nft {command}", ledger.0));
        nft(
            "flush ruleset ; add table ip t ; add chain ip t in { type filter hook input priority 0 ; }",
        );
        for verdict in (0..after).map(|_| "accept").chain(["reject with tcp reset"]) {
            nft(&format!(
                "add rule ip t in ip saddr {} tcp flags syn limit rate 1/hour burst 1 packets {verdict}",
                a.1
            ));
        }
    };
    reset_one_connection(0);
    init("unprobed").fails(1, "cannot tell whether the ledger is in the host's reach");
    assert!(!folder.path().join("unprobed.toml").exists());
    reset_one_connection(1);
    init("unrefused").fails(2, "takes changes from anyone");
}

fn a_volumes_key_makes_nobody_another_user_of_etcd() {
    let mut etcd = Etcd::start(1, true, None);
    let files = [("ca", "ca.pem"), ("cert", "client.pem"), ("key", "client.key")];
    let options =
        files.map(|(option, file)| format!("--etcd-{option}={}", etcd.file(file).display()));
    let (url, init) = (etcd.url(), options.each_ref().map(String::as_str));
    let cluster = Cluster::create(Spec { ledger: Some(&url), init: &init, ..Spec::default() });
    let trusted = cluster.rbc("a", &["authority"]).ok();
    etcd.trust(&trusted);

    let keys = crate::harness::record::keys(&cluster);
    let (own, own_key) =
        rbc_transport::ledger_identity(&keys, &format!("rbc-{}", cluster.volume)).unwrap();
    let is_admitted = |certificate: &str, key: &str| {
        fs::write(etcd.file("client.pem"), certificate)
            .and(fs::write(etcd.file("client.key"), key))
            .unwrap();
        etcd.control().args(["get", "x", "--command-timeout=2s"]).output().unwrap().status.success()
    };
    assert!(is_admitted(&own, &own_key));
    let (by_the_authority, key) = rbc_transport::ledger_identity(&keys, "root").unwrap();
    assert!(!is_admitted(&by_the_authority, &key));
    let named = |name: &str| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let signer = Issuer::new(
        named(&format!("rbc-{}", cluster.volume)),
        KeyPair::from_pem(&own_key).unwrap(),
    );
    let by_the_certificate = named("root").signed_by(signer.key(), &signer).unwrap();
    assert!(!is_admitted(&by_the_certificate.pem(), &own_key));
}
