//! The store that a repository's URL names.

use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error, GetOptions, GetResultPayload, ObjectStore, ObjectStoreExt};
use rbc_snapshot::{MAX_LISTED, Objects, SnapshotError};
use rbc_types::root_cause;

use super::clouds;
use super::repo_url::RepoUrl;

/// For a call with all its retries. A folder on a network can hang as well.
const PATIENCE: Duration = Duration::from_secs(150);
/// An error may quote the store's answer.
const MAX_ERROR_CHARACTERS: usize = 600;

pub struct Bucket {
    pub(super) url: RepoUrl,
    store: Box<dyn ObjectStore>,
}

impl Bucket {
    /// With `may_ask_instance`, the credentials may come from the cloud's metadata service.
    pub fn open(url: RepoUrl, may_ask_instance: bool) -> anyhow::Result<Arc<Self>> {
        let store: Box<dyn ObjectStore> = match &url {
            RepoUrl::File(folder) => {
                let store = LocalFileSystem::new_with_prefix(folder).map_err(|it| root_cause(&it));
                Box::new(
                    store
                        .map_err(|why| {
                            anyhow!(
                                "cannot open {url}: {why}; check --repo, and that it is mounted"
                            )
                        })?
                        .with_fsync(true),
                )
            }
            RepoUrl::Cloud(cloud, bucket, folder) => {
                let store = clouds::open(*cloud, bucket, may_ask_instance)?;
                Box::new(PrefixStore::new(store, folder.clone()))
            }
        };
        Ok(Arc::new(Self { url, store }))
    }

    /// The same, and makes a local folder that is missing.
    pub fn create(url: RepoUrl, may_ask_instance: bool) -> anyhow::Result<Arc<Self>> {
        if let RepoUrl::File(folder) = &url {
            let missing = Vec::from_iter(folder.ancestors().take_while(|it| !it.exists()));
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
            let mut parents = missing.into_iter().filter_map(std::path::Path::parent);
            made.and_then(|()| parents.try_for_each(|it| std::fs::File::open(it)?.sync_all()))
                .with_context(|| format!("cannot create {url}"))?;
        }
        Self::open(url, may_ask_instance)
    }

    fn failure(&self, (verb, name): (&str, &str), why: &str) -> SnapshotError {
        let why = why.chars().map(|it| if it.is_control() { ' ' } else { it });
        let why = String::from_iter(why.take(MAX_ERROR_CHARACTERS));
        SnapshotError::Store(format!("cannot {verb} {name} in {}: {why}", self.url))
    }

    /// `None` if the store has no such object.
    async fn attempt<T>(
        &self,
        what: (&str, &str),
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>, SnapshotError> {
        match tokio::time::timeout(PATIENCE, call).await {
            Ok(Ok(output)) => Ok(Some(output)),
            Ok(Err(Error::NotFound { .. })) => Ok(None),
            Ok(Err(error)) => {
                let (all, cause) = (error.to_string(), root_cause(&error));
                let why = if all.contains(&cause) { all } else { format!("{cause} ({all})") };
                Err(self.failure(what, &why))
            }
            Err(_) => Err(self.failure(what, &format!("it has not answered for {PATIENCE:?}"))),
        }
    }
}

#[async_trait]
impl Objects for Bucket {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<(), SnapshotError> {
        let (what, path) = (("write", name), Path::from(name));
        let stored = self.attempt(what, self.store.put(&path, bytes.into())).await?;
        stored.map(drop).ok_or_else(|| self.failure(what, "there is no such bucket; create it"))
    }

    async fn get(&self, name: &str, range: Range<u64>) -> Result<Option<Bytes>, SnapshotError> {
        let (start, most) = (range.start, (range.end - range.start) as usize);
        let read = async {
            let options = GetOptions::new().with_range(Some(range));
            let answer = self.store.get_opts(&name.into(), options).await?;
            let GetResultPayload::Stream(mut body) = answer.payload else {
                return answer.bytes().await;
            };
            // The body might never end.
            let mut bytes = Vec::with_capacity(most);
            while bytes.len() < most
                && let Some(piece) = body.try_next().await?
            {
                bytes.extend_from_slice(&piece[..piece.len().min(most - bytes.len())]);
            }
            Ok(bytes.into())
        };
        let read = self.attempt(("read", name), read).await;
        // A store refuses a range that begins past the end.
        if read.is_err()
            && self.size(name).await.is_ok_and(|size| size.is_some_and(|it| it <= start))
        {
            return Ok(Some(Bytes::new()));
        }
        read
    }

    async fn size(&self, name: &str) -> Result<Option<u64>, SnapshotError> {
        let path = Path::from(name);
        Ok(self.attempt(("find", name), self.store.head(&path)).await?.map(|it| it.size))
    }

    async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, SnapshotError> {
        let (what, mut listed) = (("list", folder), Vec::new());
        let mut objects = self.store.list(Some(&folder.into())).enumerate();
        let mut next = async || objects.next().await.map(|(nth, it)| Ok((nth, it?))).transpose();
        while let Some((nth, object)) = self.attempt(what, next()).await?.flatten() {
            if nth >= MAX_LISTED {
                return Err(self.failure(what, &format!("it has over {MAX_LISTED} objects")));
            }
            // None of rbc's names is longer.
            let name = Some(object.location.to_string()).filter(|name| name.len() <= 128);
            listed.extend(name.map(|name| (name, object.size)));
        }
        Ok(listed)
    }

    async fn delete(&self, name: &str) -> Result<(), SnapshotError> {
        self.attempt(("delete", name), self.store.delete(&name.into())).await.map(drop)
    }

    async fn clear(&self, folder: &str) -> Result<(), SnapshotError> {
        let RepoUrl::File(root) = &self.url else {
            let names = self.list(folder).await?;
            let deletes = Vec::from_iter(names.iter().map(|(name, _)| self.delete(name)));
            return stream::iter(deletes).buffer_unordered(8).try_collect().await;
        };
        // A listing does not show the files that were being written.
        let path = root.join(folder);
        let remove = async {
            match tokio::task::spawn_blocking(move || std::fs::remove_dir_all(path)).await? {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    Err(Error::Generic { store: "file", source: error.into() })
                }
                _ => Ok(()),
            }
        };
        self.attempt(("delete", folder), remove).await.map(drop)
    }
}
