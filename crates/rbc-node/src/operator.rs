//! What only an operator may ask for: a takeover, and growth.

use std::sync::Arc;

use futures::future::join_all;
use rbc_recovery::Record;
use rbc_types::BLOCK_BYTES;

use crate::Node;

impl Node {
    /// Makes this node try to become the primary, or stop trying.
    pub fn set_takeover(&self, wanted: bool) {
        let serving = self.volume().is_some();
        self.state.lock().takeover = wanted && !serving;
    }

    /// Grows the volume to `blocks`, or to what its smallest disk holds, and returns the new size.
    pub async fn grow(self: &Arc<Self>, blocks: Option<u64>) -> Result<u64, String> {
        let record = self.register.refresh().await.map_err(|error| error.to_string())?;
        let volume = self.volume().ok_or_else(|| {
            format!(
                "only the serving primary can grow the volume; run this on node {:?}",
                record.primary_name()
            )
        })?;
        let resizes = record.nodes.iter().map(|node| async move {
            let capacity = self.within(self.settings.timeout, self.peer(node).resize()).await;
            capacity.map(|capacity| (capacity, &node.name)).map_err(|error| {
                format!("node {:?} must be running for the volume to grow: {error}", node.name)
            })
        });
        let capacities: Vec<_> = join_all(resizes).await.into_iter().collect::<Result<_, _>>()?;
        let (capacity, smallest) = capacities.into_iter().min().unwrap_or((0, &self.me.name));
        let (old, new) = (record.blocks.unwrap_or_default(), blocks.unwrap_or(capacity));
        if new < old {
            return Err(format!("the volume has {} bytes, and cannot shrink", old * BLOCK_BYTES));
        }
        if new > capacity {
            return Err(format!(
                "the disk of node {smallest:?} holds only {} bytes of data; enlarge it first",
                capacity * BLOCK_BYTES
            ));
        }
        // Leaves past the old end count as lost if the page over them ever was.
        if new > volume.blocks() {
            volume.erase(volume.blocks()..new, true).await.map_err(|error| error.to_string())?;
        }
        let grow = |record: &mut Record| {
            record.blocks = record.blocks.max(Some(new));
            Ok(())
        };
        self.register.update(grow).await.map_err(|error| error.to_string())?;
        volume.set_blocks(new);
        Ok(new)
    }
}
