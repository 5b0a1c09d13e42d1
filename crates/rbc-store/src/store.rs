//! The store as a node sees it. Each method passes on to the state, or to the job that does it.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use rbc_crypto::{Batch, Cipher, Extent, Keys, Leaf};
use rbc_types::{
    Ballot, Blocks, Digest, Disk, FinalMark, Offer, Plaintext, Position, Reach, Runtime, Standing,
    Throttle, WriteIndex,
};

use crate::core::Core;
use crate::signals::Wake;
use crate::state::confirm;
use crate::{
    Duty, Health, PageRequest, Sequence, Source, StoreError, Urgent, audit, checkpoint, copy,
    flaws, hold, holes, journal_writer, placer, read, scrub, sealed, serve, spot_check,
};

/// One node's copy of a volume.
pub struct Store {
    core: Arc<Core>,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The budget of the tree's page cache.
    pub cache_bytes: u64,
    /// Writers wait while this much is not yet in place.
    pub buffer_bytes: u64,
    /// Used when formatting. A disk keeps the size that it was formatted with.
    pub journal_blocks: u64,
}

impl Options {
    pub const DEFAULT: Self =
        Self { cache_bytes: 128 << 20, buffer_bytes: 32 << 20, journal_blocks: 12_288 };
}

impl Store {
    /// Reads the checkpoint and the journal, and writes nothing until [`Store::settle`]. A disk
    /// without an authentic superblock is formatted as an empty copy that claims nothing (R13).
    pub async fn open(
        disk: Arc<dyn Disk>,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
        options: Options,
    ) -> io::Result<Arc<Self>> {
        let core = Arc::new(Core::open(disk, keys, runtime.clone(), options).await?);
        runtime.spawn(Box::pin(journal_writer::run(core.clone()).map(drop)));
        runtime.spawn(Box::pin(placer::run(core.clone())));
        runtime.spawn(Box::pin(hold::sync_on_demand(core.clone())));
        runtime.spawn(Box::pin(checkpoint::run(core.clone())));
        runtime.spawn(Box::pin(holes::give_back(core.clone()).map(drop)));
        runtime.spawn(Box::pin(flaws::retry(core.clone())));
        runtime.spawn(Box::pin(flaws::reread_journal(core.clone())));
        Ok(Arc::new(Self { core }))
    }

    pub fn cipher(&self) -> &Cipher {
        self.core.cipher()
    }

    /// The largest volume that fits, in blocks.
    pub fn capacity(&self) -> u64 {
        self.core.capacity()
    }

    /// Takes up space that has been added to the disk, and returns the new capacity.
    pub async fn resize(&self) -> Result<u64, StoreError> {
        let blocks = self.core.disk().blocks().map_err(|error| self.core.fail(error))?;
        if blocks > self.core.lock().disk_blocks() {
            self.core.update_superblock(|_| self.core.lock().grow(blocks)).await?;
        }
        Ok(self.capacity())
    }

    /// The newest batch taken, in memory. It outlives a failure of the disk.
    pub fn standing(&self) -> Standing {
        self.core.lock().standing()
    }

    /// What this copy can supply: nothing once its disk has failed, or while it is overwritten.
    pub fn offer(&self) -> Option<Offer> {
        self.core.lock().offer()
    }

    /// Where this disk will be at least after a crash, unless it claims nothing or is overwritten.
    pub fn journaled(&self) -> Option<Position> {
        let state = self.core.look();
        Some(state.journal().position().min(state.offer()?.standing.head.position))
    }

    /// The final marks on this disk.
    pub fn marks(&self) -> Vec<FinalMark> {
        self.core.lock().marks()
    }

    /// It tries even if the disk has failed.
    pub async fn replace_marks(&self, marks: Vec<FinalMark>) -> Result<(), StoreError> {
        self.core.replace_marks(marks).await
    }

    pub fn health(&self) -> Health {
        Health {
            read_error: self.core.disk().read_error(),
            request_age: self.core.disk().request_age(),
            integrity_failures: self.core.integrity().failures(),
            ..self.core.lock().health()
        }
    }

    /// Fails if this copy cannot go on following a primary: its disk has failed, or it lacks a
    /// page that will not come, so that only a tree comparison can mend it.
    pub fn can_follow(&self) -> Result<(), StoreError> {
        let state = self.core.lock();
        state.check()?;
        let is_stuck = state.leaves().missing_page().is_some_and(|missing| missing.is_everywhere);
        if is_stuck { Err(StoreError::PageMissing) } else { Ok(()) }
    }

    /// The size of the write-back buffer.
    pub fn buffer_bytes(&self) -> u64 {
        self.core.lock().write_back().limit()
    }

    /// How many more bytes of batches fit in the write-back buffer.
    pub fn free_bytes(&self) -> u64 {
        self.core.lock().write_back().free_bytes()
    }

    /// Waits until [`Store::free_bytes`] is at least `bytes`, or half the buffer if that is less.
    pub async fn room(&self, bytes: u64) -> Result<(), StoreError> {
        self.core.wait(Wake::Room, |state| state.write_back().has_room(bytes)).await
    }

