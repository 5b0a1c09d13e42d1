//! What stands between a node and its ledger: proxies, passwords, permissions and slow reports.

use std::fs::{self, File};
use std::process::Command;

use rbc_types::BLOCK;
use tonic::codegen::http::Request;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tower::ServiceExt;

use crate::harness::{
    Cluster, Endorsers, Etcd, Need, Ran, Relay, Spec, Suite, block_on, own_address, sh, source,
    succeed,
};

const PASSWORD: &str = "correct-horse";

pub(super) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[];
        a_swallowed_connection_to_an_endorser_or_a_peer_is_made_anew,
        a_disk_image_in_place_of_a_file_for_etcd_gets_a_short_refusal,
    );
    crate::tests!(suite, &[Need::Program("etcd"), Need::Program("etcdctl"), Need::Program("openssl")];
        a_swallowed_connection_to_etcd_is_made_anew,
        a_command_asks_a_slow_ledger_again,
        a_user_logs_in_to_etcd_and_again_when_its_token_is_void,
        a_compaction_that_etcd_refuses_is_shown,
    );
    crate::tests!(suite, &[Need::Root, Need::Program("openssl")]; an_endorser_votes_while_its_report_is_held_up);
}

/// Each of its flushes goes to the ledger.
fn anchored(ledger: &str) -> Spec<'_> {
    Spec { nodes: &["a"], ledger: Some(ledger), ..Spec::default() }
}

fn flushes(cluster: &Cluster) {
    cluster.client("a").write(0, &[1; BLOCK], true).unwrap();
}

fn a_swallowed_connection_to_etcd_is_made_anew() {
    let etcd = Etcd::start(1, false, None);
    let proxy = Relay::to(&etcd.endpoints[0]);
    let cluster = Cluster::start(anchored(&format!("etcd://{}", proxy.address)));
    proxy.swallow();
    flushes(&cluster);
}

fn a_command_asks_a_slow_ledger_again() {
    let etcd = Etcd::start(1, false, None);
    let cluster = Cluster::create(anchored(&etcd.url()));
    let slow = Relay::delayed(&etcd.endpoints[0], std::time::Duration::from_millis(2200));
    cluster.replace_in_config(&etcd.endpoints[0], &slow.address);
    assert!(cluster.rbc("a", &["history"]).ok().contains("created"));
}

fn a_swallowed_connection_to_an_endorser_or_a_peer_is_made_anew() {
    let mut endorsers = Endorsers::new();
    endorsers.start_three(&[]);
    let proxies = [0, 1, 2].map(|nth| Relay::to(endorsers.address(nth)));
    let named = String::from_iter(proxies.iter().map(|it| format!(" --endorser {}", it.address)));
    let url = endorsers.ledger(&format!("init --store file:store --key key --vouch {named}")).ok();
    let mut cluster = Cluster::create(Spec {
        ledger: Some(url.trim()),
        settings: "timeout = 2",
        ..Spec::default()
    });
    let (own, proxy) = (cluster.addresses["b"].clone(), Relay::to(&cluster.addresses["b"]));
    cluster.configure_node("a", |text| text.replace(&own, &proxy.address));
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    proxies.iter().chain([&proxy]).for_each(Relay::swallow);
    flushes(&cluster);
    cluster.protected("a");
}

fn a_user_logs_in_to_etcd_and_again_when_its_token_is_void() {
    let mut etcd = Etcd::start(1, true, None);
    etcd.let_anyone_in();
    etcd.demand_login("pg", PASSWORD);
    let (url, file) = (etcd.url(), etcd.file("password"));
    fs::write(&file, format!("{PASSWORD}\n")).unwrap();
    let options = format!(
        "--etcd-ca {} --etcd-user pg --etcd-password-file {}",
        etcd.file("ca.pem").display(),
        file.display()
    );
    let init = Vec::from_iter(options.split(' '));
    let mut cluster = Cluster::create(Spec { init: &init, ..anchored(&url) });
    cluster.log_steps("a");
    cluster.serve("a");
    flushes(&cluster);
    // A new password voids the user's tokens, even if it is the same.
    let mut change = etcd.control();
    change.args(["--user=root:root", "user", "passwd", "pg", "--interactive=false"]);
    succeed(change.stdin(File::open(&file).unwrap()));
    flushes(&cluster);
    assert_eq!(cluster.times_logged("a", "ledger_lost"), 0);
    let findings = cluster.rbc("a", &["doctor"]).stdout;
    assert!(findings.contains(file.to_str().unwrap()), "{findings}");
    assert!(findings.contains("rbc does not compact it"), "{findings}");
    cluster.stop("a");

    fs::write(&file, format!("in{PASSWORD}")).unwrap();
    cluster.serve_until("a", None);
    cluster.reason("a", "it refuses the user \"pg\"");
    cluster.stop("a");
    assert_eq!(cluster.times_logged("a", PASSWORD), 0);

    cluster.replace_in_config("etcd_ca", "# etcd_ca");
    Ran::of(&mut cluster.on_disk("serve", "a")).fails(2, "only over TLS");
}

