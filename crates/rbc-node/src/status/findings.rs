//! What one look at the ledger, the nodes and this process has shown.

use std::sync::Arc;

use rbc_recovery::{Blocked, Record};
use rbc_store::Health;

use crate::{NodeStatus, Probed};

pub(super) struct Findings {
    pub(super) record: Arc<Record>,
    pub(super) nodes: Vec<NodeStatus>,
    /// The nodes that answered.
    pub(super) probed: Vec<Probed>,
    pub(super) is_open: bool,
    /// Why the volume cannot open without the operator.
    pub(super) blocked: Option<Blocked>,
    /// Some disk is of another history, and stays out until the operator chooses.
    pub(super) has_astray: bool,
    pub(super) ledger_error: Option<String>,
    pub(super) ledger_warning: Option<String>,
    /// The ledger answers, but not with the record.
    pub(super) is_lost: bool,
    pub(super) is_ledger_unproved: bool,
    pub(super) own: Probed,
    pub(super) health: Health,
    pub(super) is_copying: bool,
    pub(super) reads_wait: bool,
    /// Why its last attempt at a ballot did not finish.
    pub(super) obstacle: Option<String>,
}
