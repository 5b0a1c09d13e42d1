//! Ledgers in SeaweedFS and Azurite.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rbc_ledger::{Backend, Ledger, LedgerError};

use crate::harness::http_faults::Server;
use crate::harness::{
    Backing, Cluster, Endorsers, Model, Provider, Ran, Spec, Store, Suite, Writer, block_on,
    eventually, program,
};
use crate::ledgers::{conforms, nimble_conforms, takes_no_append_from_another_life};

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; a_store_that_ignores_conditions_is_refused);
    crate::tests!(suite, Provider::S3.needs(); only_the_configuration_says_whom_to_trust);
    for provider in [Provider::S3, Provider::Azure] {
        for (name, test) in [
            ("conforms", it_conforms as fn(&Store)),
            ("loses_replies_and_no_write", it_loses_replies_and_no_write),
        ] {
            let name = format!("{provider:?}_{name}").to_lowercase();
            suite.add(module_path!(), &name, provider.needs(), move || {
                test(&Store::shared(provider))
            });
        }
        let backing = Backing::Bucket(provider);
        suite.add_on(
            backing,
            crate::rollback::add,
            &["returns::rolledback_while_killed", "f_0_reopens"],
        );
        suite.add_on(backing, crate::outages::add, &["a_crash_of_all"]);
        suite.add_on(backing, crate::takeover::add, &["from_a_paused_primary"]);
        suite.add_on(backing, crate::steps::add, &[]);
        suite.add_on(backing, crate::membership::add, &[]);
    }
}

fn it_conforms(store: &Store) {
    // SeaweedFS makes rivals queue for whole seconds.
    const UNANSWERED: usize = 20;
    let connect = |prefix| Arc::new(store.provider.ledger(&store.address, prefix));
    block_on(async {
        conforms(UNANSWERED, || connect("plain")).await;
        takes_no_append_from_another_life(&*connect("plain")).await;
        connect("plain").try_conditions().await.unwrap();
        assert_eq!(connect("plain").labels("").await.unwrap(), ["v", "v.2", "w"]);
    });
    nimble_conforms(&store.url("nimble"), UNANSWERED, || connect("nimble"));
}

fn it_loses_replies_and_no_write(store: &Store) {
    let (provider, proxy) = (store.provider, Server::lossy(&store.address, 3));
    block_on(async {
        let ledger = provider.ledger(&proxy.address, "lossy");
        ledger.create("v", b"first").await.unwrap();
        for index in 2..20 {
            // Alone, it never meets a conflict but with its own append.
            match ledger.append("v", &[index as u8], index).await {
                Ok(()) | Err(LedgerError::Unavailable(_)) => {}
                Err(error) => panic!("entry {index}: {error}"),
            }
            assert_eq!(ledger.read_latest("v", [0; 16]).await, Ok((index, vec![index as u8])));
        }
    });
    assert!(proxy.faults.load(Ordering::Relaxed) >= 10);

    let endorsers = Endorsers::over(&store.url("volumes"));
    let identity = endorsers.url.split('/').nth(2).unwrap();
    for scheme in [String::new(), format!("nimble://{identity}/")] {
        let (url, proxy) = (scheme + &store.url("volumes"), Server::lossy(&store.address, 8));
        let mut cluster = Cluster::create(Spec {
            ledger: Some(&url),
            init: &["--commit=ledger"],
            ..Spec::default()
        });
        assert!(
            cluster
                .rbc("a", &["doctor"])
                .stdout
                .contains("of rival writes to the bucket, one has won")
        );
        cluster.replace_in_config(&store.address, &proxy.address);
        cluster.rbc("a", &["history"]).fails(2, "not sealed for this volume and this endpoint");
        reseal(&cluster, provider);
        ["b", "a"].iter().for_each(|node| cluster.serve(node));
        let writer = Writer::start(cluster.socket("a"), Model::new());
        eventually("many replies are lost", || {
            (proxy.faults.load(Ordering::Relaxed) > 20).then_some(())
        });
        writer.advances();
        assert_eq!(writer.rounds().errors, 0);
        cluster.kill(&["a", "b"]);
        let model = writer.finish();
        ["b", "a"].iter().for_each(|node| cluster.serve(node));
        model.check(&mut cluster.client("a"));
        assert_eq!(cluster.events("primary").len(), 2);
        assert!(
            cluster.status("a")["exposed"].as_array().unwrap().contains(&"ledger".into())
                != url.starts_with("nimble")
        );
    }
}

fn reseal(cluster: &Cluster, provider: Provider) {
    let text = fs::read_to_string(cluster.config()).unwrap();
    let old = text.lines().find(|line| line.starts_with("bucket_credentials")).unwrap();
    let mut seal = cluster.command("a");
    seal.args(["ledger", "credentials"]).envs(provider.credentials());
    let new =
        eventually("no reply is lost", || Some(Ran::of(&mut seal)).filter(|ran| ran.code == 0));
    cluster.replace_in_config(old, new.stdout.trim());
}

fn init(folder: &tempfile::TempDir, url: &str) -> Command {
    let mut init = Command::new(program());
    init.current_dir(folder).args(["init", "v", "--dir=.", "--ledger", url]);
    init.envs(Provider::S3.credentials());
    init
}

fn a_store_that_ignores_conditions_is_refused() {
    for (ignored, flaw) in
        [("if-none-match", "create an object"), ("if-match", "replace one version")]
    {
        let (store, folder) = (Server::careless(ignored), tempfile::tempdir().unwrap());
        let url = Provider::S3.url(&store.address, "rbc");
        Ran::of(init(&folder, &url).arg("--node=a=127.0.0.1:1"))
            .fails(1, &format!("two writers could both {flaw}"));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
        Endorsers::new()
            .ledger(&format!("init --store {url} --key key --vouch --endorser 127.0.0.1:1"))
            .fails(1, flaw);
    }
}

fn only_the_configuration_says_whom_to_trust() {
    let (store, folder) = (Store::shared(Provider::S3), tempfile::tempdir().unwrap());
    let ((url, authority), decoy) = (store.secure("tls"), Server::careless(""));
    let node = "--node=a=127.0.0.1:1";
    Ran::of(init(&folder, &url).arg(node).env("SSL_CERT_FILE", &authority)).fails(1, "certificate");
    Ran::of(init(&folder, &url).arg(node).env_remove("AWS_SECRET_ACCESS_KEY"))
        .fails(2, "no credentials");
    Ran::of(init(&folder, &url).arg(node).env("AWS_SESSION_TOKEN", "t")).fails(2, "expire");
    Ran::of(
        init(&folder, &store.url("x").replace("backups", "absent"))
            .arg(node)
            .env("AWS_SECRET_ACCESS_KEY", "wrong"),
    )
    .fails(1, "403");
    Ran::of(init(&folder, &store.url("x")).args(["--node=a=192.0.2.1:1", "--trust-host-with=key"]))
        .fails(2, "plain HTTP");

    let option = format!("--bucket-ca={}", authority.display());
    let mut cluster = Cluster::create(Spec {
        nodes: &["a"],
        ledger: Some(&url),
        init: &[&option],
        ..Spec::default()
    });
    assert!(
        !fs::read_to_string(cluster.config()).unwrap().contains(Provider::S3.credentials()[1].1)
    );
    for name in [
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT",
        "HTTPS_PROXY",
        "ALL_PROXY",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
    ] {
        cluster.environment.insert(("a", name), format!("http://{}", decoy.address).into());
    }
    cluster.serve("a");
    Model::new().fill(&mut cluster.client("a"));
    cluster.protected("a");
}
