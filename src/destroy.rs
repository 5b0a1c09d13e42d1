//! `rbc destroy`.

use std::io::{BufRead, Read, Write};

use rbc_config::{Config, usage};

use crate::output::Stderr;

const MAX_ANSWER_BYTES: u64 = 1024;

pub(crate) fn run(config: &Config, name: &str, yes: bool, force: bool) -> anyhow::Result<()> {
    if config.name != name {
        let file = config.path.display();
        return Err(usage(format!(
            "nothing was destroyed: {file} is for volume {:?}, not {name:?}",
            config.name
        )));
    }
    let files = rbc_config::destroy(config, force, || if yes { Ok(()) } else { ask(name) })?;
    say!(
        "Volume {name:?} is destroyed, and its name is free. Its disks are as they were; a new volume needs --overwrite for them."
    );
    files.iter().for_each(|file| say!("Kept as {}", file.display()));
    say!(
        "Keep the key for as long as you keep its snapshots. On each other node, run this too, and disable its unit."
    );
    Ok(())
}

fn ask(name: &str) -> anyhow::Result<()> {
    write!(Stderr, "Volume {name:?} will never open again. To go on, type its name: ").ok();
    let mut answer = String::new();
    std::io::stdin().lock().take(MAX_ANSWER_BYTES).read_line(&mut answer).ok();
    match answer.trim_start_matches('\u{feff}').trim() == name {
        true => Ok(()),
        false => {
            Err(usage("nothing was destroyed, because that is not its name; a script uses --yes"))
        }
    }
}
