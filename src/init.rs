//! `rbc init`.

use std::path::Path;

use rbc_config::{NewFiles, NewVolume, SYSTEM_DIR, disk_blocks};
use rbc_daemon::Exposed;
use rbc_types::BLOCK_BYTES;

use crate::cli::shared::Trust;
use crate::cli::{Common, InitArgs};
use crate::output::show_size;

pub(crate) fn run(common: &Common, args: InitArgs) -> anyhow::Result<()> {
    let trusted = args.trust_host_with.iter().map(|trust| match trust {
        Trust::Ledger => Exposed::Ledger,
        Trust::Key => Exposed::Key,
    });
    let InitArgs { name, ledger, nodes, size: blocks, commit, disk, dir, .. } = args;
    let (f, ledger_files, trusted) =
        (args.f.unwrap_or(nodes.len() - 1), args.access.into(), trusted.collect());
    let (config, key_command) = (common.config.clone(), common.key_command.clone());
    let volume = NewVolume {
        name,
        ledger,
        ledger_files,
        nodes,
        blocks,
        sector_size: args.sector_size,
        f,
        commit,
        disk,
        dir,
        config,
        key_command,
        trusted,
    };
    let NewFiles { config, key } = rbc_config::create(&volume)?;

    let (name, first) = (&volume.name, &volume.nodes[0].0);
    let size = blocks.map_or_else(|| "the size of the first primary's disk".to_owned(), show_size);
    say!("Created volume {name:?}: {size}, {} node(s), f = {f}.", volume.nodes.len());
    let chosen = if args.f.is_none() { "Without --f, f is one less than the nodes. " } else { "" };
    match f {
        0 => say!("{chosen}With no backup, a rollback is detected but cannot be repaired."),
        _ => say!(
            "{chosen}Each flush waits for {f} backup(s), and {f} node(s) may be faulty at once."
        ),
    }
    match blocks {
        Some(blocks) => say!("Each node's disk must have at least {}.", show_disk_size(blocks)),
        None => say!(
            "The disk of {first} must have at least {}, and every other must be as large as that disk.",
            show_disk_size(1)
        ),
    }
    match key {
        Some(key) => say!(
            "Copy {} and {} to every node. Without the key, the data is lost.",
            config.display(),
            key.display()
        ),
        None => say!(
            "Copy {} to every node. The key is in no file, so give each node --key-command or RBC_KEY_COMMAND; under systemd, set that with `Environment=` in `systemctl edit rbc@{name}`. Without the key, the data is lost.",
            config.display()
        ),
    }
    if volume.disk.is_some() && config == Path::new(SYSTEM_DIR).join(format!("{name}.toml")) {
        say!("Then run `systemctl enable --now rbc@{name}` on each. {first} gets the device.");
    } else {
        say!("Then run `rbc serve DISK` on each backup, and `rbc attach DISK` on {first}.");
    }
    Ok(())
}

/// What a volume of `blocks` needs. It is exact too, because the short form may be rounded down.
pub(crate) fn show_disk_size(blocks: u64) -> String {
    let needed = disk_blocks(blocks);
    format!("{} bytes ({})", needed * BLOCK_BYTES, show_size(needed))
}
