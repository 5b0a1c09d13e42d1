//! Fills a volume that has never been used. Its record says how far that has got.

use std::sync::Arc;

use rbc_recovery::Filling;
use rbc_types::{BLOCK_BYTES, BlockDevice, Blocks, DeviceError, Digest, Plaintext};

use super::job::{Job, checkpoint};
use crate::Volume;
use crate::context::Context;

pub struct Fill(Job);

impl Fill {
    /// Fails if the volume holds data, other than that of an unfinished fill.
    pub(crate) async fn begin(cx: &Arc<Context>, volume: Arc<Volume>) -> Result<Self, String> {
        let fill = Self(Job::begin(cx, volume).await?);
        fill.look().await.map(|_| fill)
    }

    /// Whether no block holds data, with every write so far. Unlike a fill, it runs beside a snapshot.
    pub(crate) async fn is_blank(cx: &Context, volume: &Volume) -> Result<bool, String> {
        Ok(checkpoint(cx, volume).await?.1 == Digest::default())
    }

    /// `None` if the volume is open, and has only zeros.
    async fn look(&self) -> Result<Option<Filling>, String> {
        let filling = self.0.record(|_| Ok(())).await?.filling;
        if filling.is_none() && !Self::is_blank(&self.0.cx, &self.0.volume).await? {
            return Err(
                "the volume holds data, so it is left as it is; fill a new one from `rbc init`"
                    .into(),
            );
        }
        Ok(filling)
    }

    /// Keeps the volume closed from now on. Call it once nothing else can write. It returns what an
    /// earlier fill has left, or `None` if there are only zeros.
    pub async fn close_volume(&self) -> Result<Option<Filling>, String> {
        let earlier = self.look().await?;
        if earlier.is_none() {
            self.note(Some(Filling::default())).await?;
        }
        Ok(earlier)
    }

    pub fn blocks(&self) -> u64 {
        self.0.volume.blocks()
    }

    pub async fn write(&self, start: u64, data: Plaintext) -> Result<(), String> {
        let written = self.0.volume.write(start.saturating_mul(BLOCK_BYTES), data, false).await;
        written.map_err(|error| self.explain(error))
    }

    pub async fn zero(&self, blocks: Blocks) -> Result<(), String> {
        let [offset, end] = [blocks.start, blocks.end].map(|it| it.saturating_mul(BLOCK_BYTES));
        let zeroed = self.0.volume.zero(offset, end.saturating_sub(offset), false).await;
        zeroed.map_err(|error| self.explain(error))
    }

    /// Flushes, and then records how far the fill has got. `None` ends it, and opens the volume.
    pub async fn note(&self, filling: Option<Filling>) -> Result<(), String> {
        self.0.flush().await?;
        let flushed = self.0.volume.write_index();
        let filling =
            filling.map(|it| Filling { hash: it.hash.map(|it| self.mac(it)), flushed, ..it });
        let noted = self.0.record(move |record| {
            record.filling = filling;
            Ok(())
        });
        noted.await.map(drop)
    }

    /// Whether that is the hash in the last note.
    pub fn has_noted(&self, hash: Digest) -> bool {
        self.0.cx.register.record().filling.is_some_and(|it| it.hash == Some(self.mac(hash)))
    }

    /// With the hash itself, the ledger's store could test guesses at the plaintext.
    fn mac(&self, hash: Digest) -> Digest {
        self.0.cx.keys.image.sign(&hash.0)
    }

    /// Call it before the volume gets a device. A change that was given up may still be on its way
    /// to the ledger. And a record from during the fill must never pass for the present one, or the
    /// fill would go on over the application's data.
    pub async fn end(self) {
        if self.0.cx.register.update(|_| Ok(())).await.is_ok_and(|it| it.filling.is_none()) {
            self.0.volume.renew_ballot().await;
        }
    }

    fn explain(&self, error: DeviceError) -> String {
        if error == DeviceError::Failed { self.0.closed() } else { error.to_string() }
    }
}
