//! `rbc history`.

use anyhow::bail;
use rbc_config::Config;
use rbc_daemon::word;
use rbc_node::Chronicle;
use rbc_recovery::Event;

use crate::output::{say_json, show_time};

pub(crate) fn run(config: &Config, json: bool) -> anyhow::Result<()> {
    let Chronicle { events, trouble } = rbc_config::history(config)?;
    if json {
        let with_date = |event: &Event| {
            let mut value = serde_json::json!(event);
            value["time"] = show_time(event.time).into();
            value
        };
        say_json(&Vec::from_iter(events.iter().map(with_date)))?;
    } else {
        let width = events
            .iter()
            .flat_map(|event| &event.node)
            .map(|node| node.chars().count())
            .max()
            .unwrap_or(1);
        for Event { number, time, kind, node, detail, .. } in &events {
            let (time, kind, node) = (show_time(*time), word(kind), node.as_deref().unwrap_or("-"));
            say!("{number:>4}  {time}  {kind:<17}  {node:<width$}  {detail}");
        }
    }
    let missing = events.last().map_or(0, |last| last.number.saturating_sub(events.len() as u64));
    match trouble {
        Some(why) => bail!("{missing} earlier events cannot be read: {why}"),
        None if missing > 0 => warn!("{missing} events were dropped while the archive took none"),
        None if events.is_empty() => warn!("the history begins once every node has been upgraded"),
        None => {}
    }
    Ok(())
}
