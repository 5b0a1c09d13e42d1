//! Reading a snapshot, whole or as its difference from another.

use futures::future::{BoxFuture, try_join_all};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rbc_crypto::Leaf;
use rbc_store::PageId;
use rbc_types::{BLOCK, Blocks, Plaintext, overlap};

use crate::error::{Result, damaged};
use crate::repository::CHUNK_BLOCKS;
use crate::tree::{Child, Entry, Page};
use crate::{Repository, Snapshot};

/// How many groups' pages, and how many chunks of blocks, are read ahead.
const GROUPS: usize = 8;
const CHUNKS: usize = 6;

pub enum Change {
    Zeros(Blocks),
    /// From this block on. It has at most 4 MiB.
    Data(u64, Plaintext),
    /// Every change before this block has been given. That is this share of them, from 0 to 1.
    Reached(u64, f64),
}

/// A page of level 1, as it was and as it becomes.
type Group = (PageId, Child, Child);

/// What a group's pages have shown to be necessary.
enum Step {
    Read(Vec<(u64, Entry)>),
    Ready(Vec<Change>),
}

impl Repository {
    /// What turns the blocks of `from`, or else zeros, into those of `to`, from block `start` on.
    pub async fn changes(
        &self,
        from: Option<&Snapshot>,
        to: &Snapshot,
        start: u64,
    ) -> Result<BoxStream<'_, Result<Change>>> {
        let size = to.facts().blocks;
        let blocks = start..from.map_or(0, |from| from.facts().blocks).max(size);
        let old = from.map_or_else(Child::default, |from| from.manifest.root);
        let mut groups = Vec::new();
        self.find_groups((PageId::ROOT, old, to.manifest.root), &blocks, &mut groups).await?;
        let count = groups.len() as f64;
        let plan = move |(nth, group): (usize, Group)| {
            self.steps(group, overlap(&blocks, &group.0.span()), size, (nth + 1) as f64 / count)
        };
        // Plans are not polled while the chunks are full, so none may be under way then, and hold a request.
        let plans = stream::iter(groups.into_iter().enumerate()).map(plan).chunks(GROUPS);
        let steps = plans.then(try_join_all).map_ok(|all| stream::iter(all.into_iter().flatten()));
        let steps = steps.map_ok(|steps| steps.map(Ok)).try_flatten();
        let changes = steps.map_ok(|step| self.carry_out(step)).try_buffered(CHUNKS);
        Ok(changes.map_ok(|changes| stream::iter(changes).map(Ok)).try_flatten().boxed())
    }

    fn find_groups<'a>(
        &'a self,
        (id, old, new): Group,
        blocks: &'a Blocks,
        groups: &'a mut Vec<Group>,
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            let (old, new) = (old.or_zeros(), new.or_zeros());
            if old.hash() == new.hash() || overlap(&id.span(), blocks).is_empty() {
                return Ok(());
            } else if id.level() == 1 {
                groups.push((id, old, new));
                return Ok(());
            }
            let (old, new) = (old.children(&self.packs).await?, new.children(&self.packs).await?);
            for id in id.children() {
                self.find_groups((id, old[id.entry()], new[id.entry()]), blocks, groups).await?;
            }
            Ok(())
        }
        .boxed()
    }

    async fn steps(
        &self,
        (id, old, new): Group,
        blocks: Blocks,
        size: u64,
        share: f64,
    ) -> Result<Vec<Step>> {
        let (old, new) = (old.children(&self.packs).await?, new.children(&self.packs).await?);
        let pair = |id: &PageId| [&old, &new].map(|it| it[id.entry()].or_zeros());
        let differs = |id: &PageId| pair(id)[0].hash() != pair(id)[1].hash();
        let ids = Vec::from_iter(id.children().filter(differs));
        let both = Vec::from_iter(ids.iter().flat_map(pair));
        let pages = Page::read_all(&self.packs, &both).await?;
        let (mut zeros, mut data) = (Vec::new(), Vec::new());
        for (id, pair) in ids.iter().zip(pages.chunks_exact(2)) {
            for (block, (old, new)) in
                id.span().zip(pair[0].entries().iter().zip(pair[1].entries()))
            {
                match new.leaf() {
                    leaf if leaf == old.leaf() || !blocks.contains(&block) => {}
                    Leaf::LOST if block < size => return Err(damaged("a block is marked as lost")),
                    Leaf::ZERO | Leaf::LOST => zeros.push(block),
                    _ if block >= size => return Err(damaged("a block lies past the end")),
                    _ => data.push((block, *new)),
                }
            }
        }
        let zeros = zeros.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1);
        let rest = zeros.map(Change::Zeros).chain([Change::Reached(blocks.end, share)]);
        let reads = data.chunks(CHUNK_BLOCKS).map(|chunk| Step::Read(chunk.to_vec()));
        Ok(reads.chain([Step::Ready(rest.collect())]).collect())
    }

    async fn carry_out(&self, step: Step) -> Result<Vec<Change>> {
        match step {
            Step::Ready(changes) => Ok(changes),
            Step::Read(blocks) => {
                let runs = self.plaintext(&blocks).await?.into_iter();
                Ok(runs.flat_map(|(start, data)| Change::sift(start, data)).collect())
            }
        }
    }
}

impl Change {
    /// `data`, which is whole blocks from number `start`, with its blocks of zeros set apart.
    pub fn sift(start: u64, data: Plaintext) -> Vec<Self> {
        let blocks = data.expose().chunks_exact(BLOCK);
        let are_zeros = Vec::from_iter(blocks.map(|block| block == [0; BLOCK]));
        if !are_zeros.contains(&true) {
            return vec![Self::Data(start, data)];
        }
        let mut next = 0;
        let runs = are_zeros.chunk_by(|a, b| a == b).map(|run| {
            let first = next;
            next += run.len();
            match run[0] {
                true => Self::Zeros(start + first as u64..start + next as u64),
                false => {
                    let part = Plaintext::copy_of(&data.expose()[first * BLOCK..next * BLOCK]);
                    Self::Data(start + first as u64, part)
                }
            }
        });
        runs.collect()
    }
}
