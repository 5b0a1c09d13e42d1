//! `rbc list`.

use rbc_config::Listed;
use rbc_daemon::word;
use rbc_types::BLOCK_BYTES;

use crate::cli::Common;
use crate::cli::shared::NodeArg;
use crate::output::{say_json, show_size, show_time};

pub(crate) fn run(common: &Common, node: &NodeArg, json: bool) -> anyhow::Result<()> {
    let named = common.config.as_ref().map(|_| common.config()).transpose()?;
    let listed = common.machine(node)?.list(named);
    if json {
        return say_json(&listed);
    } else if listed.is_empty() {
        say!("This machine has no volume. `rbc init` creates one.");
        return Ok(());
    }
    let head =
        ["VOLUME", "NODE", "ROLE", "STATE", "SINCE", "PRIMARY", "SIZE", "DEVICE"].map(String::from);
    let rows = Vec::from_iter([head].into_iter().chain(listed.iter().map(row)));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in &rows {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:<0$}  ", width(column)));
        say!("{}", String::from_iter(cells).trim_end());
    }
    for Listed { volume, reason, .. } in &listed {
        reason.iter().for_each(|reason| say!("\n{volume}: {reason}"));
    }
    Ok(())
}

fn row(line: &Listed) -> [String; 8] {
    let cells = [
        Some(line.volume.clone()),
        line.node.clone(),
        line.role.map(word),
        Some(line.state.clone()),
        line.since.map(show_time),
        line.primary.clone(),
        line.size.map(|bytes| show_size(bytes / BLOCK_BYTES)),
        line.device.as_ref().map(|device| device.display().to_string()),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
}
