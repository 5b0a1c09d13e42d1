//! A ledger in an object store, by its conditional writes.
//!
//! A label is one object, which holds the latest entry. An append replaces it only if it is still the
//! version that was read. Each write has a random token, so no version recurs, whatever a store
//! makes its versions from, and a writer knows its own write when a repeat of it has been refused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use rbc_types::{Mutex, root_cause};
use tokio::time::{Instant, sleep};

use crate::{Backend, LONGEST_PATIENCE, Ledger, LedgerError, Line, MAX_LABELS, MAX_STORED_BYTES};

const MAGIC: &[u8] = b"rbc ledger\n";
const VERSION: u8 = 1;
const MAX_OBJECT_BYTES: usize = MAX_STORED_BYTES + 64;
/// Labels whose version is remembered. An append to any other begins with a read.
const MAX_REMEMBERED: usize = 16;
const LISTING_PATIENCE: Duration = Duration::from_secs(600);
/// An error may quote the store's answer.
const MAX_ERROR_CHARACTERS: usize = 400;
/// No label begins with a dot.
const TRIAL: &str = ".trial";
/// Providers charge for a write that they refuse, so one that was refused as it should be lasts this long.
const TRIAL_LIFETIME: Duration = Duration::from_secs(4);
const RIVALS: usize = 6;
/// Google takes one write to an object in this time.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);

type Store = Result<Arc<dyn ObjectStore>, String>;
type Token = [u8; 16];

/// A ledger in a bucket. Use it inside a tokio runtime.
pub struct BucketLedger {
    line: Line<Store>,
    seen: Mutex<BTreeMap<String, Arc<Object>>>,
    tried: Mutex<Option<Instant>>,
}

struct Object {
    index: u64,
    token: Token,
    entry: Vec<u8>,
    version: UpdateVersion,
}

impl BucketLedger {
    /// `dial` gives the store, with connections of its own. It need not retry anything.
    pub fn new(dial: impl Fn() -> Store + Send + Sync + 'static) -> Self {
        Self { line: Line::new(dial), seen: Mutex::default(), tried: Mutex::default() }
    }

    async fn call<T, F: Future<Output = Result<T, Error>>>(
        &self,
        at_least: Duration,
        call: impl FnOnce(Arc<dyn ObjectStore>) -> F,
    ) -> Result<Result<T, Error>, LedgerError> {
        let call = |store: Store| async { Ok(call(store.map_err(LedgerError::Refused)?).await) };
        let silence = || Err(LedgerError::Unavailable("the bucket does not answer".into()));
        self.line.call(at_least, call).await.unwrap_or_else(silence)
    }

    async fn read(&self, label: &str) -> Result<Option<Arc<Object>>, LedgerError> {
        let get = |store: Arc<dyn ObjectStore>| async move {
            let found = store.get(&label.into()).await?;
            let (e_tag, version) = (found.meta.e_tag.clone(), found.meta.version.clone());
            let (mut body, mut bytes) = (found.into_stream(), Vec::new());
            while bytes.len() <= MAX_OBJECT_BYTES
                && let Some(piece) = body.try_next().await?
            {
                bytes.extend_from_slice(&piece);
            }
            Ok((bytes, UpdateVersion { e_tag, version }))
        };
        match self.call(Duration::ZERO, get).await? {
            Ok((bytes, version)) => Ok(Some(self.remember(label, Object::decode(bytes, version)?))),
            Err(error @ Error::NotFound { .. }) if !is_bucket_missing(&error) => Ok(None),
            Err(error) => Err(unavailable(&error)),
        }
    }

    /// `None` if the store says that the condition does not hold.
    async fn put(
        &self,
        label: &str,
        bytes: Vec<u8>,
        mode: PutMode,
        at_least: Duration,
    ) -> Result<Option<UpdateVersion>, LedgerError> {
        let put = |store: Arc<dyn ObjectStore>| async move {
            store.put_opts(&label.into(), bytes.into(), mode.into()).await
        };
        match self.call(at_least, put).await? {
            Ok(written) => Ok(Some(written.into())),
            Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => Ok(None),
            Err(error) => Err(unavailable(&error)),
        }
    }