    /// Whether [`Store::room`] would succeed at once.
    pub fn has_room(&self, bytes: u64) -> bool {
        let state = self.core.look();
        state.check().is_ok() && state.write_back().has_room(bytes)
    }

    /// Makes a write readable, ahead of its batch.
    pub fn stage(&self, extent: &Extent) {
        self.core.lock().stage(extent);
    }

    /// Takes the next batch. Panics unless it has one extent for each write staged since the last.
    pub fn append(&self, batch: Arc<Batch>) -> Sequence {
        self.core.lock().append(self.core.keys(), batch, false)
    }

    /// The same for a batch that a flush waits for. No other thread is woken to journal it.
    pub fn append_urgent(&self, batch: Arc<Batch>) -> Urgent<'_> {
        let sequence = self.core.lock().append(self.core.keys(), batch, true);
        Urgent::new(&self.core, sequence)
    }

    /// Takes a batch from another node, if it continues this copy.
    pub fn apply(&self, batch: Arc<Batch>) -> Result<Sequence, StoreError> {
        self.core.lock().apply(self.core.keys(), self.core.tree(), batch)
    }

    /// Waits until the disk holds every batch up to `sequence`: each has a durable journal record,
    /// and durable data in the journal or in place.
    pub async fn hold(&self, sequence: Sequence) -> Result<(), StoreError> {
        hold::hold(&self.core, sequence).await
    }

    /// The plaintext of `blocks`, which count as damaged beyond the capacity. Panics if it is
    /// empty.
    pub async fn read(&self, blocks: Blocks) -> Result<Plaintext, StoreError> {
        read::read_for_client(&self.core, blocks).await
    }

    /// Runs from the start of `blocks` on, each with whether it is a hole. It may stop early.
    pub async fn map(&self, blocks: Blocks) -> Vec<(Blocks, bool)> {
        holes::map(&self.core, blocks).await
    }

    /// The position of the last completed checkpoint, and its root.
    pub fn last_checkpoint(&self) -> (Position, Digest) {
        let root = self.core.root();
        (root.position, root.hash)
    }

    /// Whether the primary should flag its next batch as a checkpoint.
    pub fn checkpoint_is_due(&self) -> bool {
        self.core.lock().checkpoint_is_due()
    }

    /// Has everything taken so far checkpointed, on this node alone. Panics if that would take in
    /// a write that is only staged.
    pub fn begin_checkpoint(&self) {
        self.core.lock().begin_checkpoint();
    }

    /// Does the same, waits for it, and returns the root.
    ///
    /// The first call also carries out the replay: writes after `floor` whose data never reached
    /// the disk are dropped, and those up to it are kept as damaged blocks.
    pub async fn settle(&self, floor: WriteIndex) -> Result<Digest, StoreError> {
        checkpoint::settle(&self.core, floor).await
    }

    /// Keeps the pages of the checkpoint at `index`, which is the primary's last completed one, by
    /// staying at most one checkpoint ahead. A primary that loses a page can use no other version.
    /// With `None`, checkpoints go on freely.
    pub fn keep_checkpoint(&self, index: Option<WriteIndex>) {
        self.core.lock().leaves_mut().keep(index);
    }

    /// Waits for the checkpoints that have begun, unless one finds a page missing. They no longer
    /// wait for the primary's.
    pub async fn checkpoints_done(&self) -> Result<(), StoreError> {
        checkpoint::all_done(&self.core).await
    }

    /// Notes on the disk that the ballot of that `opening` batch has been activated, so that it no
    /// longer ranks as its parent.
    pub async fn confirm_opening(&self, opening: Position) -> Result<(), StoreError> {
        self.checkpoints_done().await?;
        self.core
            .update_superblock(|superblock| confirm(&mut superblock.standing, opening))
            .await?;
        self.core.lock().confirm_opening(opening);
        Ok(())
    }

    /// Makes durable all that it can, before a stop. Taking a batch afterwards panics. If the
    /// journal has no room for the last batches, it returns the position that the disk ends at.
    pub async fn finish(&self) -> Result<Option<Position>, StoreError> {
        checkpoint::finish(&self.core).await
    }

    /// Passes down the discards that are still waiting, which a restart would forget.
    pub async fn give_back(&self) {
        holes::give_back_now(&self.core).await.ok();
    }

    /// Sets the nodes that repairs ask, in order.
    pub fn set_sources(&self, sources: Vec<Arc<dyn Source>>) {
        self.core.tree().sources().set(sources);
    }

    /// Says whether backups follow this copy, and so must have the same tree.
    pub fn set_followed(&self, is_followed: bool) {
        self.core.lock().set_followed(is_followed);
    }

    pub fn set_duty(&self, duty: Duty) {
        self.core.lock().set_duty(duty);
    }

    /// The ciphertext of `runs` for another node, which verifies it.
    pub async fn serve_blocks(&self, runs: &[Blocks]) -> Result<Bytes, StoreError> {
        serve::blocks(&self.core, runs).await
    }

    /// The verified ciphertext of some blocks of one leaf page, which ascend, from this disk or
    /// another node. `None` for one that no longer has that leaf.
    pub async fn sealed(&self, wanted: &[(u64, Leaf)]) -> Result<Vec<Option<Bytes>>, StoreError> {
        sealed::sealed(&self.core, wanted).await
    }

    /// Reads `runs` for a node that is about to give up its own version of them. False if one, or
    /// a page over it, is damaged here, unless the operator has given it up.
    pub async fn verify_blocks(&self, runs: &[Blocks]) -> Result<bool, StoreError> {
        serve::verify(&self.core, runs).await
    }

    /// A tree page for another node. An error means that this node may have it later.
    pub async fn serve_page(&self, request: PageRequest) -> Result<Option<Bytes>, StoreError> {
        serve::page(&self.core, request).await
    }

    /// Fails unless `source`, whose tree has this `root`, can read everything that a tree
    /// comparison would replace here. The cost follows what differs.
    pub async fn audit(
        &self,
        source: &dyn Source,
        size: u64,
        root: Digest,
    ) -> Result<(), StoreError> {
        audit::audit(&self.core, source, size, root).await
    }

    /// The smallest size that covers every written block. Under a lost page, any may be written.
    pub async fn written_end(&self) -> u64 {
        audit::written_end(&self.core).await
    }

    /// Becomes the copy that `source` has at `reach`, whose tree has this `root`, for `ballot` to
    /// open from.
    pub async fn copy_exactly(
        &self,
        source: &dyn Source,
        size: u64,
        root: Digest,
        reach: Reach,
        ballot: Ballot,
    ) -> Result<(), StoreError> {
        copy::compare(&self.core, source, size, root, false).await?;
        copy::adopt(&self.core, root, reach, ballot).await
    }

    /// The ballot of the last [`Store::copy_exactly`] on this disk, or 0.
    pub async fn copied_for(&self) -> Ballot {
        self.core.superblock().await.copied_for
    }

    /// Gets close to a `source` that is still taking writes, and claims no position afterwards.
    pub async fn copy_roughly(
        &self,
        source: &dyn Source,
        size: u64,
        root: Digest,
    ) -> Result<(), StoreError> {
        copy::compare(&self.core, source, size, root, true).await
    }

    /// For the time before a comparison, which the last scrub's progress says nothing about.
    pub fn reset_progress(&self) {
        self.core.lock().set_progress(0.0);
    }

    /// Scrubs the first `size` blocks. What it could not repair shows in [`Store::health`].
    pub async fn scrub(&self, size: u64, throttle: &Throttle) -> Result<(), StoreError> {
        scrub::scrub(&self.core, size, throttle).await
    }

    /// Whether a replay would find every batch that has been journaled. If not, only a checkpoint
    /// makes this disk hold them, and any later ones.
    pub async fn journal_is_intact(&self) -> bool {
        scrub::journal_is_intact(&self.core).await
    }

    /// Verifies one written block of the first `size`, and one of the pages or superblocks that
    /// lead to it. False if it finds new damage, which [`Store::take_suspicion`] then reports too.
    pub async fn spot_check(&self, size: u64) -> Result<bool, StoreError> {
        spot_check::spot_check(&self.core, size).await
    }

    /// Makes one request, which shows in [`Store::health`] if it hangs. Even a failed disk is
    /// tried, because a stop writes to it.
    pub async fn try_disk(&self) {
        self.core.disk().try_reading().await;
    }

    /// Writes the superblocks again, which shows a disk that still reads but takes no writes.
    pub async fn try_writing(&self) -> Result<(), StoreError> {
        self.core.update_superblock(|_| {}).await
    }

    /// Whether damage has turned up since the last call, so that there may be more.
    pub fn take_suspicion(&self) -> bool {
        self.core.tree().take_missed() | self.core.lock().damage_mut().take_suspicion()
    }

    /// Whether its checkpoint lacks a page, although later writes hide that from every read. A
    /// crash could drop those, and only the next checkpoint shows whether it can do without.
    pub fn hides_a_lost_page(&self) -> bool {
        self.health().damaged_blocks == 0 && self.core.tree().absent(|absent| absent.has_noticed())
    }

    /// Reads the tree from the root down, as far as is quick. That is where a lost page costs most.
    pub async fn check_top(&self, size: u64) -> Result<(), StoreError> {
        flaws::check_top(&self.core, size).await
    }

    pub fn is_flawed(&self) -> bool {
        self.core.lock().is_flawed(self.core.tree())
    }

    /// How many of the first `size` blocks [`Store::waive`] would give up.
    pub fn blocks_at_stake(&self, size: u64) -> u64 {
        flaws::blocks_at_stake(&self.core, size)
    }

    /// Gives up the damage that is known now, and no other. What turns up after all is still used.
    pub fn waive(&self) {
        self.core.lock().waive(self.core.tree());
    }

    /// Whether a checkpoint waits for a page that has been given up, because a backup may have it.
    pub fn awaits_waived_page(&self) -> bool {
        let missing = self.core.lock().leaves().missing_page();
        missing.is_some_and(|it| self.core.tree().absent(|absent| absent.is_waived(&it.page)))
    }
}
