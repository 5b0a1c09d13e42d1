//! Reading and pruning a repository, which needs a key and no node.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use rbc_crypto::{Keys, VolumeKey};
use rbc_daemon::SystemRuntime;
use rbc_recovery::Snapshots;
use rbc_snapshot::{Catalog, Name, Pruned, Repository, Retention, Snapshot, SnapshotError};

use super::bucket::Bucket;
use crate::access::Access;
use crate::config::Config;
use crate::error::{CommandError, usage};
use crate::{key, key_file};

const MIN_ID_DIGITS: usize = 8;
const PRUNE_ATTEMPTS: usize = 8;
const WITHOUT_PROOF: &str =
    "to see what it has without that proof, use `rbc snapshot list --source-key FILE`";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Which {
    Latest,
    /// An ID, or its first digits.
    Id(String),
}

/// A store, and what opens it.
pub struct Library {
    pub(super) bucket: Arc<Bucket>,
    key: VolumeKey,
    /// That of the volume which the snapshots are of.
    config: Option<Config>,
}

impl FromStr for Which {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase() {
            text if text == "latest" => Ok(Self::Latest),
            id if (MIN_ID_DIGITS..=32).contains(&id.len())
                && id.bytes().all(|it| it.is_ascii_hexdigit()) =>
            {
                Ok(Self::Id(id))
            }
            _ => Err(format!(
                "write `latest`, or at least {MIN_ID_DIGITS} digits of an ID from `rbc snapshot list`"
            )),
        }
    }
}

impl fmt::Display for Which {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if let Self::Id(id) = self { id } else { "latest" })
    }
}

impl Library {
    /// The key is from `key_file`, where `-` is standard input, or else as `config` says.
    pub fn open(
        bucket: Arc<Bucket>,
        key_file: Option<&Path>,
        config: Option<Config>,
    ) -> anyhow::Result<Self> {
        let key = match (key_file, &config) {
            (Some(file), _) => read_key(file)?,
            (None, Some(config)) => key::require(config)?.key,
            (None, None) => return Err(usage("there is no key; name its file with --source-key")),
        };
        if let Some(config) = config.as_ref().filter(|it| it.pin().open(key.clone()).is_none()) {
            return Err(usage(format!(
                "--source-key is the wrong key for volume {:?}",
                config.name
            )));
        }
        Ok(Self { bucket, key, config })
    }

    fn repository(&self, keys: Keys) -> Repository {
        Repository::new(self.bucket.clone(), keys.into(), SystemRuntime::current())
    }

    /// That of the configuration's volume, checked against its ledger. Without a configuration, those
    /// of all volumes that have this key.
    pub async fn catalogs(&self) -> anyhow::Result<Vec<(Repository, Catalog)>> {
        if let Some(config) = &self.config {
            let (repository, catalog, _) = self.proved(config).await?;
            return Ok(vec![(repository, catalog)]);
        }
        let names = Name::list(&*self.bucket, None).await?;
        let mut catalogs = Vec::new();
        for volume in BTreeSet::from_iter(names.iter().map(|name| name.volume)) {
            let repository = self.repository(self.key.derive(volume));
            let catalog = repository.catalog(None).await?;
            let is_foreign = |it: &(_, _)| matches!(it.1, SnapshotError::WrongKey(_));
            if !(catalog.snapshots.is_empty() && catalog.unreadable.iter().any(is_foreign)) {
                catalogs.push((repository, catalog));
            }
        }
        if catalogs.is_empty() && !names.is_empty() {
            return Err(usage(SnapshotError::WrongKey(self.bucket.url.to_string())));
        }
        Ok(catalogs)
    }

    async fn proved(&self, config: &Config) -> anyhow::Result<(Repository, Catalog, Snapshots)> {
        let keys = || self.key.derive(config.pin().volume);
        let register = Access::read(config)?.register(keys().into()).await.with_context(|| {
            format!("only the ledger can say which snapshot is the newest; {WITHOUT_PROOF}")
        })?;
        let (repository, mut record) = (self.repository(keys()), register.record());
        loop {
            let ledger = record.snapshots.clone();
            let error = match repository.catalog(Some((&ledger, self.bucket.url.place()))).await {
                Ok(catalog) => return Ok((repository, catalog, ledger)),
                Err(error) => error,
            };
            // A later snapshot may have come meanwhile, and that one been pruned.
            record = register.refresh().await?;
            if record.snapshots.repositories == ledger.repositories {
                return Err(match error {
                    SnapshotError::Hidden(_) => {
                        CommandError::Unproved(format!("{error}; {WITHOUT_PROOF}")).into()
                    }
                    SnapshotError::Store(_) => error.into(),
                    _ => anyhow!("{error}; {WITHOUT_PROOF}"),
                });
            }
        }
    }

