//! `rbc init`.

use std::fs;
use std::path::{Path, absolute};

use anyhow::{Context, anyhow, bail};
use rbc_crypto::Keys;
use rbc_daemon::SystemRuntime;
use rbc_node::{Register, RegisterError};
use rbc_recovery::Record;
use rbc_types::VolumeId;

use crate::cli::{InitArgs, Trust};
use crate::config::{Config, DEFAULT_DIR};
use crate::created::Created;
use crate::exit::usage;
use crate::exposure::{self, LedgerProbe};
use crate::ledger::Access;
use crate::names::{check_distinct, is_loopback};
use crate::units::show_size;
use crate::{block_on, say};

const SETTINGS: &str = r#"
# The rest are the defaults. Change one by uncommenting it.

# While there are too few backups, "anchor" records each flush in the ledger and goes on, and
# "block" holds flushes until a backup is back.
# on_backup_loss = "anchor"

# The longest that a silent backup holds up flushes, in seconds.
# timeout = 5

# Memory for the Merkle tree's pages. 128M covers 16 GiB of data.
# cache = "128M"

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

# To keep the key off the nodes' disks, end this file with an attestation table: see docs/attestation.md.
"#;

pub(crate) fn run(args: InitArgs) -> anyhow::Result<()> {
    check_distinct(&args.nodes).map_err(usage)?;
    let mut id = VolumeId::default();
    getrandom::fill(&mut id.0).map_err(|error| anyhow!("no random bytes: {error}"))?;
    let names: Vec<_> = args.nodes.iter().map(|(name, _)| name.clone()).collect();
    let record = Record::new(id, args.size, args.f.unwrap_or(names.len() - 1), args.commit, names);
    record.validate().map_err(usage)?;

    let (key, key_text) = crate::key::generate()?;
    let keys = key.derive(id);
    let [config_path, key_path] =
        ["toml", "key"].map(|ending| args.dir.join(format!("{}.{ending}", args.name)));
    let text = render(&args, &keys)?;
    let config = Config::parse(absolute(&config_path)?, &text)?;

    if !args.nodes.iter().all(|(_, address)| is_loopback(address)) {
        block_on(refuse_exposures(&config, &keys, &absolute(&key_path)?, &args.trust_host_with))?;
    }

    // The files come first: a record whose key was lost would take the name for good.
    fs::create_dir_all(&args.dir)
        .with_context(|| format!("cannot create {}", args.dir.display()))?;
    let mut created = Created::default();
    created.add(&config_path, 0o644, &text)?;
    created.add(&key_path, 0o600, &key_text)?;
    let outcome = block_on(async {
        let (ledger, runtime) = (Access::read(&config)?.open(&keys)?, SystemRuntime::current());
        Ok(Register::create(&*ledger, &args.name, &keys, &*runtime, &record).await)
    })?;
    if let Err(error @ RegisterError::Undecided(_)) = outcome {
        created.keep();
        bail!(
            "{error}. {} and its key are kept; if `rbc serve` finds no record, remove them and run this again",
            config_path.display()
        );
    }
    outcome
        .with_context(|| format!("cannot create volume {:?} in {}", args.name, config.ledger))?;
    created.keep();

    let size =
        args.size.map_or_else(|| "the size of the first primary's disk".to_owned(), show_size);
    say!("Created volume {:?}: {size}, {} node(s), f = {}.", args.name, args.nodes.len(), record.f);
    say!(
        "Copy {} and {} to every node. Without the key, the data is lost.",
        config_path.display(),
        key_path.display()
    );
    let first = &args.nodes[0].0;
    if args.disk.is_some() && args.dir == Path::new(DEFAULT_DIR) {
        say!(
            "Then run `systemctl enable --now rbc@{}` on each. {first} gets the device.",
            args.name
        );
    } else {
        say!("Then run `rbc serve DISK` on each backup, and `rbc attach DISK` on {first}.");
    }
    Ok(())
}