/// Runs `test` with the URL of a proxy that refuses a compaction, as a newer etcd does to all but root.
fn without_compaction(etcd: &Etcd, test: impl FnOnce(&str) + Send + 'static) {
    block_on(async {
        let etcd = Endpoint::from_shared(format!("http://{}", etcd.endpoints[0])).unwrap();
        let etcd = etcd.connect_lazy();
        let proxy = tower::service_fn(move |request: Request<tonic::body::Body>| {
            let etcd = etcd.clone();
            async move {
                if request.uri().path().ends_with("/Compact") {
                    let refusal = tonic::Status::permission_denied("etcdserver: permission denied");
                    return Ok(refusal.into_http());
                }
                etcd.oneshot(request).await
            }
        });
        let address = (own_address(), 2400).into();
        let incoming = TcpIncoming::bind(address).unwrap().with_nodelay(Some(true));
        tokio::spawn(Server::builder().serve_with_incoming(proxy, incoming));
        tokio::task::spawn_blocking(move || test(&format!("etcd://{address}"))).await.unwrap();
    });
}

fn a_compaction_that_etcd_refuses_is_shown() {
    let etcd = Etcd::start(1, false, None);
    let doubts = |cluster: &Cluster| cluster.rbc("a", &["doctor"]).stdout.contains("not compacted");
    assert!(!doubts(&Cluster::create(anchored(&etcd.url()))));
    without_compaction(&etcd, move |url| {
        let cluster = Cluster::start(anchored(url));
        assert!(doubts(&cluster));
        let mut client = cluster.client("a");
        (0..1000).for_each(|_| client.flush().unwrap());
        cluster.await_log("a", "not compacted its history (etcdserver: permission denied)", 1);
        cluster.configure("etcd_compact = false");
        assert!(!doubts(&cluster));
    });
}

fn a_disk_image_in_place_of_a_file_for_etcd_gets_a_short_refusal() {
    let cluster = Cluster::create(Spec { nodes: &["a"], ..Spec::default() });
    fs::write(cluster.path("small"), "text").unwrap();
    let settings = ["etcd_ca", "etcd_cert", "etcd_key", "etcd_password_file"];
    cluster.configure("etcd_user = 'pg'");
    settings.iter().for_each(|name| cluster.configure(&format!("{name} = 'small'")));
    for name in settings {
        let [small, image] = ["small", "a.img"].map(|file| format!("{name} = '{file}'"));
        cluster.replace_in_config(&small, &image);
        let ran = cluster.rbc("a", &["authority"]);
        ran.fails(2, "it is over the limit");
        assert!(ran.stderr.len() < 300, "{ran:?}");
        cluster.replace_in_config(&image, &small);
    }
}

fn an_endorser_votes_while_its_report_is_held_up() {
    let mut endorsers = Endorsers::new();
    let measurement =
        succeed(Command::new(source("scripts/make-test-signer")).arg(endorsers.path("signer")));
    let policy = format!(
        "[attestation]\nmeasurements = '{}'\nmin_tcb = 'any'\ntest_root = 'signer/ark.pem'\ntest_signer = 'signer'",
        measurement.trim()
    );
    fs::write(endorsers.path("policy"), policy).unwrap();
    let named = endorsers.start_three(&["--policy", "policy"]);
    // Each has its first report once it answers.
    block_on(async {
        for nth in 0..3 {
            let network = rbc_nimble::GrpcNetwork::default();
            while rbc_nimble::Candidate::at(&network, endorsers.address(nth)).await.is_err() {}
        }
    });
    // Nobody ever writes the next.
    let report = endorsers.path("signer/report.bin");
    fs::remove_file(&report).unwrap();
    sh(&format!("mkfifo {}", report.display()));

    let init = format!("init --store file:store --key key --policy policy {named}");
    endorsers.url = endorsers.ledger(&init).ok().trim().into();
    flushes(&Cluster::start(anchored(&endorsers.url)));
    endorsers.ledger("replace --key key --policy policy").fails(1, "waiting for its report");
}
