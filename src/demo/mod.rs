//! `rbc demo`: the Rollbaccine paper's attack on a PIN counter, on a plain disk and on rbc.

mod counter;
mod machines;
mod program;

use std::path::Path;

use anyhow::{Context, ensure};
use rbc_daemon::Via;
use tokio::signal::unix::{SignalKind, signal};

use self::counter::{Counter, Medium};
use self::machines::{Cluster, Machine, PlainDisk};

/// The account is locked after this many wrong guesses.
const MAX_GUESSES: u64 = 10;

pub(crate) fn run(via: &Via, keep: bool) -> anyhow::Result<()> {
    // Ctrl-C ends the nodes, and so the demo, which then still cleans up. Without its terminal it
    // runs to its end, as the nodes do.
    for kind in [SignalKind::interrupt(), SignalKind::hangup()] {
        rbc_config::block_on(async { Ok(signal(kind).map(drop)?) })?;
    }
    let folder = tempfile::Builder::new()
        .prefix("rbc-demo-")
        .disable_cleanup(keep)
        .tempdir()
        .context("cannot create a temporary folder")?;
    let via = match via.resolve() {
        Err(_) if *via == Via::Auto => Via::Nbd(folder.path().join("nbd")),
        resolved => resolved.map_err(anyhow::Error::msg)?,
    };
    let medium = if matches!(via, Via::Nbd(_)) {
        Medium::Blocks
    } else {
        Medium::Ext4(folder.path().join("mnt"))
    };
    let outcome = compare(folder.path(), &via, &medium);
    if keep {
        say!("\nThe disks, the configuration and the logs are in {}", folder.path().display());
    }
    outcome
}

fn compare(folder: &Path, via: &Via, medium: &Medium) -> anyhow::Result<()> {
    let place = if *medium == Medium::Blocks { "a block" } else { "a file on ext4" };
    say!("A service counts wrong PINs in {place}, and locks the account at {MAX_GUESSES}.");

    say!("\nOn a plain disk:");
    let plain = attack(&mut PlainDisk::create(folder)?, medium)?;

    let front_end = if *medium == Medium::Blocks { "NBD".to_owned() } else { via.to_string() };
    say!("\nOn rbc, with a primary and a backup, over {front_end}:");
    let protected = attack(&mut Cluster::create(folder, via)?, medium)?;

    ensure!(
        protected == MAX_GUESSES,
        "the counter went back on rbc, from {MAX_GUESSES} to {protected}"
    );
    ensure!(
        plain < MAX_GUESSES,
        "the attack failed on the plain disk too, so this run shows nothing"
    );
    say!(
        "\nThe rollback gave the attacker {} more guesses on the plain disk, and none on rbc.",
        MAX_GUESSES - plain
    );
    Ok(())
}

/// Returns the count that the service finds after the attack.
fn attack(machine: &mut dyn Machine, medium: &Medium) -> anyhow::Result<u64> {
    let mut counter = Counter::create(&machine.boot()?, medium)?;
    let snapshot = machine.disk().with_extension("old");
    std::fs::copy(machine.disk(), &snapshot)?;
    say!("  the host copies the disk            counter = {}", counter.read()?);

    while counter.read()? < MAX_GUESSES {
        counter.increment()?;
    }
    say!("  the attacker guesses until locked   counter = {}", counter.read()?);

    machine.crash()?;
    drop(counter);
    std::fs::rename(snapshot, machine.disk())?;
    let found = Counter::open(&machine.boot()?, medium)?.read()?;
    let verdict = if found < MAX_GUESSES { "unlocked" } else { "still locked" };
    say!("  kill -9, old copy back, restart     counter = {found}, {verdict}");
    Ok(found)
}
