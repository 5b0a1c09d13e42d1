//! What the store's tasks and jobs share: the state, the tree, and the ways to change the disk.

use std::io;
use std::ops::Deref;
use std::sync::{Arc, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use bytes::Bytes;
use rbc_crypto::{Cipher, Keys};
use rbc_types::{BLOCK, Blocks, Disk, Durability, FinalMark, Runtime, RwLock, timeout};

use crate::contents::format;
use crate::integrity::Integrity;
use crate::replay::Replay;
use crate::scheduler::{Class, Scheduler};
use crate::signals::{Signals, Wake};
use crate::sources::Sources;
use crate::state::State;
use crate::superblock::Superblock;
use crate::tree::{Root, Tree};
use crate::watched::WatchedDisk;
use crate::{Layout, Options, StoreError};

pub(crate) struct Core {
    scheduler: Arc<Scheduler>,
    runtime: Arc<dyn Runtime>,
    keys: Arc<Keys>,
    cipher: Arc<Cipher>,
    layout: Layout,
    tree: Tree,
    integrity: Arc<Integrity>,
    state: Arc<RwLock<State>>,
    signals: Arc<Signals>,
    /// What the disk's superblocks say, and the address of a copy that does. Held while they are rewritten.
    superblock: tokio::sync::Mutex<(Superblock, u64)>,
    /// The kernel reports a failed sync to one caller only, so syncs take turns.
    syncer: tokio::sync::Mutex<()>,
}

impl Core {
    pub(crate) async fn open(
        disk: Arc<dyn Disk>,
        keys: Arc<Keys>,
        runtime: Arc<dyn Runtime>,
        options: Options,
    ) -> io::Result<Self> {
        let disk = WatchedDisk::new(disk, runtime.clone());
        let blocks = disk.blocks()?;
        let (superblock, newest) = match Superblock::read(&disk, &keys).await? {
            Some(superblock) => superblock,
            None => (format(&disk, &keys, &*runtime, options.journal_blocks).await?, blocks - 1),
        };
        let cipher = Arc::new(Cipher::new(keys.clone(), runtime.clone()));
        let replay = Replay::read(&disk, &keys, &cipher, &superblock).await;
        let (layout, signals) = (superblock.layout(), Arc::<Signals>::default());
        let integrity = Arc::new(Integrity::new(runtime.clone()));
        let state = State::new(&superblock, replay, blocks, options.buffer_bytes, signals.clone());
        let state = Arc::new(RwLock::new(state));
        let shared = state.clone();
        let is_pressed = Box::new(move || shared.read().is_pressed());
        let scheduler = Arc::new(Scheduler::new(disk, runtime.clone(), is_pressed));
        let tree = Tree::new(
            scheduler.clone(),
            integrity.clone(),
            layout,
            options.cache_bytes,
            Sources::new(runtime.clone()),
        );
        Ok(Self {
            scheduler,
            runtime,
            keys,
            cipher,
            layout,
            tree,
            integrity,
            state,
            signals,
            superblock: (superblock, newest).into(),
            syncer: ().into(),
        })
    }

    /// For the rare requests that need no turn, and for what the disk has shown of its health.
    pub(crate) fn disk(&self) -> &WatchedDisk {
        self.scheduler.unscheduled()
    }

    pub(crate) fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub(crate) fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    pub(crate) fn keys(&self) -> &Keys {
        &self.keys
    }

    pub(crate) fn cipher(&self) -> &Arc<Cipher> {
        &self.cipher
    }

    pub(crate) fn layout(&self) -> Layout {
        self.layout
    }

    pub(crate) fn tree(&self) -> &Tree {
        &self.tree
    }

    pub(crate) fn integrity(&self) -> &Integrity {
        &self.integrity
    }

    pub(crate) fn lock(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write()
    }

    /// The same lock, shared with others who only look.
    pub(crate) fn look(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    /// The top of the last completed checkpoint.
    pub(crate) fn root(&self) -> Root {
        self.lock().leaves().root()
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.layout.capacity(self.lock().disk_blocks())
    }

    pub(crate) fn fail(&self, error: io::Error) -> StoreError {
        self.lock().fail(error)
    }

    /// Waits until `ready`, unless the disk fails first.
    pub(crate) async fn wait(
        &self,
        wake: Wake,
        ready: impl Fn(&State) -> bool,
    ) -> Result<(), StoreError> {
        let check = || {
            let state = self.look();
            state.check().map(|()| ready(&state).then_some(())).transpose()
        };
        self.signals.get(wake).wait_for(check).await
    }

    /// The same, but for at most `limit`.
    pub(crate) async fn linger(
        &self,
        limit: Duration,
        wake: Wake,
        ready: impl Fn(&State) -> bool,
    ) -> Result<(), StoreError> {
        timeout(self.runtime(), limit, self.wait(wake, ready)).await.unwrap_or(Ok(()))
    }

    /// Writes `data` to one run of `addresses` after another.
    pub(crate) async fn write(
        &self,
        class: Class,
        addresses: impl Iterator<Item = Blocks>,
        mut data: Bytes,
        durability: Durability,
    ) -> Result<(), StoreError> {
        for run in addresses {
            let part = data.split_to((run.end - run.start) as usize * BLOCK);
            let written = self.scheduler.write(class, run.start, part, durability).await;
            written.map_err(|error| self.fail(error))?;
        }
        Ok(())
    }

    /// Makes every completed write durable.
    pub(crate) async fn sync(&self) -> Result<(), StoreError> {
        let _turn = self.syncer.lock().await;
        let placed = self.lock().write_back().placed();
        self.disk().sync().await.map_err(|error| self.fail(error))?;
        let mut state = self.lock();
        state.check()?;
        state.write_back_mut().end_sync(placed);
        Ok(())
    }

    /// The superblocks are not rewritten while this is held.
    pub(crate) async fn superblock(&self) -> impl Deref<Target = Superblock> {
        tokio::sync::MutexGuard::map(self.superblock.lock().await, |(superblock, _)| superblock)
    }

    pub(crate) async fn update_superblock(
        &self,
        change: impl FnOnce(&mut Superblock) + Send,
    ) -> Result<(), StoreError> {
        let mut both = self.superblock.lock().await;
        self.lock().check()?;
        self.write_superblock(&mut both, change).await
    }

    /// Even a disk that has failed is tried. A mark is an answer, and claims nothing of the disk (R4).
    pub(crate) async fn replace_marks(&self, marks: Vec<FinalMark>) -> Result<(), StoreError> {
        let mut both = self.superblock.lock().await;
        self.write_superblock(&mut both, |superblock| superblock.marks.clone_from(&marks)).await?;
        self.lock().set_marks(marks);
        Ok(())
    }

    async fn write_superblock(
        &self,
        (superblock, newest): &mut (Superblock, u64),
        change: impl FnOnce(&mut Superblock) + Send,
    ) -> Result<(), StoreError> {
        change(superblock);
        superblock.generation = superblock.generation.saturating_add(1);
        let blocks = self.lock().disk_blocks();
        superblock
            .write(self.disk(), &self.keys, blocks, newest)
            .await
            .map_err(|error| self.fail(error))
    }
}
