//! A volume's configuration file.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rbc_daemon::Engine;
use rbc_node::{Register, Settings};
use rbc_store::Options;
use rbc_transport::KeyPin;
use rbc_types::{Digest, VolumeId};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::cli::Common;
use crate::exit::usage;
use crate::ledger::{Access, LedgerUrl};
use crate::names::{check_distinct, parse_address, parse_name, same_name};
use crate::policy::{AttestationConfig, MIN_TCB_REMEDY};
use crate::units::{parse_seconds, parse_size};
use crate::{key, redact};

pub(crate) const DEFAULT_DIR: &str = "/etc/rbc";

/// `docs/configuration.md` describes each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {
    #[serde(skip)]
    pub(crate) path: PathBuf,
    #[serde(deserialize_with = "name")]
    pub(crate) name: String,
    id: VolumeId,
    authority: Digest,
    pub(crate) key_file: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) key_command: Option<String>,
    #[serde(deserialize_with = "ledger_url")]
    pub(crate) ledger: LedgerUrl,
    pub(crate) etcd_ca: Option<PathBuf>,
    pub(crate) etcd_cert: Option<PathBuf>,
    pub(crate) etcd_key: Option<PathBuf>,
    pub(crate) etcd_compact: Option<bool>,
    pub(crate) nodes: BTreeMap<String, String>,
    #[serde(default)]
    disks: BTreeMap<String, PathBuf>,
    pub(crate) listen: Option<String>,
    pub(crate) metrics: Option<String>,
    #[serde(default, deserialize_with = "any_case")]
    on_backup_loss: OnBackupLoss,
    #[serde(default, deserialize_with = "timeout")]
    timeout: Option<Duration>,
    #[serde(default, deserialize_with = "size::<{ 64 << 10 }, _>")]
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

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum OnBackupLoss {
    #[default]
    Anchor,
    Block,
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(3600);
const DEFAULT_SCRUB_INTERVAL: Duration = Duration::from_secs(7 * 24 * 3600);
const DEFAULT_RATE: u64 = 200 << 20;
const MAX_SIZE_SETTING: u64 = 1 << 40;
/// Anything longer before a `=` may be a secret in Base64.
const MAX_SETTING_BYTES: usize = 32;

impl Config {
    /// Reads the one that was named, or else the only one in the default folder.
    pub(crate) fn find(common: &Common) -> anyhow::Result<Self> {
        let path = match &common.config {
            Some(path) => std::path::absolute(path).map_err(usage)?,
            None => only_configuration()?,
        };
        let text = read_text(&path)?;
        Ok(Self { key_command: common.key_command.clone(), ..Self::parse(path, &text)? })
    }

    pub(crate) fn parse(path: PathBuf, text: &str) -> anyhow::Result<Self> {
        let invalid = |error: String| {
            usage(format!("the configuration {} is invalid: {}", path.display(), error.trim_end()))
        };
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

    /// Reads the volume's record.
    pub(crate) async fn register(&self) -> anyhow::Result<Register> {
        Access::read(self)?.register(key::require(self)?.keys).await
    }

    pub(crate) fn store_options(&self) -> Options {
        let default = Options::DEFAULT;
        Options {
            cache_bytes: self.cache.unwrap_or(default.cache_bytes),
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
            disk: String::new(),
            predecessor: None,
            policy: None,
            timeout: self.timeout(),
            block_on_backup_loss: self.blocks_on_backup_loss(),
            backlog_bytes: self.store_options().buffer_bytes,
            scrub_interval: self.scrub_interval.unwrap_or(DEFAULT_SCRUB_INTERVAL),
            scrub_bytes_per_second: rate(self.scrub_rate),
            catch_up_bytes_per_second: rate(self.catch_up_rate),
        }
    }
}

/// A path in a file is relative to the file's folder.
pub(crate) fn beside(file: &Path, path: &Path) -> PathBuf {
    file.with_file_name("").join(path)
}

pub(crate) fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = fs::read_to_string(path).map_err(|error| {
        usage(format!("cannot read the configuration {}: {error}", path.display()))
    })?;
    redact::note(text.as_bytes());
    if key::parse(text.as_bytes()).is_some() {
        return Err(usage(format!("{} is a key, not a configuration", path.display())));
    }
    Ok(text)
}

/// The parser's own errors quote the line, with any secret on it. These name only its setting.
pub(crate) fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    toml::from_str(text).map_err(|error| {
        let message = match error.message() {
            missing @ "missing field `min_tcb`" => &format!("{missing}; it {MIN_TCB_REMEDY}"),
            message => message,
        };
        let span = error.span().filter(|span| *span != (0..0) && *span != (0..text.len()));
        let Some((before, after)) = span.and_then(|span| text.split_at_checked(span.start)) else {
            return message.to_owned();
        };
        let number = before.matches('\n').count() + 1;
        let line = [before.rsplit('\n').next(), after.lines().next()]
            .map(Option::unwrap_or_default)
            .concat();
        let is_plain = |name: &&str| {
            name.len() <= MAX_SETTING_BYTES
                && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
        };
        match line.split_once('=').map(|(name, _)| name.trim()).filter(is_plain) {
            Some(name) => format!("line {number}, at `{name}`: {message}"),
            None => format!("line {number}: {message}"),
        }
    })
}

/// The configurations in the default folder.
pub(crate) fn installed() -> Vec<PathBuf> {
    let entries =
        fs::read_dir(DEFAULT_DIR).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = entries
        .filter(|path| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")))
        .collect();
    found.sort();
    found
}

fn only_configuration() -> anyhow::Result<PathBuf> {
    let found = installed();
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => Err(usage(format!(
            "there is no configuration in {DEFAULT_DIR}; run `rbc init`, or name one with --config"
        ))),
        _ => Err(usage(format!(
            "there are several configurations, {found:?}; choose one with --config"
        ))),
    }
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
        interval if interval >= Duration::from_secs(1) => Ok(Some(interval)),
        _ => Err("it must be at least 1 second".into()),
    })
}

fn size<'de, const MIN: u64, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, |text| match parse_size(text.trim().trim_end_matches("/s"))? {
        size if (MIN..=MAX_SIZE_SETTING).contains(&size) => Ok(Some(size)),
        _ => Err(format!("it must be from {} to 1 TiB", indicatif::BinaryBytes(MIN))),
    })
}
