//! Verified reads, with repair from other nodes.

use std::pin::pin;
use std::sync::RwLockWriteGuard;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::{Either, select};
use rbc_crypto::{Leaf, MAX_BATCH_BLOCKS};
use rbc_types::{BLOCK, Blocks, Buffer, Plaintext};
use smallvec::{SmallVec, smallvec};

use crate::core::Core;
use crate::latencies::SMALL_BLOCKS;
use crate::layout::{FANOUT, runs, split};
use crate::salvage::{read_in_place, read_singly};
use crate::scheduler::Class;
use crate::signals::Wake;
use crate::spill::Spill;
use crate::state::State;
use crate::tree::{Page, Root};
use crate::{PageId, StoreError};

/// The waits before asking the other nodes again. They may be a little behind or ahead.
const REPAIR_RETRIES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(200), Duration::from_millis(800)];

/// The leaves of some blocks at one moment.
pub(crate) struct View {
    pub(crate) leaves: SmallVec<[Leaf; 2]>,
    root: Root,
    /// The ciphertext that was not yet in place, by offset in blocks.
    pub(crate) buffered: Vec<(usize, Bytes)>,
    /// Some leaves are marked lost only because their page is out of reach.
    partial: bool,
}

impl View {
    fn is_zero(&self) -> bool {
        self.leaves.iter().all(|leaf| *leaf == Leaf::ZERO)
    }

    fn needs_ciphertext(&self) -> bool {
        !self.is_zero() && !covers(&self.buffered, &(0..self.leaves.len() as u64))
    }
}

/// Blocks that no node has supplied.
pub(crate) struct Unreadable {
    pub(crate) blocks: Vec<u64>,
    /// What is wrong with the first.
    cause: String,
}

/// The byte range of block `number` in a buffer that begins with block `first`.
fn at(first: u64, number: u64) -> std::ops::Range<usize> {
    let start = (number - first) as usize * BLOCK;
    start..start + BLOCK
}

/// What a read has got, before it is verified.
enum Fetched {
    Here(Buffer),
    Elsewhere(Spill, Option<(Buffer, Duration)>),
}

/// [`read`] for a client. Most of its reads need one cached page and one request to this disk, and
/// take the short way.
pub(crate) async fn read_for_client(core: &Core, blocks: Blocks) -> Result<Plaintext, StoreError> {
    const CLASS: Class = Class::Client;
    let Some(view) = view_at_once(core, &blocks) else {
        return Box::pin(read(core, CLASS, blocks)).await;
    };
    let fetched = if !view.needs_ciphertext() {
        None
    } else if let Some(spill) = Spill::of(core, &blocks) {
        let answer = Box::pin(spill.fetch(core, &blocks)).await;
        Some(Fetched::Elsewhere(spill, answer))
    } else {
        let (home, count) = (core.layout().data(blocks.start), view.leaves.len());
        let mut sealed = match core.scheduler().read_for_client(home, count).await {
            Ok(sealed) => sealed,
            Err(_) => Box::pin(read_singly(&core.scheduler().queue(CLASS), home, count)).await.0,
        };
        lay_over(&mut sealed, &view.buffered);
        let (data, failed) = core.cipher().open(blocks.start, &view.leaves, sealed);
        if failed.is_empty() {
            return Ok(data);
        }
        return whole(Box::pin(recover_all(core, CLASS, blocks.start, data, failed)).await);
    };
    whole(Box::pin(open(core, CLASS, blocks, view, fetched)).await)
}

pub(crate) async fn read(
    core: &Core,
    class: Class,
    blocks: Blocks,
) -> Result<Plaintext, StoreError> {
    assert!(!blocks.is_empty(), "a read has blocks");
    whole(read_around_damage(core, class, blocks).await)
}

fn whole((data, damage): (Plaintext, Vec<Unreadable>)) -> Result<Plaintext, StoreError> {
    let first = damage.into_iter().next();
    first.map_or(Ok(data), |first| Err(StoreError::Damaged(first.blocks[0], first.cause)))
}