/// Fails if the host can reach something that the operator has not `trusted` it with.
async fn refuse_exposures(
    config: &Config,
    keys: &Keys,
    key_file: &Path,
    trusted: &[Trust],
) -> anyhow::Result<()> {
    let mut found = Vec::new();
    if !trusted.contains(&Trust::Ledger) {
        let danger = match exposure::of_ledger(config) {
            Some(danger) => Some(danger),
            // A ledger that cannot tell takes no record either.
            None => LedgerProbe::new(&Access::read(config)?, keys)?.run().await.ok().flatten(),
        };
        found.extend(danger.map(|danger| ("ledger", danger)));
    }
    if !trusted.contains(&Trust::Key) {
        let remedy = "choose a --dir on dm-crypt, and keep the key off the nodes' plain disks";
        found.extend(exposure::of_secret(key_file, remedy).map(|danger| ("key", danger)));
    }
    // It guards the ledger, but whoever accepts a key on this machine's disk accepts this one too.
    if let Some(file) = exposure::etcd_key(config).filter(|_| trusted.is_empty()) {
        found.extend(
            exposure::of_secret(&file, "keep it on dm-crypt").map(|danger| ("ledger", danger)),
        );
    }
    if found.is_empty() {
        return Ok(());
    }
    let lines =
        String::from_iter(found.iter().map(|(what, danger)| format!("\n  {what}: {danger}")));
    let needed =
        [(Trust::Ledger, "ledger"), (Trust::Key, "key")].into_iter().filter(|(trust, name)| {
            trusted.contains(trust) || found.iter().any(|(what, _)| what == name)
        });
    Err(usage(format!(
        "nothing was created, because the volume would be in the host's reach:{lines}\nMend that or, to accept it, add --trust-host-with {}",
        Vec::from_iter(needed.map(|(_, name)| name)).join(",")
    )))
}

fn render(args: &InitArgs, keys: &Keys) -> anyhow::Result<String> {
    let quote = |text: &str| toml::Value::from(text).to_string();
    let whole_path = |path: &Path| {
        let path = absolute(path).map_err(usage)?;
        path.into_os_string()
            .into_string()
            .map_err(|path| usage(format!("the path {path:?} is not UTF-8")))
    };
    let ledger = args.ledger.resolved(Path::new(&whole_path(Path::new("."))?)).to_string();
    let mut text = format!(
        "# An rbc volume. This file is the same on every node.\n\
         name = {name}\n\n\
         # These pin the volume and its key. Never change them.\n\
         id = \"{id}\"\n\
         authority = \"{authority}\"\n\n\
         # Paths are relative to this file. The host must not be able to read the key.\n\
         key_file = {key_file}\n\n\
         # The ledger keeps the size, f and the commit mode. The host must not be able to roll it back.\n\
         ledger = {ledger}\n",
        name = quote(&args.name),
        id = keys.volume,
        authority = rbc_transport::KeyPin::of(keys)?.authority,
        key_file = quote(&format!("{}.key", args.name)),
        ledger = quote(&ledger),
    );
    for (key, path) in [
        ("etcd_ca", &args.etcd.etcd_ca),
        ("etcd_cert", &args.etcd.etcd_cert),
        ("etcd_key", &args.etcd.etcd_key),
    ] {
        if let Some(path) = path {
            text += &format!("{key} = {}\n", quote(&whole_path(path)?));
        }
    }
    text += "\n# Where each node listens. `rbc reconfigure` adds and removes nodes.\n";
    for (name, address) in &args.nodes {
        text += &format!("nodes.{} = {}\n", quote(name), quote(address));
    }
    text += "\n# Each node's disk, for systemd and for commands that are given none.\n";
    for (name, _) in &args.nodes {
        text += &match &args.disk {
            Some(disk) => format!("disks.{} = {}\n", quote(name), quote(&whole_path(disk)?)),
            None => format!("# disks.{} = \"/dev/disk/by-id/...\"\n", quote(name)),
        };
    }
    Ok(text + SETTINGS)
}
