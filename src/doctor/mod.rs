//! `rbc doctor`. It changes no disk, key or record.

mod exposure;
mod machine;
mod volume;

use std::fmt::Display;
use std::path::Path;

use anyhow::bail;
use rbc_daemon::word;
use serde::Serialize;

use crate::cli::{Common, NodeArg};
use crate::target::Target;
use crate::{block_on, config, redact, say};

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    /// What was found and, unless that is as it should be, what to do.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Skipped,
    Warning,
    Failed,
}

impl Verdict {
    fn on(self, check: &'static str, detail: impl Display) -> Finding {
        Finding { check, verdict: self, detail: redact::text(&format!("{detail:#}")) }
    }
}

pub(crate) fn run(
    common: &Common,
    node: NodeArg,
    disk: Option<&Path>,
    json: bool,
    locked: &std::io::Result<()>,
) -> anyhow::Result<()> {
    let has_volume = common.config.is_some() || !config::installed().is_empty();
    let target = has_volume.then(|| Target::find(common, node)).transpose()?;
    let findings = block_on(async {
        let mut findings = machine::examine(locked).await;
        findings.extend(match &target {
            Some(target) => volume::examine(target, disk).await,
            None => volume::examine_without(disk).await,
        });
        Ok(findings)
    })?;
    if json {
        say!("{}", serde_json::to_string_pretty(&findings)?);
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