pub(crate) async fn read_around_damage(
    core: &Core,
    class: Class,
    blocks: Blocks,
) -> (Plaintext, Vec<Unreadable>) {
    let (view, fetched) = look_and_fetch(core, class, &blocks).await;
    open(core, class, blocks, view, fetched).await
}

async fn open(
    core: &Core,
    class: Class,
    blocks: Blocks,
    view: View,
    fetched: Option<Fetched>,
) -> (Plaintext, Vec<Unreadable>) {
    let mut sealed = match fetched {
        None if view.is_zero() => return (Buffer::zeroed(view.leaves.len()).into(), Vec::new()),
        None => Buffer::dirty(view.leaves.len()),
        Some(Fetched::Here(sealed)) => sealed,
        Some(Fetched::Elsewhere(spill, mut answer)) => {
            answer.iter_mut().for_each(|(sealed, _)| lay_over(sealed, &view.buffered));
            if let Some(data) = spill.open(core, blocks.start, &view.leaves, answer) {
                return (data, Vec::new());
            }
            Box::pin(ciphertext(core, class, blocks.clone(), &view.buffered)).await.0
        }
    };
    lay_over(&mut sealed, &view.buffered);
    let (data, failed) = core.cipher().open(blocks.start, &view.leaves, sealed);
    recover_all(core, class, blocks.start, data, failed).await
}

async fn recover_all(
    core: &Core,
    class: Class,
    first: u64,
    mut data: Plaintext,
    failed: Vec<u64>,
) -> (Plaintext, Vec<Unreadable>) {
    let mut damage = Vec::new();
    for chunk in failed.chunk_by(|a, b| a / MAX_BATCH_BLOCKS == b / MAX_BATCH_BLOCKS) {
        damage.extend(Box::pin(recover(core, class, chunk.to_vec(), first, &mut data)).await);
    }
    (data, damage)
}

/// The leaves of `blocks`, and their ciphertext unless the view makes that needless.
async fn look_and_fetch(core: &Core, class: Class, blocks: &Blocks) -> (View, Option<Fetched>) {
    let (mut looking, mut fetching) =
        (pin!(view_for(core, class, blocks)), pin!(fetch(core, class, blocks)));
    // A page that is not in the cache is read beside the data, unless that could waste much.
    let view = if blocks.end - blocks.start > SMALL_BLOCKS {
        looking.await
    } else {
        match select(&mut looking, &mut fetching).await {
            Either::Left((view, _)) => view,
            Either::Right((fetched, _)) => return (looking.await, Some(fetched)),
        }
    };
    if view.needs_ciphertext() { (view, Some(fetching.await)) } else { (view, None) }
}

async fn fetch(core: &Core, class: Class, blocks: &Blocks) -> Fetched {
    if class == Class::Client
        && let Some(spill) = Spill::of(core, blocks)
    {
        let answer = Box::pin(spill.fetch(core, blocks)).await;
        return Fetched::Elsewhere(spill, answer);
    }
    Fetched::Here(
        read_in_place(&core.scheduler().queue(class), core.layout(), blocks.clone()).await.0,
    )
}

fn covers(buffered: &[(usize, Bytes)], blocks: &Blocks) -> bool {
    let bytes: usize = buffered.iter().map(|(_, piece)| piece.len()).sum();
    bytes == (blocks.end - blocks.start) as usize * BLOCK
}

fn lay_over(data: &mut Buffer, buffered: &[(usize, Bytes)]) {
    for (offset, piece) in buffered {
        data[offset * BLOCK..][..piece.len()].copy_from_slice(piece);
    }
}

pub(crate) async fn view(core: &Core, blocks: &Blocks) -> View {
    view_for(core, Class::Background, blocks).await
}

