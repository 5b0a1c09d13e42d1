//! Looks into the running processes: which have every flushed write, and whether their trees agree.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rbc_node::{Node, Volume};
use rbc_store::Store;
use rbc_testkit::SimRuntime;
use rbc_types::{Digest, Identity, Position};

use crate::SimLedger;

#[derive(Default)]
pub(crate) struct Copies {
    pub(crate) processes: BTreeMap<Identity, Running>,
    /// The processes that are known to have had the last flush that completed.
    pub(crate) current: Vec<Identity>,
    /// The nodes that some flush has completed without, since this was last cleared.
    pub(crate) left_behind: BTreeSet<String>,
    /// Each node's newest process.
    pub(crate) newest: BTreeMap<String, Identity>,
    pub(crate) ledger: SimLedger,
    roots: BTreeMap<Position, Digest>,
}

pub(crate) struct Running {
    pub(crate) name: String,
    pub(crate) runtime: Arc<SimRuntime>,
    pub(crate) node: Arc<Node>,
    pub(crate) store: Arc<Store>,
    /// It has written its final mark, or had none to write.
    pub(crate) has_stopped: bool,
}

impl Running {
    pub(crate) fn has_crashed(&self) -> bool {
        self.runtime.is_dead() && !self.has_stopped
    }
}

impl Copies {
    /// Call it when a flush of `volume` has completed. The primary comes first in `current`.
    pub(crate) fn flushed(&mut self, volume: &Volume) {
        let (active, index) = (volume.configuration(), volume.write_index());
        self.current.clear();
        for member in active.members() {
            let store = &self.processes[&member.identity].store;
            let is_needed = *member == active.primary || active.backups.len() <= active.f;
            if is_needed || store.standing().head.position.index >= index {
                self.current.push(member.identity);
            }
            let (position, root) = store.last_checkpoint();
            // Once a later ballot is proposed, some of them may be on their way out.
            if position.ballot == active.ballot() && position.ballot == self.ledger.last_proposed()
            {
                let first = *self.roots.entry(position).or_insert(root);
                assert_eq!(first, root, "members have different roots at {position:?}");
            }
        }
        for Running { name, .. } in self.processes.values() {
            if active.members().all(|member| member.name != *name) {
                self.left_behind.insert(name.clone());
            }
        }
    }
}
