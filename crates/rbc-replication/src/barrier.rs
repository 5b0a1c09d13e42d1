//! When a flush or a FUA write may complete (R5).

use rbc_recovery::{Commit, Configuration};
use rbc_types::{Position, WriteIndex};

use crate::Quorum;

/// What a flush waits for next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// The primary's own disk. The backups are at work meanwhile.
    Disk,
    /// A configuration with enough backups, since the operator will have no anchor stand in for them.
    Blocked,
    /// The acknowledgements of `f` backups, or of all if there are fewer.
    Backups,
    /// The ledger. It comes last, so that an anchor never names what no disk holds.
    Anchor,
    Passed,
}

/// A flush in progress.
#[derive(Clone, Copy, Debug)]
pub struct Flush {
    /// The end of the batch that it cut.
    pub position: Position,
    /// The primary's disk is known to hold that batch.
    pub is_held: bool,
}

/// The operator's part in the rule.
#[derive(Clone, Copy, Debug)]
pub struct FlushRule {
    pub commit: Commit,
    pub block_on_backup_loss: bool,
}

impl Barrier {
    /// `quorum` and `anchored` tell how far the backups and the ledger are in the `active` configuration.
    pub fn of(
        Flush { position, is_held }: Flush,
        rule: FlushRule,
        active: &Configuration,
        quorum: &Quorum,
        anchored: WriteIndex,
    ) -> Self {
        // A later ballot of this primary has put all that came before it on every member's disk.
        let is_inherited = active.ballot() > position.ballot;
        let needs_disk = rule.commit != Commit::Memory || !active.is_replicated();
        if needs_disk && !is_held && !is_inherited {
            Self::Disk
        } else if rule.block_on_backup_loss && active.f > 0 && !active.is_replicated() {
            Self::Blocked
        } else if is_inherited {
            Self::Passed
        } else if quorum.replicated() < position.index {
            Self::Backups
        } else if active.anchors_flushes(rule.commit) && anchored < position.index {
            Self::Anchor
        } else {
            Self::Passed
        }
    }
}
