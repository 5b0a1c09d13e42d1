//! `rbc reconfigure`.

use rbc_config::{Reconfiguration, Target};

use crate::cli::{Common, ReconfigureArgs};
use crate::init::show_disk_size;
use crate::operate;

pub(crate) fn run(common: &Common, args: ReconfigureArgs) -> anyhow::Result<()> {
    let ReconfigureArgs { add, moves, remove, f, force, node, .. } = args;
    let config = &common.config()?;
    let here = Target::new(config.clone(), common.run_dir.as_deref(), node.node).ok();
    let change = Reconfiguration { add, moves, remove, f, force };
    let record = rbc_config::reconfigure(config, here.as_ref(), &change, operate::scrub)?;
    let names = Vec::from_iter(record.staying().map(|node| node.name.as_str()));
    say!("The volume's nodes are {}, with f = {}.", names.join(", "), record.f);
    for name in &record.leaving {
        say!(
            "{name} stays until those have complete copies, and the primary has read its own back. Keep it running until its status says that it was removed."
        );
    }
    let (first, what) = match config.is_attested() {
        true => ("Add it to `nodes`, copy", "the configuration"),
        false => ("Copy", "the configuration and the key"),
    };
    for (name, _) in &change.add {
        say!("{first} {what} to {name}, and run `rbc serve DISK --node {name}` there.");
    }
    if let Some(blocks) = record.blocks.filter(|_| !change.add.is_empty()) {
        say!("A new node's disk must have at least {}.", show_disk_size(blocks));
    }
    for (name, address) in &change.moves {
        let first =
            if config.is_attested() { "Change its line in `nodes`, and start" } else { "Start" };
        say!(
            "The others now look for {name} at {address}. {first} it there, with the disk that it has."
        );
    }
    Ok(())
}
