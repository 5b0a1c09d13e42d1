//! Growing the volume, which only an operator asks for.

use futures::future::join_all;
use rbc_recovery::Record;
use rbc_types::BLOCK_BYTES;

use crate::context::Context;
use crate::replica::Replica;

pub(crate) async fn grow(
    cx: &Context,
    replica: &Replica,
    blocks: Option<u64>,
) -> Result<u64, String> {
    let record = cx.register.refresh().await.map_err(|error| error.to_string())?;
    let volume = replica.volume().ok_or_else(|| {
        format!(
            "only the serving primary can grow the volume; run this on node {:?}",
            record.primary_name()
        )
    })?;
    let resizes = record.nodes.iter().map(|node| async move {
        let capacity = cx.call(cx.timeouts.call, cx.peers.get(node).resize()).await;
        capacity.map(|capacity| (capacity, &node.name)).map_err(|error| {
            format!("node {:?} must be running for the volume to grow: {error}", node.name)
        })
    });
    let capacities: Vec<_> = join_all(resizes).await.into_iter().collect::<Result<_, _>>()?;
    let (capacity, smallest) = capacities.into_iter().min().unwrap_or((0, &cx.me.name));
    let (old, new) = (record.size().max(volume.blocks()), blocks.unwrap_or(capacity));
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
    if new > old {
        volume.erase(old..new, true).await.map_err(|error| error.to_string())?;
    }
    let grow = |record: &mut Record| {
        record.check_lead(cx.me.identity)?;
        record.blocks = record.blocks.max(Some(new));
        Ok(())
    };
    cx.register.update(grow).await.map_err(|error| error.to_string())?;
    // Until its ballot, no disk would show up a ledger that forgets the growth, so nothing is written there.
    volume.grows_to(new).await.map_err(|_| {
        "the new size is recorded, but the device has closed; it has that size when the volume reopens"
    })?;
    Ok(new)
}
