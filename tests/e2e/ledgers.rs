//! One conformance suite for every ledger back end, and volumes on etcd.

use std::fs::{self, File};
use std::sync::Arc;

use futures::future::join_all;
use rbc_ledger::{Backend, EtcdLedger, EtcdOptions, EtcdTls, FileLedger, Ledger, LedgerError};
use rbc_nimble::{Client, Coordinator, GrpcNetwork};

use crate::harness::{
    Cluster, Endorsers, Etcd, Model, Mount, Need, Spec, Suite, Writer, block_on, eventually, sh,
    succeed,
};

const NONCE: [u8; 16] = [0; 16];
const ETCD: [Need; 3] = [Need::Program("etcd"), Need::Program("etcdctl"), Need::Program("openssl")];

pub(crate) fn add(suite: &mut Suite) {
    crate::tests!(suite, &[]; file_conforms, nimble_over_a_file_conforms);
    crate::tests!(suite, &[Need::Loop]; file_keeps_each_append_through_a_power_cut);
    crate::tests!(suite, &ETCD; etcd_conforms, nimble_over_etcd_conforms, etcd_over_tls_conforms_and_needs_the_certificate, a_volume_outlives_etcds_leader);
}

/// `connect` makes a client that shares nothing with the others. In a race, this many calls in a
/// row may go `unanswered`.
pub(crate) async fn conforms(unanswered: usize, connect: impl Fn() -> Arc<dyn Ledger>) {
    let ledger = connect();
    assert_eq!(ledger.read_latest("v", NONCE).await, Err(LedgerError::NotFound));
    for index in [0, 1, 2] {
        assert!(ledger.append("v", b"early", index).await.is_err());
    }
    let creations = join_all((0..4).map(|nth| {
        let ledger = connect();
        async move { wins(&*ledger, &[nth], 1, unanswered).await }
    }))
    .await;
    assert_eq!(creations.iter().filter(|won| **won).count(), 1);
    let winner = creations.iter().position(|won| *won).unwrap() as u8;
    for index in [0, 1, 3, u64::MAX] {
        assert_eq!(ledger.append("v", b"misplaced", index).await, Err(LedgerError::Conflict));
    }
    assert_eq!(ledger.read_latest("v", NONCE).await, Ok((1, vec![winner])));

    let large: Vec<u8> = (0..=255).cycle().take(rbc_ledger::MAX_ENTRY_BYTES).collect();
    ledger.create("v.2", &[]).await.unwrap();
    ledger.append("v.2", &large, 2).await.unwrap();
    assert!(ledger.read_latest("v.2", NONCE).await == Ok((2, large)));

    // Rivals each add their own number many times. An append that is lost or won twice would show.
    // The stores that leave calls unanswered keep rivals waiting for seconds.
    let rounds = if unanswered > 0 { crate::harness::scale(8, 25) as usize } else { 25 };
    let rival = async |nth: u8, ledger: Arc<dyn Ledger>| {
        let mut won = 0;
        while won < rounds {
            let (index, mut entry) = ledger.read_latest("v", NONCE).await.unwrap();
            entry.push(nth);
            won += usize::from(wins(&*ledger, &entry, index + 1, unanswered).await);
            assert!(ledger.read_latest("v", NONCE).await.unwrap().0 > index);
        }
    };
    join_all((0..4).map(|nth| rival(nth, connect()))).await;
    let (index, entry) = ledger.read_latest("v", NONCE).await.unwrap();
    assert_eq!(
        (index, [0, 1, 2, 3].map(|nth| entry[1..].iter().filter(|byte| **byte == nth).count())),
        (4 * rounds as u64 + 1, [rounds; 4])
    );
}

/// Races for one index of "v", whose entries each extend the one before.
///
/// Only after a call with no answer does a read decide who has won (R8).
async fn wins(ledger: &dyn Ledger, entry: &[u8], index: u64, unanswered: usize) -> bool {
    let mut unknown = 0;
    loop {
        let outcome = match index {
            1 => ledger.create("v", entry).await,
            _ => ledger.append("v", entry, index).await,
        };
        match outcome {
            Ok(()) => return true,
            Err(LedgerError::Conflict) if unknown > 0 => {
                return ledger.read_latest("v", NONCE).await.unwrap().1.starts_with(entry);
            }
            Err(LedgerError::Conflict) => return false,
            Err(LedgerError::Unavailable(_)) if unknown < unanswered => unknown += 1,
            Err(error) => panic!("entry {index}: {error}"),
        }
    }
}

/// A store can be emptied or restored, and then gives an index out again.
pub(crate) async fn takes_no_append_from_another_life(store: &dyn Ledger) {
    store.create("w", b"new life").await.unwrap();
    assert_eq!(store.append_after("w", b"old life", b"late", 2).await, Err(LedgerError::Conflict));
    assert_eq!(store.append_after("w", b"new life", b"far", 3).await, Err(LedgerError::Conflict));
    store.append_after("w", b"new life", b"next", 2).await.unwrap();
    assert_eq!(store.read_latest("w", NONCE).await, Ok((2, b"next".to_vec())));
}

fn file_conforms() {
    let folder = tempfile::tempdir().unwrap();
    block_on(conforms(0, || Arc::new(FileLedger::new(folder.path().join("new/ledger")))));
    block_on(takes_no_append_from_another_life(&FileLedger::new(folder.path().into())));
    assert!(
        fs::read_dir(folder.path().join("new/ledger/v")).unwrap().count() <= 5,
        "old entries pile up"
    );
}

