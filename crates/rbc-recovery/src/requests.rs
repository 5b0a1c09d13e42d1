//! What a proposer asks of other nodes in step 3. Each request is for one process, `to`.

use rbc_types::{Ballot, Digest, Identity, Position, Reach, WriteIndex};

use crate::{Configuration, NodeEntry, Report};

/// Has the source hold the designated state on its disk.
#[derive(Clone, Debug)]
pub struct Settle {
    pub ballot: Ballot,
    pub to: Identity,
    pub position: Position,
    pub floor: WriteIndex,
    /// Another state is left behind for this one, so its tree must be seen to be there.
    pub check_tree: bool,
    pub size: u64,
}

/// Has a node that is passed over check the source, wherever their copies differ (R16).
#[derive(Clone, Debug)]
pub struct Audit {
    pub ballot: Ballot,
    pub to: Identity,
    pub size: u64,
    pub source: NodeEntry,
    pub root: Digest,
}

/// Has a node reach the designated state, and take the opening batch.
#[derive(Clone, Debug)]
pub struct Reconfigure {
    pub ballot: Ballot,
    pub to: Identity,
    /// From MatchB. It tells the node whether its disk may be overwritten.
    pub active: Option<Configuration>,
    pub size: u64,
    pub source: NodeEntry,
    pub parent: Reach,
    /// `None` when a live primary keeps only members that have followed it all along.
    pub root: Option<Digest>,
}

/// How a node reaches the designated state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// It has followed the proposer there.
    Followed,
    /// It is there if its copy settles at this root. Otherwise it must copy.
    Verify(Digest),
    /// By tree comparison, unless its own copy still counts (R10).
    Copy(Digest),
}

impl Reconfigure {
    /// For the node of `report`, once it has replayed what it may as a live member. `None` if it cannot join.
    pub fn way(&self, report: &Report) -> Option<Way> {
        let (active, Reach { position, whole }) = (self.active.as_ref(), self.parent);
        let Some(root) = self.root else {
            let has_followed = report.is_live_member(active) && report.is_at(position);
            return has_followed.then_some(Way::Followed);
        };
        // Missing data is better fetched now, if that is allowed, than left to the scrub.
        let has_data = report.supply(position.ballot).is_some_and(|(_, held)| held >= whole);
        let stays = report.is_at(position) && (has_data || report.is_protected(active));
        Some(if stays { Way::Verify(root) } else { Way::Copy(root) })
    }
}
