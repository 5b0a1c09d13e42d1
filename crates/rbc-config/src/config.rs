//! A volume's configuration file.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rbc_attest::Source;
use rbc_daemon::Engine;
use rbc_node::Settings;
use rbc_recovery::{NodeEntry, Record};
use rbc_store::Options;
use rbc_transport::KeyPin;
use rbc_types::{Digest, SectorSize, VolumeId};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::de::DeTable;

use crate::error::usage;
use crate::ledger_files::LedgerFiles;
use crate::memory::auto_cache_bytes;
use crate::names::{check_distinct, parse_address, parse_name, same_name};
use crate::places::{installed_configurations, only_configuration, searched_in_words};
use crate::policy::AttestationConfig;
use crate::text::{beside, from_toml, read_text};
use crate::units::{parse_rate, parse_seconds, parse_sector_size};
use crate::url::{BackendUrl, LedgerUrl};

/// `docs/reference/configuration.md` describes each key.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(deserialize_with = "name")]
    pub name: String,
    id: VolumeId,
    authority: Digest,
    #[serde(default, deserialize_with = "sector_size")]
    sector_size: SectorSize,
    #[serde(default, deserialize_with = "link")]
    pub(crate) link: Option<String>,
    pub(crate) key_file: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) key_command: Option<String>,
    #[serde(deserialize_with = "ledger_url")]
    pub(crate) ledger: LedgerUrl,
    pub(crate) bucket_ca: Option<PathBuf>,
    pub(crate) bucket_credentials: Option<String>,
    pub(crate) etcd_ca: Option<PathBuf>,
    pub(crate) etcd_cert: Option<PathBuf>,
    pub(crate) etcd_key: Option<PathBuf>,
    pub(crate) etcd_user: Option<String>,
    pub(crate) etcd_password_file: Option<PathBuf>,
    pub(crate) etcd_compact: Option<bool>,
    pub(crate) nodes: BTreeMap<String, String>,
    #[serde(default)]
    disks: BTreeMap<String, PathBuf>,
    pub(crate) listen: Option<String>,
    pub(crate) metrics: Option<String>,
    #[serde(default, deserialize_with = "any_case")]
    on_backup_loss: OnBackupLoss,
    #[serde(default, deserialize_with = "any_case")]
    failover: Failover,
    #[serde(default, deserialize_with = "timeout")]
    timeout: Option<Duration>,
    /// `None` is "auto".
    #[serde(default, deserialize_with = "cache")]
    cache: Option<u64>,
    #[serde(default, deserialize_with = "size::<{ 4 << 20 }, _>")]
    buffer: Option<u64>,
    #[serde(default, deserialize_with = "size::<0, _>")]
    scrub_rate: Option<u64>,
    #[serde(default, deserialize_with = "scrub_interval")]
    scrub_interval: Option<Duration>,
    #[serde(default, deserialize_with = "size::<0, _>")]
    catch_up_rate: Option<u64>,
    #[serde(default, deserialize_with = "any_case")]
    pub(crate) io: Engine,
    pub(crate) attestation: Option<AttestationConfig>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum OnBackupLoss {
    #[default]
    Anchor,
    Block,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Failover {
    #[default]
    Manual,
    Auto,
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(3600);
const DEFAULT_SCRUB_INTERVAL: Duration = Duration::from_secs(7 * 24 * 3600);
const DEFAULT_RATE: u64 = 200 << 20;
const MAX_SIZE_SETTING: u64 = 1 << 40;
const MIN_CACHE_BYTES: u64 = 64 << 10;

impl Config {
    /// Reads the one that was named, by its file or its volume, or else the only one in the default folder.
    pub fn find(named: Option<&Path>, key_command: Option<String>) -> anyhow::Result<Self> {
        let path = match named {
            Some(path) => match Self::installed_as(path) {
                Some(installed) => installed,
                None => std::path::absolute(path).map_err(usage)?,
            },
            None => only_configuration()?,
        };
        let text = read_text("configuration", &path)?;
        Ok(Self { key_command, ..Self::parse(path, &text)? })
    }

    /// That of another volume, to which the `key_command` applies only if no file has its key.
    pub fn find_source(named: &Path, key_command: Option<String>) -> anyhow::Result<Self> {
        let config = Self::find(Some(named), None)?;
        let has_file = config.key_places().any(|file| file.exists());
        Ok(Self { key_command: key_command.filter(|_| !has_file), ..config })
    }

    /// Where a key is looked for, in order.
    pub(crate) fn key_places(&self) -> impl Iterator<Item = PathBuf> {
        let credentials = std::env::var_os("CREDENTIALS_DIRECTORY").map(PathBuf::from);
        let credential = credentials.map(|folder| folder.join(format!("{}.key", self.name)));
        credential.into_iter().chain(self.key_path())
    }

    pub(crate) fn key_path(&self) -> Option<PathBuf> {
        self.key_file.as_deref().map(|path| self.resolve(path))
    }

    /// The installed configuration that `word` means, unless that is a file itself.
    pub fn installed_as(word: &Path) -> Option<PathBuf> {
        Self::installed(word.to_str().filter(|_| !word.exists() || word.is_dir())?).ok()
    }

    /// The file of that name in the default folder, or else the one there for a volume of that name.
    pub fn installed(name: &str) -> anyhow::Result<PathBuf> {
        let name = parse_name(name).map_err(usage)?;
        let all = installed_configurations();
        let is_named = |path: &&PathBuf| path.file_stem().is_some_and(|stem| *stem == *name);
        let is_for_it =
            |path: &&PathBuf| Self::find(Some(path), None).is_ok_and(|it| it.name == name);
        all.iter().find(is_named).or_else(|| all.iter().find(is_for_it)).cloned().ok_or_else(|| {
            usage(format!(
                "there is no volume {name:?} in {}; see `rbc list`, or name its file with --config",
                searched_in_words()
            ))
        })
    }

    pub(crate) fn ledger_files(&self) -> LedgerFiles {
        LedgerFiles {
            bucket_ca: self.bucket_ca.clone(),
            ca: self.etcd_ca.clone(),
            cert: self.etcd_cert.clone(),
            key: self.etcd_key.clone(),
            user: self.etcd_user.clone(),
            password_file: self.etcd_password_file.clone(),
        }
    }

    /// What it would be with another ledger. Without `files` for that, those stay that are not for
    /// another kind or another server.
    pub(crate) fn with_ledger(self, ledger: LedgerUrl, mut files: LedgerFiles) -> Self {
        let (own, old, new) = (self.ledger_files(), &self.ledger.backend, &ledger.backend);
        let shares_server = old.endpoints() == new.endpoints()
            || old.endpoints().iter().any(|it| new.endpoints().contains(it));
        if files == LedgerFiles::default()
            && (discriminant(old) != discriminant(new) || shares_server)
        {
            files = match new {
                BackendUrl::File(_) => files,
                BackendUrl::Etcd(_) => LedgerFiles { bucket_ca: None, ..own },
                BackendUrl::Bucket(_) => LedgerFiles { bucket_ca: own.bucket_ca, ..files },
            };
        }
        Self {
            ledger,
            bucket_ca: files.bucket_ca,
            etcd_ca: files.ca,
            etcd_cert: files.cert,
            etcd_key: files.key,
            etcd_user: files.user,
            etcd_password_file: files.password_file,
            ..self
        }
    }

    pub(crate) fn parse(path: PathBuf, text: &str) -> anyhow::Result<Self> {
        let invalid = |error: String| {
            usage(format!("the configuration {} is invalid: {}", path.display(), error.trim_end()))
        };
        if let Ok(top) = DeTable::parse(text) {
            check_placement(text, top.get_ref(), top.get_ref(), None).map_err(invalid)?;
        }
        let mut config: Self = from_toml(text).map_err(invalid)?;
        let nodes = config
            .nodes
            .iter()
            .map(|(name, address)| Ok((parse_name(name)?, parse_address(address)?)));
        let nodes: Vec<_> = nodes.collect::<Result<_, String>>().map_err(invalid)?;
        check_distinct(&nodes).map_err(invalid)?;
        for address in [&mut config.listen, &mut config.metrics].into_iter().flatten() {
            *address = parse_address(address).map_err(invalid)?;
        }
        for name in config.disks.keys() {
            if config.disks.keys().filter(|other| same_name(name, other)).count() > 1 {
                return Err(invalid(format!("`disks` has node {name:?} twice")));
            }
        }
        (config.nodes, config.path) = (nodes.into_iter().collect(), path);
        Ok(config)
    }

    pub(crate) fn resolve(&self, path: &Path) -> PathBuf {
        beside(&self.path, path)
    }

    pub(crate) fn disk(&self, node: &str) -> Option<PathBuf> {
        let entry = self.disks.iter().find(|(name, _)| same_name(name, node));
        entry.map(|(_, path)| self.resolve(path))
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(crate) fn pin(&self) -> KeyPin {
        KeyPin { volume: self.id, authority: self.authority }
    }

    pub(crate) fn blocks_on_backup_loss(&self) -> bool {
        self.on_backup_loss == OnBackupLoss::Block
    }

    pub fn is_attested(&self) -> bool {
        self.attestation.is_some()
    }

    /// Where this machine's reports come from, and their VMPL.
    pub fn report_source(&self) -> Option<(Source, u32)> {
        self.attestation.as_ref().map(|table| (table.source(&self.path), table.vmpl()))
    }

    /// A node's name as `nodes` has it, whatever the letter case of `name`.
    pub fn spelling(&self, name: &str) -> Option<&String> {
        self.nodes.keys().find(|known| same_name(known, name))
    }

    /// What a record says of a node that the operator names, perhaps with an address.
    pub fn entry(&self, name: &str, address: Option<&str>) -> NodeEntry {
        address.map_or_else(|| NodeEntry::named(name), |it| NodeEntry::added(name, it, &self.nodes))
    }

    /// Whether one of etcd's endpoints is on that node's machine.
    pub fn has_etcd_at(&self, node: &str) -> bool {
        matches!(self.ledger.backend, BackendUrl::Etcd(_))
            && self.nodes.get(node).is_some_and(|address| self.ledger.backend.is_at(address))
    }

    /// The lines that have no effect, each with what to do.
    pub(crate) fn ignored(&self, record: Option<&Record>) -> Vec<String> {
        let is_unknown = |name: &&String| {
            record.is_some_and(|it| it.nodes.iter().all(|node| !same_name(&node.name, name)))
        };
        let names = BTreeSet::from_iter(self.nodes.keys().chain(self.disks.keys()));
        let unknown = names.into_iter().filter(is_unknown).map(|name| {
            format!("the volume has no node {name:?}, so its lines have no effect; remove them, or run `rbc reconfigure --add`")
        });
        let is_for_etcd = self.etcd_ca.is_some() || self.etcd_compact.is_some();
        let is_for_bucket = self.bucket_ca.is_some() || self.bucket_credentials.is_some();
        let kind = match self.ledger.backend {
            BackendUrl::File(_) => "a file",
            BackendUrl::Etcd(_) => "etcd",
            BackendUrl::Bucket(_) => "a bucket",
        };
        let needless = [(is_for_etcd, "etcd"), (is_for_bucket, "bucket")].into_iter();
        let needless =
            needless.filter(|(is_set, its)| *is_set && !kind.ends_with(its)).map(|(_, its)| {
                format!("the ledger is {kind}, so the {its}_ settings have no effect; remove them")
            });
        let other = record.map(|it| it.sector_size).filter(|size| *size != self.sector_size);
        let other = other.map(|size| {
            format!("the volume's sectors have {size} bytes for good; write `sector_size = {size}`")
        });
        unknown.chain(needless).chain(other).collect()
    }

    pub(crate) fn store_options(&self) -> Options {
        let default = Options::DEFAULT;
        Options {
            cache_bytes: self.cache.unwrap_or_else(auto_cache_bytes),
            buffer_bytes: self.buffer.unwrap_or(default.buffer_bytes),
            ..default
        }
    }

    pub(crate) fn settings(&self, node: &str) -> Settings {
        let rate =
            |setting: Option<u64>| Some(setting.unwrap_or(DEFAULT_RATE)).filter(|rate| *rate > 0);
        Settings {
            name: node.to_owned(),
            nodes: self.nodes.keys().cloned().collect(),
            sector_size: self.sector_size,
            disk: String::new(),
            predecessor: None,
            keeps_device: false,
            policy: None,
            timeout: self.timeout(),
            block_on_backup_loss: self.blocks_on_backup_loss(),
            failover: self.failover == Failover::Auto,
            backlog_bytes: self.store_options().buffer_bytes,
            scrub_interval: self.scrub_interval.unwrap_or(DEFAULT_SCRUB_INTERVAL),
            scrub_bytes_per_second: rate(self.scrub_rate),
            catch_up_bytes_per_second: rate(self.catch_up_rate),
        }
    }
}

/// Refuses a setting that follows the header of a table, and so has become one of its keys.
fn check_placement(
    text: &str,
    top: &DeTable,
    table: &DeTable,
    header: Option<&str>,
) -> Result<(), String> {
    for (key, value) in table {
        let (name, value) = (key.get_ref().as_ref(), value.get_ref());
        let (before, written) = text.split_at_checked(key.span().start).unwrap_or_default();
        let begins_its_line = before.rsplit('\n').next().is_some_and(|it| it.trim().is_empty());
        // A node can be called `cache`, and then it has an address or a path.
        let is_a_node = match (header, value.as_str()) {
            (Some("nodes"), Some(address)) => {
                parse_address(address).is_ok() && !["listen", "metrics"].contains(&name)
            }
            (Some("disks"), Some(_)) => {
                top.get("nodes").is_some_and(|nodes| nodes.get_ref().get(name).is_some())
            }
            _ => false,
        };
        let is_bare = begins_its_line && written.starts_with(name);
        if let Some(header) = header.filter(|_| is_bare && !is_a_node && is_setting(name)) {
            let escape = match header {
                "nodes" | "disks" => format!(". If it is a node's name, write it as \"{name}\""),
                _ => String::new(),
            };
            return Err(format!(
                "line {}: the setting `{name}` comes after [{header}], which makes it part of that table; move it above the first table{escape}",
                before.matches('\n').count() + 1
            ));
        }
        if let Some(inner) = value.as_table() {
            check_placement(text, top, inner, header.or(Some(name)))?;
        }
    }
    Ok(())
}

/// The parser is asked, so that there is no second list of the settings.
fn is_setting(name: &str) -> bool {
    let alone = toml::Table::from_iter([(name.to_owned(), toml::Value::from(0))]);
    !Config::deserialize(alone).is_err_and(|error| error.message().starts_with("unknown field"))
}

/// Reads a string, or a number as if it were one.
fn parsed<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(text) => parse(&text),
        other => parse(&other.to_string()),
    }
    .map_err(D::Error::custom)
}

fn name<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    parsed(input, parse_name)
}