fn file_keeps_each_append_through_a_power_cut() {
    let folder = tempfile::tempdir().unwrap();
    let [disk, cut] = ["disk", "cut"].map(|name| folder.path().join(name));
    File::create(&disk).unwrap().set_len(16 << 20).unwrap();
    sh(&format!("mkfs.ext4 -q {}", disk.display()));
    let mount = Mount::new(&disk, folder.path().join("live"));
    let ledger = FileLedger::new(mount.0.join("deep/ledger"));
    for index in 1..=4 {
        let entry = vec![index as u8; 5000];
        block_on(if index == 1 {
            ledger.create("v", &entry)
        } else {
            ledger.append("v", &entry, index)
        })
        .unwrap();
        // The image has only what the mounted file system has written out.
        fs::copy(&disk, &cut).unwrap();
        let after = Mount::new(&cut, folder.path().join("after"));
        assert!(
            block_on(FileLedger::new(after.0.join("deep/ledger")).read_latest("v", NONCE))
                == Ok((index, entry))
        );
    }
}

fn connect(etcd: &Etcd, tls: Option<EtcdTls>) -> Arc<dyn Backend> {
    Arc::new(
        EtcdLedger::new(EtcdOptions {
            endpoints: etcd.endpoints.clone(),
            tls,
            compaction: rbc_ledger::Compaction::Always,
        })
        .unwrap(),
    )
}

pub(crate) fn nimble_conforms(
    store_url: &str,
    unanswered: usize,
    store: impl Fn() -> Arc<dyn Backend>,
) {
    let endorsers = Endorsers::over(store_url);
    let identity = hex::FromHex::from_hex(endorsers.url.split('/').nth(2).unwrap()).unwrap();
    block_on(async {
        conforms(unanswered, || {
            let coordinator = Coordinator::new(identity, store(), Arc::new(GrpcNetwork::default()));
            Arc::new(Client::new(identity, &[1; 32], Arc::new(coordinator)))
        })
        .await;
        let coordinator = Coordinator::new(identity, store(), Arc::new(GrpcNetwork::default()));
        let client = Client::new(identity, &[1; 32], Arc::new(coordinator));
        let oversized = client.update("x", &vec![0; rbc_ledger::MAX_ENTRY_BYTES + 1], 1).await;
        assert!(matches!(oversized, Err(LedgerError::Refused(_))), "{oversized:?}");
        assert_eq!(store().labels("nimble-ledger-").await.unwrap().len(), 2);
    });
}

fn nimble_over_a_file_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("file:{}", folder.path().display());
    nimble_conforms(&url, 0, || Arc::new(FileLedger::new(folder.path().into())));
}

fn nimble_over_etcd_conforms() {
    let etcd = Etcd::start(1, false, None);
    nimble_conforms(&etcd.url(), 0, || connect(&etcd, None));
}

fn etcd_conforms() {
    let etcd = Etcd::start(1, false, None);
    let has_revision = |revision: u64| {
        etcd.control()
            .args(["get", "rbc/v", &format!("--rev={revision}")])
            .output()
            .unwrap()
            .status
            .success()
    };
    block_on(async {
        conforms(0, || connect(&etcd, None)).await;
        assert!(has_revision(90));
        let ledger = connect(&etcd, None);
        takes_no_append_from_another_life(&*ledger).await;
        for index in 102..=2010 {
            ledger.append("v", b"entry", index).await.unwrap();
        }
    });
    eventually("old entries are compacted", || (!has_revision(900)).then_some(()));
    assert!(has_revision(1500));
}

fn etcd_over_tls_conforms_and_needs_the_certificate() {
    let etcd = Etcd::start(3, true, None);
    let read = |name| fs::read(etcd.file(name)).unwrap();
    let tls = |certified: bool| {
        Some(EtcdTls {
            authority: read("ca.pem"),
            client: certified.then(|| (read("client.pem"), read("client.key"))),
            login: None,
        })
    };
    block_on(async {
        conforms(0, || connect(&etcd, tls(true))).await;
        assert!(matches!(
            connect(&etcd, tls(false)).read_latest("v", NONCE).await,
            Err(LedgerError::Unavailable(_))
        ));
    });
}

fn a_volume_outlives_etcds_leader() {
    let mut etcd = Etcd::start(3, true, None);
    let options = [("ca", "ca.pem"), ("cert", "client.pem"), ("key", "client.key")]
        .map(|(flag, name)| format!("--etcd-{flag}={}", etcd.file(name).display()));
    let init = [&options[0], &options[1], &options[2], "--commit=ledger"];
    let mut cluster =
        Cluster::start(Spec { ledger: Some(&etcd.url()), init: &init, ..Spec::default() });
    assert!(
        succeed(etcd.control().args(["get", "--keys-only", "--prefix", "rbc/"]))
            .contains(&cluster.volume)
    );
    let writer = Writer::start(cluster.socket("a"), Model::new());
    writer.advances();
    etcd.kill_leader();
    writer.advances();
    assert_eq!(writer.rounds().errors, 0);

    cluster.kill(&["a", "b"]);
    ["b", "a"].iter().for_each(|node| cluster.serve(node));
    cluster.protected("a");
    let model = writer.finish();
    // Without a quorum, reads go on and status says why flushes do not.
    etcd.kill_leader();
    cluster.wait("a", "the ledger is missed", |status| status["ledger_error"].is_string());
    model.check(&mut cluster.client("a"));
    cluster.stop("a");
}
