//! Creating a volume: its configuration, its key and its record.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf, absolute};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use rbc_crypto::Keys;
use rbc_daemon::{Exposed, word};
use rbc_node::RegisterError;
use rbc_recovery::{Commit, Record};
use rbc_store::{Layout, Options};
use rbc_types::{SectorSize, VolumeId};

use crate::access::Access;
use crate::blocking::block_on;
use crate::bucket::credentials::Credentials;
use crate::config::Config;
use crate::created::Created;
use crate::error::usage;
use crate::ledger_files::LedgerFiles;
use crate::names::{check_distinct, is_loopback};
use crate::url::{BackendUrl, LedgerUrl};
use crate::{exposure, key, key_file, places};

const SETTINGS: &str = r#"
# The rest are the defaults. Change one by uncommenting it.

# While there are too few backups, "anchor" records each flush in the ledger and goes on, and
# "block" holds flushes until a backup is back.
# on_backup_loss = "anchor"

# With "auto" on every node, a backup replaces a primary that has died.
# failover = "manual"

# The longest that a silent backup holds up flushes, in seconds.
# timeout = 5

# Memory for the Merkle tree's pages. 128M covers 16 GiB of data. "auto" takes what the tree needs,
# up to a sixteenth of the machine's or the cgroup's memory.
# cache = "auto"

# Memory for writes that have not reached the disk or a backup.
# buffer = "32M"

# Bytes per second for the background scrub, and for bringing a node up to date. 0 is no limit.
# scrub_rate = "200M"
# catch_up_rate = "200M"

# Seconds from one full scrub to the next: a week.
# scrub_interval = 604800

# How to reach the disk: "auto", "io_uring" or "threads".
# io = "auto"

# Where to serve /metrics, /livez and /readyz over HTTP. The default is nowhere.
# metrics = "127.0.0.1:9740"

# To keep the key off the nodes' disks, end this file with an attestation table: see docs/reference/attestation.md.
"#;

pub struct NewVolume {
    pub name: String,
    pub ledger: LedgerUrl,
    pub ledger_files: LedgerFiles,
    /// Names and addresses, at least one. The first is the first primary.
    pub nodes: Vec<(String, String)>,
    pub blocks: Option<u64>,
    pub sector_size: SectorSize,
    pub f: usize,
    pub commit: Commit,
    /// The disk of every node.
    pub disk: Option<PathBuf>,
    /// The folder for the files. The default is that of `config`, or else the usual one.
    pub dir: Option<PathBuf>,
    /// The configuration's path, if it is not to be `NAME.toml` in that folder.
    pub config: Option<PathBuf>,
    /// It prints the key, which is then written nowhere.
    pub key_command: Option<String>,
    /// What the operator accepts to be in the host's reach.
    pub trusted: Vec<Exposed>,
}

pub struct NewFiles {
    pub config: PathBuf,
    pub key: Option<PathBuf>,
}

impl NewVolume {
    fn files(&self) -> NewFiles {
        let beside = || self.config.as_ref().map(|file| file.with_file_name(""));
        let dir = self.dir.clone().or_else(beside).unwrap_or_else(places::new_configuration_dir);
        let named = |ending: &str| dir.join(format!("{}.{ending}", self.name));
        NewFiles {
            config: self.config.clone().unwrap_or_else(|| named("toml")),
            key: self.key_command.is_none().then(|| named("key")),
        }
    }
}

/// The size of the smallest disk that holds a volume of `blocks`.
pub fn disk_blocks(blocks: u64) -> u64 {
    Layout { journal_blocks: Options::DEFAULT.journal_blocks }.disk_blocks(blocks)
}

pub fn create(volume: &NewVolume) -> anyhow::Result<NewFiles> {
    check_distinct(&volume.nodes).map_err(usage)?;
    let mut id = VolumeId::default();
    getrandom::fill(&mut id.0).map_err(|error| anyhow!("no random bytes: {error}"))?;
    let names: Vec<_> = volume.nodes.iter().map(|(name, _)| name.clone()).collect();
    let mut record = Record::new(id, volume.blocks, volume.f, volume.commit, names);
    record.set_sector_size(volume.sector_size);
    record.validate().map_err(usage)?;

    let (key, key_text) = match &volume.key_command {
        Some(command) => (key::from_command(command)?, None),
        None => key_file::generate().map(|(key, text)| (key, Some(text)))?,
    };
    let (keys, files) = (Arc::new(key.derive(id)), volume.files());
    let text = render(volume, &files, &keys)?;
    let config = Config::parse(absolute(&files.config)?, &text)?;

    if !volume.nodes.iter().all(|(_, address)| is_loopback(address)) {
        let key_file = files.key.as_ref().map(absolute).transpose()?;
        block_on(refuse_exposures(&config, &keys, key_file.as_deref(), &volume.trusted))?;
    }

    block_on(async {
        let trial = Access::read(&config)?.backend(Some(&keys))?.try_conditions().await;
        trial.context("nothing was created, because the ledger's store has failed a trial")
    })?;

    // The files come first: a record whose key was lost would take the name for good.
    for dir in files.key.iter().chain([&files.config]).filter_map(|file| file.parent()) {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    }
    let mut created = Created::default();
    created.add(&files.config, 0o644, &text)?;
    if let Some((path, text)) = files.key.as_ref().zip(key_text) {
        created.add(path, 0o600, &text)?;
    }
    let outcome = block_on(async { Ok(Access::read(&config)?.slot(keys)?.create(&record).await) })?;
    if let Err(error @ RegisterError::Undecided(_)) = outcome {
        created.keep();
        bail!(
            "{error}. {} is kept, with any key file; if `rbc serve` finds no record, remove them and run this again",
            files.config.display()
        );
    }
    outcome
        .with_context(|| format!("cannot create volume {:?} in {}", volume.name, config.ledger))?;
    created.keep();
    Ok(files)
}