fn link<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    name(input).map(Some)
}

fn sector_size<'de, D: Deserializer<'de>>(input: D) -> Result<SectorSize, D::Error> {
    parsed(input, parse_sector_size)
}

fn ledger_url<'de, D: Deserializer<'de>>(input: D) -> Result<LedgerUrl, D::Error> {
    parsed(input, str::parse)
}

fn any_case<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    parsed(input, |text| {
        T::deserialize(toml::Value::from(text.trim().to_lowercase()))
            .map_err(|error| error.message().to_owned())
    })
}

fn timeout<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parsed(input, |text| match parse_seconds(text)? {
        timeout if TIMEOUTS.contains(&timeout) => Ok(Some(timeout)),
        _ => Err("it must be from 0.5 to 3600 seconds".into()),
    })
}

fn scrub_interval<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parsed(input, |text| match parse_seconds(text)? {
        // Whoever writes 7 has days or hours in mind.
        short if short.as_secs() < 3600 && !text.trim().ends_with('s') => Err(format!(
            "{text} would mean seconds; write \"{text}s\" if you mean it, or 604800 for a week"
        )),
        interval if interval >= Duration::from_secs(1) => Ok(Some(interval)),
        _ => Err("it must be at least 1 second".into()),
    })
}

fn cache<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, |text| match text.trim().eq_ignore_ascii_case("auto") {
        true => Ok(None),
        false => size_from(MIN_CACHE_BYTES, text).map_err(|error| format!("{error}, or \"auto\"")),
    })
}

fn size<'de, const MIN: u64, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, |text| size_from(MIN, text))
}

fn size_from(least: u64, text: &str) -> Result<Option<u64>, String> {
    match parse_rate(text)? {
        size if (least..=MAX_SIZE_SETTING).contains(&size) => Ok(Some(size)),
        _ => Err(format!("it must be from {} to 1 TiB", indicatif::BinaryBytes(least))),
    }
}