    /// Writes entry `index` in the place of `old`, or of nothing.
    async fn replace(
        &self,
        label: &str,
        old: Option<&Object>,
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        if entry.len() > MAX_STORED_BYTES {
            return Err(LedgerError::Refused("an entry has at most 1 MiB".into()));
        }
        let token = random()?;
        let bytes = [MAGIC, &[VERSION], &index.to_le_bytes(), &token, entry].concat();
        let mode = old.map_or(PutMode::Create, |old| PutMode::Update(old.version.clone()));
        if let Some(version) = self.put(label, bytes, mode, Duration::ZERO).await? {
            self.remember(label, Object { index, token, entry: entry.to_vec(), version });
            return Ok(());
        }
        // A refusal can also be of a repeat (R8), or mean only that another write was under way.
        match self.read(label).await?.map(|now| now.token) {
            Some(now) if now == token => Ok(()),
            now if now == old.map(|old| old.token) => {
                Err(LedgerError::Unavailable("the bucket was busy with another write".into()))
            }
            _ => Err(LedgerError::Conflict),
        }
    }

    async fn extend(
        &self,
        label: &str,
        previous: Option<&[u8]>,
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        let fits = |old: &Arc<Object>| {
            old.index.checked_add(1) == Some(index) && previous.is_none_or(|it| it == old.entry)
        };
        let known = self.seen.lock().get(label).cloned().filter(fits);
        let old = match known {
            Some(known) => known,
            None => self.read(label).await?.filter(fits).ok_or(LedgerError::Conflict)?,
        };
        self.replace(label, Some(&old), entry, index).await
    }

    fn remember(&self, label: &str, object: Object) -> Arc<Object> {
        let (mut seen, object) = (self.seen.lock(), Arc::new(object));
        if seen.len() >= MAX_REMEMBERED && !seen.contains_key(label) {
            seen.clear();
        }
        seen.insert(label.to_owned(), object.clone());
        object
    }

    async fn stage_races(&self, label: &str) -> Result<(), LedgerError> {
        // The connections are new, and a store may make the rivals queue.
        let put = async |mode| self.put(label, random()?.to_vec(), mode, LONGEST_PATIENCE).await;
        let mut mode = PutMode::Create;
        for what in ["create an object", "replace one version of an object"] {
            let race = || join_all((0..RIVALS).map(|_| put(mode.clone())));
            let mut outcomes = race().await;
            if outcomes.iter().all(Result::is_err) {
                sleep(WRITE_INTERVAL).await;
                outcomes = race().await;
            }
            let winners = Vec::from_iter(outcomes.iter().flatten().flatten());
            let [winner, ..] = winners[..] else {
                let error = outcomes.into_iter().find_map(Result::err);
                return Err(error.unwrap_or_else(|| careless(&format!("nobody could {what}"))));
            };
            // A store that limits the rate of writes has turned the rest away unseen.
            if outcomes.iter().any(Result::is_err) {
                sleep(WRITE_INTERVAL).await;
            }
            if winners.len() > 1 || put(mode).await?.is_some() {
                return Err(careless(&format!("two writers could both {what}")));
            }
            let read = self.read(label).await?;
            if read.is_none_or(|read| read.version.e_tag != winner.e_tag) {
                return Err(careless("a read did not show the last write"));
            }
            mode = PutMode::Update(winner.clone());
        }
        Ok(())
    }
}