    pub async fn find(&self, which: &Which) -> anyhow::Result<(Repository, Snapshot)> {
        let url = &self.bucket.url;
        let Which::Id(id) = which else {
            let config = self.config.as_ref().ok_or_else(|| {
                usage("only the source volume's ledger can prove which snapshot is the latest; add --source-config FILE, or name an ID from `rbc snapshot list`")
            })?;
            let (repository, mut catalog, _) = self.proved(config).await?;
            // It has the ledger's, and numbers only rise, so the last is that or newer.
            let latest =
                catalog.snapshots.pop().with_context(|| format!("{url} has no snapshot"))?;
            return catalog.proved.map(|_| (repository, latest)).ok_or_else(|| {
                let why = "the ledger knows of none of these snapshots, so it cannot prove which is the latest; name an ID from `rbc snapshot list`";
                CommandError::Unproved(why.into()).into()
            });
        };
        let names =
            Name::list(&*self.bucket, self.config.as_ref().map(|it| it.pin().volume)).await?;
        let name = only(names.into_iter(), id).with_context(|| format!("in {url}"))?;
        let repository = self.repository(self.key.derive(name.volume));
        let snapshot = repository.snapshot(name).await.map_err(|error| match error {
            SnapshotError::WrongKey(_) => usage(error),
            error => error.into(),
        })?;
        Ok((repository, snapshot))
    }

    /// Removes what `retention` does not keep, if there is one, and the snapshots that are `named`.
    pub async fn prune(
        &self,
        retention: Option<Retention>,
        named: &[Which],
        is_dry_run: bool,
    ) -> anyhow::Result<Pruned> {
        // What another prune removes looks like damage, but not twice in the same place.
        let (mut last, mut found) = (None, BTreeSet::new());
        for _ in 0..PRUNE_ATTEMPTS {
            match self.try_pruning(retention, named, &mut found, is_dry_run).await? {
                Err(error @ (SnapshotError::Damaged(_) | SnapshotError::WrongKey(_)))
                    if Some(&error) == last.as_ref() =>
                {
                    bail!(
                        "{error}; see `rbc snapshot verify`, and name each damaged snapshot with --remove"
                    );
                }
                Err(
                    error @ (SnapshotError::Damaged(_)
                    | SnapshotError::WrongKey(_)
                    | SnapshotError::Gone(_)),
                ) => last = Some(error),
                pruned => return Ok(pruned?),
            }
        }
        bail!(
            "the repository keeps changing, or has much damage; see `rbc snapshot verify`, and run this again"
        )
    }

    /// `found` gathers what it has set out to remove, since an attempt can fail after it has.
    async fn try_pruning(
        &self,
        retention: Option<Retention>,
        named: &[Which],
        found: &mut BTreeSet<Name>,
        is_dry_run: bool,
    ) -> anyhow::Result<Result<Pruned, SnapshotError>> {
        let config = self.config.as_ref().context("pruning needs the volume's configuration")?;
        let (repository, catalog, ledger) = self.proved(config).await?;
        let mut unwanted = retention.map(|it| it.unwanted(&catalog.snapshots)).unwrap_or_default();
        unwanted.retain(|name| !catalog.must_keep(*name));
        let listed = BTreeSet::from_iter(catalog.names());
        for which in named {
            let name = only(listed.union(found).copied(), &which.to_string());
            if *which == Which::Latest || name.as_ref().is_ok_and(|it| catalog.must_keep(*it)) {
                bail!(
                    "nothing was removed, because the newest snapshot always stays; take another first"
                );
            }
            unwanted.insert(name?);
        }
        if is_dry_run {
            return Ok(Ok(Pruned { removed: Vec::from_iter(unwanted), freed_bytes: 0 }));
        }
        found.extend(&unwanted);
        let pruned = repository.prune(&ledger, &catalog, &unwanted).await;
        let earlier = found.difference(&listed).copied();
        Ok(pruned.map(|it| Pruned { removed: Vec::from_iter(earlier.chain(it.removed)), ..it }))
    }
}

/// The one of `names` whose ID begins with `digits`.
fn only(names: impl Iterator<Item = Name>, digits: &str) -> anyhow::Result<Name> {
    match Vec::from_iter(names.filter(|name| name.id.to_string().starts_with(digits)))[..] {
        [name] => Ok(name),
        [] => bail!("there is no snapshot {digits}; see `rbc snapshot list`"),
        _ => bail!("several snapshots begin with {digits}; see `rbc snapshot list`"),
    }
}

fn read_key(file: &Path) -> anyhow::Result<VolumeKey> {
    let text = if file == Path::new("-") {
        key_file::read_output(std::io::stdin())
    } else {
        key_file::check_file_name("--source-key", file)?;
        key_file::read(file)
    };
    let text = text.map_err(|it| usage(format!("cannot read the key {}: {it}", file.display())))?;
    key_file::parse(&text).ok_or_else(|| {
        usage("the key from --source-key is not 64 hex digits, nor 32 bytes in base64")
    })
}
