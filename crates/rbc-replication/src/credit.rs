//! The two ends of one stream of batches. The backup grants bytes, and the primary spends them.

use std::sync::Arc;

use rbc_crypto::Batch;
use rbc_types::{Ballot, WriteIndex};

use crate::Window;

/// While credit is short, each time this much more is free is worth an acknowledgement of its own,
/// or a quarter of a smaller buffer.
const CREDIT_STEP_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    /// The backup has every batch up to here in memory.
    pub index: WriteIndex,
    /// The primary may start a batch while it has sent fewer bytes than this on this stream.
    pub credit: u64,
    /// Its journal has every batch up to here. No flush depends on it.
    pub journaled: WriteIndex,
}

/// The primary's end.
#[derive(Default)]
pub struct Flow {
    /// `None` until the first acknowledgement has said where to begin.
    sent: Option<WriteIndex>,
    sent_bytes: u64,
    credit: u64,
}

/// The backup's end.
#[derive(Default)]
pub struct Grant {
    received_bytes: u64,
    /// The room that the last acknowledgement granted. `None` before the first.
    granted: Option<u64>,
}

impl Flow {
    /// Returns whether the stream was out of credit, so that a batch may be waiting.
    pub fn credit(&mut self, ack: Ack) -> bool {
        let was_blocked = self.sent_bytes >= self.credit;
        self.sent.get_or_insert(ack.index);
        self.credit = self.credit.max(ack.credit);
        was_blocked
    }

    /// Takes the batch of `ballot` that continues the stream, if there is one and credit for it.
    pub fn send(&mut self, ballot: Ballot, window: &Window) -> Option<Arc<Batch>> {
        let sent = self.sent.filter(|_| self.sent_bytes < self.credit)?;
        let batch = window.after(sent).next()?;
        let header = batch.header();
        if header.ballot != ballot || header.previous.index != sent {
            return None;
        }
        (self.sent, self.sent_bytes) = (Some(header.last), self.sent_bytes + batch.cost());
        Some(batch.clone())
    }
}

impl Grant {
    /// Whether the first acknowledgement has gone, which waits for nothing.
    pub fn has_begun(&self) -> bool {
        self.granted.is_some()
    }

    /// While credit is short, how much free room is worth telling the primary of unasked.
    pub fn awaited_room(&self, buffer_bytes: u64) -> Option<u64> {
        let short = self.granted.filter(|granted| *granted < buffer_bytes / 2)?;
        Some(short + CREDIT_STEP_BYTES.min(buffer_bytes / 4))
    }

    pub fn receive(&mut self, batch: &Batch) {
        self.received_bytes += batch.cost();
    }

    pub fn acknowledge(
        &mut self,
        index: WriteIndex,
        journaled: WriteIndex,
        free_bytes: u64,
    ) -> Ack {
        self.granted = Some(free_bytes);
        Ack { index, credit: self.received_bytes + free_bytes, journaled }
    }
}
