//! A ledger in etcd. A label is the key `rbc/LABEL`, and an entry's index is the key's version.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::{Backend, Ledger, LedgerError};

#[allow(unreachable_pub)]
mod api {
    tonic::include_proto!("etcdserverpb");
}

use api::compare::{CompareTarget, TargetUnion};
use api::kv_client::KvClient;

/// How long one endpoint gets to answer.
const TIMEOUT: Duration = Duration::from_secs(2);
/// etcd keeps every old value until it is compacted. Each label compacts after this many appends,
/// and leaves this many of the cluster's newest revisions.
const COMPACT_EVERY: u64 = 1000;
/// Keys in one answer to a listing.
const PAGE_KEYS: i64 = 5000;

/// A ledger in etcd, under the keys `rbc/LABEL`.
pub struct EtcdLedger {
    endpoints: Vec<(String, KvClient<Channel>)>,
    /// Counts failures. The endpoint in use is this modulo their number.
    failures: AtomicUsize,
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

/// PEM text.
pub struct EtcdTls {
    /// The certificate that has signed the members'.
    pub authority: Vec<u8>,
    /// The client's certificate and private key.
    pub client: Option<(Vec<u8>, Vec<u8>)>,
}

impl EtcdLedger {
    /// Connects when first used. Call it inside a tokio runtime.
    pub fn new(options: EtcdOptions) -> Result<Self, LedgerError> {
        let tls = options.tls.map(|tls| {
            let config =
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(tls.authority));
            tls.client.into_iter().fold(config, |config, (certificate, key)| {
                config.identity(Identity::from_pem(certificate, key))
            })
        });
        let connect = |address: &str| {
            let endpoint = match &tls {
                Some(tls) => {
                    Endpoint::from_shared(format!("https://{address}"))?.tls_config(tls.clone())?
                }
                None => Endpoint::from_shared(format!("http://{address}"))?,
            };
            let endpoint = endpoint
                .connect_timeout(TIMEOUT)
                .tcp_keepalive(Some(TIMEOUT))
                .tcp_keepalive_interval(Some(TIMEOUT));
            Ok::<_, tonic::transport::Error>(KvClient::new(endpoint.connect_lazy()))
        };
        let endpoints = options.endpoints.into_iter().map(|address| match connect(&address) {
            Ok(client) => Ok((address, client)),
            Err(error) => Err(unavailable(&address, &error)),
        });
        let endpoints: Vec<_> = endpoints.collect::<Result<_, _>>()?;
        if endpoints.is_empty() {
            return Err(LedgerError::Unavailable("no etcd endpoint is given".into()));
        }
        let (compaction, has_warned) = (options.compaction, Arc::new(Once::new()));
        Ok(Self { endpoints, failures: AtomicUsize::new(0), compaction, has_warned })
    }

    /// Tries each endpoint once. A conditional put can be repeated, since at most one try succeeds.
    async fn call<T, F>(&self, request: impl Fn(KvClient<Channel>) -> F) -> Result<T, LedgerError>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        let mut errors = Vec::new();
        let first = self.failures.load(Ordering::Relaxed);
        for attempt in first..first + self.endpoints.len() {
            let (address, client) = &self.endpoints[attempt % self.endpoints.len()];
            match tokio::time::timeout(TIMEOUT, request(client.clone())).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => errors.push(unavailable(address, &status).to_string()),
                Err(_) => errors.push(format!("etcd at {address}: no answer")),
            }
            self.failures.store(attempt + 1, Ordering::Relaxed);
        }
        errors.sort();
        Err(LedgerError::Unavailable(errors.join("; ")))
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
        let range = self.call(|mut client| async move {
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
        let mut labels = Vec::new();
        loop {
            let request = &page;
            let found = self.call(|mut client| async move { client.range(request.clone()).await });
            let found = found.await?.kvs;
            let Some(last) = found.last().filter(|last| last.key >= page.key) else {
                return Ok(labels);
            };
            page.key = [&last.key[..], &[0]].concat();
            let names = found.iter().filter_map(|found| found.key.strip_prefix(&key("")[..]));
            labels.extend(names.map(|name| String::from_utf8_lossy(name).into_owned()));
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
        let response =
            self.call(|mut client| async move { client.txn(transaction.clone()).await }).await?;
        if !response.succeeded {
            return Err(LedgerError::Conflict);
        }
        if self.compaction != Compaction::Never && index.is_multiple_of(COMPACT_EVERY) {
            self.compact(response.header.map_or(0, |header| header.revision));
        }
        Ok(())
    }

    /// It fails if someone has compacted further, and otherwise the next one makes up for it.
    fn compact(&self, newest: i64) {
        let in_use = self.failures.load(Ordering::Relaxed) % self.endpoints.len();
        let mut client = self.endpoints[in_use].1.clone();
        let (compaction, has_warned) = (self.compaction, self.has_warned.clone());
        tokio::spawn(tokio::time::timeout(TIMEOUT, async move {
            if compaction == Compaction::Always || is_alone(&mut client).await {
                let revision = newest.saturating_sub(COMPACT_EVERY.cast_signed());
                client.compact(api::CompactionRequest { revision }).await.ok();
            } else {
                has_warned.call_once(|| tracing::warn!(
                    "etcd may have other users, so rbc does not compact it; run it with --auto-compaction-retention, or it will fill up"
                ));
            }
        }));
    }
}

/// Whether etcd shows that it has no key before `rbc/`, and none after those that begin so.
async fn is_alone(client: &mut KvClient<Channel>) -> bool {
    // As an end, a zero byte stands for no end.
    for (key, range_end) in [(vec![0], key("")), (b"rbc0".to_vec(), vec![0])] {
        let found = client.range(api::RangeRequest { key, range_end, limit: 1, keys_only: true });
        if !found.await.is_ok_and(|found| found.into_inner().kvs.is_empty()) {
            return false;
        }
    }
    true
}

fn key(label: &str) -> Vec<u8> {
    format!("rbc/{label}").into_bytes()
}

fn unavailable(address: &str, error: &dyn std::error::Error) -> LedgerError {
    LedgerError::Unavailable(format!("etcd at {address}: {}", rbc_types::root_cause(error)))
}
