//! `rbc doctor`.

use std::path::Path;

use anyhow::bail;
use rbc_config::{Finding, Verdict, block_on, examine, installed_configurations};
use rbc_daemon::word;

use crate::cli::{Common, shared::NodeArg};
use crate::output::say_json;

pub(crate) fn run(
    common: &Common,
    node: NodeArg,
    disk: Option<&Path>,
    json: bool,
    locked: &std::io::Result<()>,
) -> anyhow::Result<()> {
    let has_volume = common.config.is_some() || !installed_configurations().is_empty();
    let target = has_volume.then(|| common.target(node)).transpose()?;
    let findings = block_on(async { Ok(examine(target.as_ref(), disk, locked).await) })?;
    if json {
        say_json(&findings)?;
    } else {
        for Finding { check, verdict, detail } in &findings {
            say!("{:<8} {check:<12} {detail}", word(verdict));
        }
    }
    match findings.iter().filter(|finding| finding.verdict == Verdict::Failed).count() {
        0 => Ok(()),
        failures => bail!("{failures} check(s) failed; each says what to do"),
    }
}
