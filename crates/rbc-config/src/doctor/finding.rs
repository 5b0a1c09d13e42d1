//! The outcome of one check.

use std::fmt::Display;

use serde::Serialize;

use crate::redact;

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    /// What was found and, unless that is as it should be, what to do.
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Skipped,
    Warning,
    Failed,
}

impl Verdict {
    pub(super) fn on(self, check: &'static str, detail: impl Display) -> Finding {
        Finding { check, verdict: self, detail: redact::text(&format!("{detail:#}")) }
    }
}