/// The view, if `blocks` lie under one page, and that is cached or not needed.
fn view_at_once(core: &Core, blocks: &Blocks) -> Option<View> {
    let id = PageId::over(0, blocks.start);
    if blocks.is_empty() || blocks.end > id.span().end {
        return None;
    }
    let mut leaves = smallvec![Leaf::LOST; (blocks.end - blocks.start) as usize];
    // A bit for each leaf that is newer than the tree.
    let mut recent = 0_u128;
    let (root, buffered) = {
        let state = core.look();
        state.leaves().each_recent(blocks, |offset, leaf| {
            (leaves[offset], recent) = (leaf, recent | 1 << offset);
        });
        (state.leaves().root(), state.write_back().buffered(blocks))
    };
    if (recent.trailing_ones() as usize) < leaves.len() {
        let fill = |page: &Page| {
            let stored = &page.leaves()[(blocks.start % FANOUT) as usize..];
            let pairs = leaves.iter_mut().zip(stored).enumerate();
            pairs.filter(|(nth, _)| recent >> nth & 1 == 0).for_each(|(_, (to, from))| *to = *from);
        };
        core.tree().look_at_once(root.hash, id, fill)?;
    }
    Some(View { leaves, root, buffered, partial: false })
}

async fn view_for(core: &Core, class: Class, blocks: &Blocks) -> View {
    'again: loop {
        let mut known = vec![None; (blocks.end - blocks.start) as usize];
        let (root, buffered) = {
            let state = core.look();
            state.leaves().each_recent(blocks, |offset, leaf| known[offset] = Some(leaf));
            (state.leaves().root(), state.write_back().buffered(blocks))
        };
        let mut partial = false;
        for piece in split(blocks.clone(), FANOUT) {
            let wanted = &mut known
                [(piece.start - blocks.start) as usize..(piece.end - blocks.start) as usize];
            if wanted.iter().all(Option::is_some) {
                continue;
            }
            match core.tree().find_for(class, root, PageId::over(0, piece.start)).await {
                Ok(page) => {
                    for (leaf, stored) in
                        wanted.iter_mut().zip(&page.leaves()[(piece.start % FANOUT) as usize..])
                    {
                        leaf.get_or_insert(*stored);
                    }
                }
                // Later checkpoints have reused the slots under that root.
                Err(missing) if core.root() != root => {
                    core.tree().absent(|absent| absent.overlook(&missing.page));
                    continue 'again;
                }
                Err(missing) => partial |= !missing.is_everywhere,
            }
        }
        let leaves = known.into_iter().map(|leaf| leaf.unwrap_or(Leaf::LOST)).collect();
        return View { leaves, root, buffered, partial };
    }
}

/// A view whose leaves are current for as long as the lock is held.
pub(crate) async fn locked_view<'a>(
    core: &'a Core,
    blocks: &Blocks,
) -> (View, RwLockWriteGuard<'a, State>) {
    loop {
        let mut view = view(core, blocks).await;
        let state = core.lock();
        if state.leaves().root() == view.root {
            state.leaves().each_recent(blocks, |offset, leaf| view.leaves[offset] = leaf);
            return (view, state);
        }
    }
}

/// With the blocks that could not be read.
pub(crate) async fn ciphertext(
    core: &Core,
    class: Class,
    blocks: Blocks,
    buffered: &[(usize, Bytes)],
) -> (Buffer, Vec<u64>) {
    let (mut data, unread) = if covers(buffered, &blocks) {
        (Buffer::dirty((blocks.end - blocks.start) as usize), Vec::new())
    } else {
        read_in_place(&core.scheduler().queue(class), core.layout(), blocks).await
    };
    lay_over(&mut data, buffered);
    (data, unread)
}

