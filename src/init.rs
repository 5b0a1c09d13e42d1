//! `rbc init`.

use std::path::Path;

use rbc_config::{DEFAULT_DIR, NewVolume};
use rbc_daemon::Exposed;

use crate::cli::{InitArgs, Trust};
use crate::output::show_size;

pub(crate) fn run(args: InitArgs) -> anyhow::Result<()> {
    let trusted = args.trust_host_with.iter().map(|trust| match trust {
        Trust::Ledger => Exposed::Ledger,
        Trust::Key => Exposed::Key,
    });
    let InitArgs { name, ledger, nodes, size: blocks, commit, disk, dir, .. } = args;
    let (f, etcd, trusted) =
        (args.f.unwrap_or(nodes.len() - 1), args.etcd.into(), trusted.collect());
    let volume = NewVolume { name, ledger, etcd, nodes, blocks, f, commit, disk, dir, trusted };
    let [config_path, key_path] = rbc_config::create(&volume)?;

    let size = blocks.map_or_else(|| "the size of the first primary's disk".to_owned(), show_size);
    say!("Created volume {:?}: {size}, {} node(s), f = {f}.", volume.name, volume.nodes.len());
    say!(
        "Copy {} and {} to every node. Without the key, the data is lost.",
        config_path.display(),
        key_path.display()
    );
    let first = &volume.nodes[0].0;
    if volume.disk.is_some() && volume.dir == Path::new(DEFAULT_DIR) {
        say!(
            "Then run `systemctl enable --now rbc@{}` on each. {first} gets the device.",
            volume.name
        );
    } else {
        say!("Then run `rbc serve DISK` on each backup, and `rbc attach DISK` on {first}.");
    }
    Ok(())
}