/// Fails if the host can reach something that the operator has not `trusted` it with.
async fn refuse_exposures(
    config: &Config,
    keys: &Keys,
    key_file: Option<&Path>,
    trusted: &[Exposed],
) -> anyhow::Result<()> {
    let mut found = Vec::new();
    if !trusted.contains(&Exposed::Ledger) {
        let danger = exposure::of_new_ledger(config, keys).await.context(
            "nothing was created, because rbc cannot tell whether the ledger is in the host's reach; run this again once it answers",
        )?;
        found.extend(danger.map(|danger| (Exposed::Ledger, danger)));
    }
    if let Some(key_file) = key_file.filter(|_| !trusted.contains(&Exposed::Key)) {
        let remedy = "choose a --dir on dm-crypt, and keep the key off the nodes' plain disks";
        found.extend(exposure::of_secret(key_file, remedy).map(|danger| (Exposed::Key, danger)));
    }
    // It guards the ledger, but whoever accepts a key on this machine's disk accepts this one too.
    for file in exposure::etcd_secrets(config).filter(|_| trusted.is_empty()) {
        found.extend(
            exposure::of_secret(&file, "keep it on dm-crypt")
                .map(|danger| (Exposed::Ledger, danger)),
        );
    }
    if found.is_empty() {
        return Ok(());
    }
    let lines = found.iter().map(|(what, danger)| format!("\n  {}: {danger}", word(what)));
    let lines = String::from_iter(lines);
    let needed = BTreeSet::from_iter(found.iter().map(|(what, _)| what).chain(trusted));
    Err(usage(format!(
        "nothing was created, because the volume would be in the host's reach:{lines}\nMend that or, to accept it, add --trust-host-with {}",
        Vec::from_iter(needed.into_iter().map(word)).join(",")
    )))
}

fn render(volume: &NewVolume, files: &NewFiles, keys: &Keys) -> anyhow::Result<String> {
    let quote = |text: &str| toml::Value::from(text).to_string();
    let whole_path = |path: &Path| {
        let path = absolute(path).map_err(usage)?;
        path.into_os_string()
            .into_string()
            .map_err(|path| usage(format!("the path {path:?} is not UTF-8")))
    };
    let ledger = volume.ledger.resolved(Path::new(&whole_path(Path::new("."))?)).to_string();
    let key_file = match &files.key {
        None => "# key_file is not set, because the key comes from --key-command.".to_owned(),
        Some(key) if absolute(key)?.parent() == absolute(&files.config)?.parent() => {
            format!("key_file = {}", quote(&format!("{}.key", volume.name)))
        }
        Some(key) => format!("key_file = {}", quote(&whole_path(key)?)),
    };
    let mut text = format!(
        "# An rbc volume. This file is the same on every node.\n\
         name = {name}\n\n\
         # These pin the volume and its key. Never change them.\n\
         id = \"{id}\"\n\
         authority = \"{authority}\"\n\n\
         # Paths are relative to this file. The host must not be able to read the key.\n\
         {key_file}\n\n\
         # The ledger keeps the size, f and the commit mode. The host must not be able to roll it back.\n\
         ledger = {ledger}\n",
        name = quote(&volume.name),
        id = keys.volume,
        authority = rbc_transport::KeyPin::of(keys)?.authority,
        ledger = quote(&ledger),
    );
    text.extend(volume.ledger_files.absolute()?.settings()?.into_iter().map(|line| line + "\n"));
    if let BackendUrl::Bucket(url) = &volume.ledger.backend {
        text += "# Only the volume's key opens this. `rbc ledger credentials` prints a new one.\n";
        text += &(Credentials::setting(&Credentials::from_variables(url)?.seal(url, keys)?) + "\n");
    }
    if !volume.sector_size.is_block() {
        text +=
            "\n# The ledger decides this too. `rbc recover` suggests it if the record is lost.\n";
        text += &format!("sector_size = {}\n", volume.sector_size);
    }
    text += "\n# Where each node listens. `rbc reconfigure` adds, moves and removes nodes.\n";
    for (name, address) in &volume.nodes {
        text += &format!("nodes.{} = {}\n", quote(name), quote(address));
    }
    text += "\n# Each node's disk, for systemd and for commands that are given none.\n";
    for (name, _) in &volume.nodes {
        text += &match &volume.disk {
            Some(disk) => format!("disks.{} = {}\n", quote(name), quote(&whole_path(disk)?)),
            None => format!("# disks.{} = \"/dev/disk/by-id/...\"\n", quote(name)),
        };
    }
    Ok(text + SETTINGS)
}