/// Tries again for blocks that failed to verify, and returns those that are damaged. A block
/// also fails if a write overtook its read, so only one whose leaf held still is suspect.
async fn recover(
    core: &Core,
    class: Class,
    mut wanted: Vec<u64>,
    first: u64,
    plaintext: &mut Plaintext,
) -> Option<Unreadable> {
    let span = wanted[0]..wanted[wanted.len() - 1] + 1;
    let leaf = |view: &View, block: u64| view.leaves[(block - span.start) as usize];
    let mut retries = REPAIR_RETRIES.iter();
    let cause = loop {
        let repairs = core.lock().damage().repairs();
        let before = view_for(core, class, &span).await;
        let mut open = |block: u64, sealed: &[u8]| {
            let sealed = Buffer::copy_of(&sealed[at(span.start, block)]);
            let (opened, forged) = core.cipher().open(block, &[leaf(&before, block)], sealed);
            plaintext.expose_mut()[at(first, block)].copy_from_slice(opened.expose());
            forged.is_empty()
        };
        let (local, unread) = ciphertext(core, class, span.clone(), &before.buffered).await;
        wanted.retain(|&block| !open(block, &local));

        let sources = core.tree().sources();
        let mut fetched = Vec::new();
        let mut silence = None;
        let mut answers = pin!(sources.ask_blocks(span.clone()));
        while wanted.iter().any(|&block| leaf(&before, block) != Leaf::LOST)
            && let Some(answer) = answers.next().await
        {
            if let Ok(remote) = answer.map_err(|why| silence = Some(why))
                && remote.len() == local.len()
            {
                for block in wanted.extract_if(.., |block| open(*block, &remote)) {
                    let sealed = Buffer::copy_of(&remote[at(span.start, block)]).freeze();
                    fetched.push((block, leaf(&before, block), sealed));
                }
            }
        }
        let after = mend(core, &span, fetched, repairs).await;
        if wanted.iter().any(|&block| leaf(&before, block) != leaf(&after, block)) {
            continue;
        }
        // A page that some node may yet supply is worth the wait, whatever a scrub has found.
        let is_news = |&block: &u64| match leaf(&before, block) {
            Leaf::LOST => before.partial,
            _ => !core.lock().damage().touches(block..block + 1),
        };
        match retries.next() {
            Some(delay) if !sources.is_empty() && wanted.iter().any(is_news) => {
                core.runtime().sleep(*delay).await
            }
            _ => {
                let block = *wanted.first()?;
                let is_unread = unread.binary_search(&block).is_ok();
                let here = match core.disk().read_error() {
                    _ if leaf(&before, block) == Leaf::LOST => "its tree page is lost".into(),
                    Some(error) if is_unread => error,
                    _ => "it is corrupt or rolled back on this node's disk".into(),
                };
                break match silence {
                    Some(why) => format!("{here}, and another node did not answer ({why})"),
                    None if before.partial => format!("{here}, and another node may have it"),
                    None => format!("{here}, and no other node has it"),
                };
            }
        }
    };
    core.integrity().note(wanted.len(), format_args!("block {}", wanted[0]), false);
    let mut state = core.lock();
    for run in runs(wanted.iter().copied()) {
        let is_news = state.damage_mut().mark(run);
        state.damage_mut().suspect_if(is_news);
    }
    Some(Unreadable { blocks: wanted, cause })
}

/// Rewrites the fetched blocks whose leaves are still current, and returns the view that
/// showed it. Another reader may have done so since the count of `repairs` was taken.
async fn mend(
    core: &Core,
    span: &Blocks,
    mut fetched: Vec<(u64, Leaf, Bytes)>,
    repairs: u64,
) -> View {
    // A failed disk takes no repairs, but its reads are still served from the others.
    let has_room = |state: &State| state.write_back().has_room(1);
    let writable = !fetched.is_empty() && core.wait(Wake::Room, has_room).await.is_ok();
    let (view, mut state) = locked_view(core, span).await;
    // A current leaf whose data has left the buffer has a durable journal record, as R3 asks.
    fetched.retain(|(block, leaf, _)| {
        view.leaves[(block - span.start) as usize] == *leaf
            && state.write_back().buffered(&(*block..block + 1)).is_empty()
            && !state.damage().is_repaired_since(repairs, *block)
    });
    if writable && !fetched.is_empty() && state.has_current_leaves() {
        core.integrity().note(fetched.len(), format_args!("block {}", fetched[0].0), true);
        state.repair(fetched.into_iter().map(|(block, _, sealed)| (block, sealed)).collect());
    }
    view
}
