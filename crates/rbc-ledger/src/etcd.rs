//! A ledger in etcd. A label is the key `rbc/LABEL`, and an entry's index is the key's version.

use std::sync::{Arc, Once};

use async_trait::async_trait;
use tonic::Code;

use crate::etcd_cluster::{Cluster, EtcdTls};
use crate::{Backend, Ledger, LedgerError, MAX_LABELS};

#[allow(unreachable_pub)]
pub(crate) mod api {
    tonic::include_proto!("etcdserverpb");
}

use api::compare::{CompareTarget, TargetUnion};

/// etcd keeps every old value until it is compacted. Each label compacts after this many appends,
/// and leaves this many of the cluster's newest revisions.
const COMPACT_EVERY: u64 = 1000;
/// Keys in one answer to a listing.
const PAGE_KEYS: i64 = 5000;
const NOT_ALONE: &str = "etcd may have other users, or hides some keys from this one, so rbc does not compact it; run it with --auto-compaction-retention and set etcd_compact = false, or it will fill up";

/// A ledger in etcd, under the keys `rbc/LABEL`.
pub struct EtcdLedger {
    cluster: Arc<Cluster>,
    compaction: Compaction,
    has_warned: Arc<Once>,
}

/// The way to an etcd cluster.
pub struct EtcdOptions {
    /// `HOST:PORT` of one or more members.
    pub endpoints: Vec<String>,
    /// Without it, the connection is plain.
    pub tls: Option<EtcdTls>,
    /// Whether rbc may drop the cluster's history.
    pub compaction: Compaction,
}

/// When to compact, which drops the history of every key in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compaction {
    /// Something else must, or etcd fills up.
    Never,
    /// While etcd shows that all of its keys are rbc's.
    IfAlone,
    /// Whatever other keys it has.
    Always,
}

impl EtcdLedger {
    /// Connects when first used. Call it inside a tokio runtime.
    pub fn new(options: EtcdOptions) -> Result<Self, LedgerError> {
        let cluster = Arc::new(Cluster::new(options.endpoints, options.tls)?);
        Ok(Self { cluster, compaction: options.compaction, has_warned: Arc::new(Once::new()) })
    }
}

#[async_trait]
impl Ledger for EtcdLedger {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.put(label, None, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        if index < 2 {
            return Err(LedgerError::Conflict);
        }
        self.put(label, None, entry, index).await
    }

    async fn append_after(
        &self,
        label: &str,
        previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        self.put(label, Some(previous), entry, index).await
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        let range = self.cluster.call(|mut client| async move {
            client.range(api::RangeRequest { key: key(label), ..Default::default() }).await
        });
        let found = range.await?.kvs.pop().ok_or(LedgerError::NotFound)?;
        Ok((found.version.cast_unsigned(), found.value))
    }

    /// No key has this version, but etcd checks the quota and the permission before the condition.
    async fn try_append(&self, label: &str) -> Result<(), LedgerError> {
        match self.put(label, None, &[0], 0).await {
            Err(LedgerError::Conflict) => Ok(()),
            other => other,
        }
    }
}

#[async_trait]
impl Backend for EtcdLedger {
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError> {
        // No label has the byte 0xFF.
        let range_end = [key(prefix), vec![0xFF]].concat();
        let mut page =
            api::RangeRequest { key: key(prefix), range_end, limit: PAGE_KEYS, keys_only: true };
        let (mut labels, mut listed) = (Vec::new(), 0);
        while listed <= MAX_LABELS {
            let request = &page;
            let found =
                self.cluster.call(|mut client| async move { client.range(request.clone()).await });
            let found = found.await?.kvs;
            let Some(last) = found.last().filter(|last| last.key >= page.key) else {
                return Ok(labels);
            };
            page.key = [&last.key[..], &[0]].concat();
            let names = found.iter().filter_map(|found| found.key.strip_prefix(&key("")[..]));
            labels.extend(names.map(|name| String::from_utf8_lossy(name).into_owned()));
            listed += found.len();
        }
        Err(LedgerError::Refused(format!("etcd has over {MAX_LABELS} keys there")))
    }

    /// No history has this revision, but etcd checks the permission first.
    async fn try_compaction(&self) -> Option<String> {
        match self.compaction {
            Compaction::Never => None,
            allowed if may_compact(&self.cluster, allowed).await => {
                compact(&self.cluster, -1).await.err()
            }
            _ => Some(NOT_ALONE.into()),
        }
    }
}

impl EtcdLedger {
    async fn put(
        &self,
        label: &str,
        previous: Option<&[u8]>,
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        let equal = |target: CompareTarget, to| api::Compare {
            target: target.into(),
            key: key(label),
            target_union: Some(to),
        };
        let version = TargetUnion::Version(index.wrapping_sub(1).cast_signed());
        let mut compare = vec![equal(CompareTarget::Version, version)];
        compare.extend(
            previous.map(|entry| equal(CompareTarget::Value, TargetUnion::Value(entry.to_vec()))),
        );
        let put = api::request_op::Request::RequestPut(api::PutRequest {
            key: key(label),
            value: entry.to_vec(),
        });
        let transaction =
            &api::TxnRequest { compare, success: vec![api::RequestOp { request: Some(put) }] };
        let response = self
            .cluster
            .call(|mut client| async move { client.txn(transaction.clone()).await })
            .await?;
        if !response.succeeded {
            return Err(LedgerError::Conflict);
        }
        if self.compaction != Compaction::Never && index.is_multiple_of(COMPACT_EVERY) {
            self.compact(response.header.map_or(0, |header| header.revision));
        }
        Ok(())
    }

    /// If it fails, the next one makes up for it.
    fn compact(&self, newest: i64) {
        let (cluster, compaction) = (self.cluster.clone(), self.compaction);
        let has_warned = self.has_warned.clone();
        tokio::spawn(async move {
            if !may_compact(&cluster, compaction).await {
                return has_warned.call_once(|| tracing::warn!("{NOT_ALONE}"));
            }
            let revision = newest.saturating_sub(COMPACT_EVERY.cast_signed());
            if let Err(problem) = compact(&cluster, revision).await {
                tracing::warn!(event = "compaction_failed", "{problem}");
            }
        });
    }
}

async fn compact(cluster: &Cluster, revision: i64) -> Result<(), String> {
    let request = api::CompactionRequest { revision };
    match cluster.call_one(|mut client| async move { client.compact(request).await }).await {
        // Being out of range means that someone has compacted further.
        Err(status) if status.code() != Code::OutOfRange => Err(format!(
            "etcd has not compacted its history ({}), and fills up if that goes on; give rbc's user the role root, or run etcd with --auto-compaction-retention and set etcd_compact = false",
            status.message()
        )),
        _ => Ok(()),
    }
}

async fn may_compact(cluster: &Cluster, compaction: Compaction) -> bool {
    match compaction {
        Compaction::Never => false,
        Compaction::IfAlone => is_alone(cluster).await,
        Compaction::Always => true,
    }
}

/// Whether etcd shows that it has no key before `rbc/`, and none after those that begin so.
async fn is_alone(cluster: &Cluster) -> bool {
    // As an end, a zero byte stands for no end.
    for (key, range_end) in [(vec![0], key("")), (b"rbc0".to_vec(), vec![0])] {
        let range = &api::RangeRequest { key, range_end, limit: 1, keys_only: true };
        let found = cluster.call_one(|mut client| async move { client.range(range.clone()).await });
        if !found.await.is_ok_and(|found| found.kvs.is_empty()) {
            return false;
        }
    }
    true
}

fn key(label: &str) -> Vec<u8> {
    format!("rbc/{label}").into_bytes()
}