impl Object {
    /// What is not in this format passes for a first entry, which nothing has signed.
    fn decode(bytes: Vec<u8>, version: UpdateVersion) -> Result<Self, LedgerError> {
        let refuse = |why: String| Err(LedgerError::Refused(format!("the bucket's object {why}")));
        let parts = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first);
        if bytes.len() > MAX_OBJECT_BYTES {
            return refuse("is larger than any entry; choose a prefix that only rbc uses".into());
        } else if let Some((newer, _)) = parts.filter(|(format, _)| **format > VERSION) {
            return refuse(format!("has format version {newer}, which needs a newer rbc"));
        }
        let fields = parts.and_then(|(_, rest)| {
            let (index, rest) = rest.split_first_chunk()?;
            let (token, entry) = rest.split_first_chunk()?;
            Some((u64::from_le_bytes(*index).max(1), *token, entry.to_vec()))
        });
        let (index, token, entry) = fields.unwrap_or((1, Token::default(), bytes));
        Ok(Self { index, token, entry, version })
    }
}

#[async_trait]
impl Ledger for BucketLedger {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.replace(label, None, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.extend(label, None, entry, index).await
    }

    async fn append_after(
        &self,
        label: &str,
        previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        self.extend(label, Some(previous), entry, index).await
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        let object = self.read(label).await?.ok_or(LedgerError::NotFound)?;
        Ok((object.index, object.entry.clone()))
    }

    /// A store checks the right to write before it checks the condition.
    async fn try_append(&self, _: &str) -> Result<(), LedgerError> {
        if self.tried.lock().is_some_and(|at| at.elapsed() < TRIAL_LIFETIME) {
            return Ok(());
        }
        let create = || self.put(TRIAL, Vec::new(), PutMode::Create, Duration::ZERO);
        if create().await?.is_some() && create().await?.is_some() {
            return Err(careless("an object could be created twice"));
        }
        *self.tried.lock() = Some(Instant::now());
        Ok(())
    }
}

#[async_trait]
impl Backend for BucketLedger {
    async fn labels(&self, prefix: &str) -> Result<Vec<String>, LedgerError> {
        let list = |store: Arc<dyn ObjectStore>| {
            let names = store.list(None).map_ok(|object| object.location.to_string());
            names.take(MAX_LABELS + 1).try_collect::<Vec<_>>()
        };
        let mut labels = self.call(LISTING_PATIENCE, list).await?.map_err(|it| unavailable(&it))?;
        if labels.len() > MAX_LABELS {
            return Err(LedgerError::Refused(format!(
                "the bucket has over {MAX_LABELS} objects there"
            )));
        }
        labels.retain(|label| label.starts_with(prefix) && !label.contains('/'));
        Ok(labels)
    }

    async fn try_conditions(&self) -> Result<(), LedgerError> {
        let label = format!("{TRIAL}-{}", hex::encode(random()?));
        let outcome = self.stage_races(&label).await;
        // Nothing else deletes, so the credentials need not allow it.
        let delete = |store: Arc<dyn ObjectStore>| async move { store.delete(&label.into()).await };
        self.call(Duration::ZERO, delete).await.ok();
        outcome
    }
}

fn random() -> Result<Token, LedgerError> {
    let mut token = Token::default();
    getrandom::fill(&mut token).map_err(|error| LedgerError::Unavailable(error.to_string()))?;
    Ok(token)
}

fn careless(what: &str) -> LedgerError {
    LedgerError::Refused(format!(
        "the store does not honour conditional writes: {what}. Two primaries could both win, so use another store"
    ))
}

/// The library reports it as it does a missing object.
fn is_bucket_missing(error: &Error) -> bool {
    let text = error.to_string();
    ["NoSuchBucket", "ContainerNotFound"].iter().any(|code| text.contains(code))
}

fn unavailable(error: &Error) -> LedgerError {
    if is_bucket_missing(error) {
        return LedgerError::Unavailable("there is no such bucket; create it".into());
    }
    let why = root_cause(error);
    // What follows differs with each request.
    let why =
        why.split("<RequestId>").next().unwrap_or_default().chars().take(MAX_ERROR_CHARACTERS);
    let why = String::from_iter(why.map(|it| if it.is_control() { ' ' } else { it }));
    LedgerError::Unavailable(format!("the bucket has failed: {why}"))
}
