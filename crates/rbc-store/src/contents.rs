//! What a disk holds before a node takes it, and what formatting puts there.

use std::io;

use futures::{StreamExt, TryStreamExt, stream};
use rbc_crypto::Keys;
use rbc_types::{BLOCK, Ballot, Blocks, Buffer, Disk, Durability, Runtime, Standing, VolumeId};

use crate::journal_record::{Cursor, JOURNAL_LIMITS, addresses, begins_a_record};
use crate::layout::split;
use crate::superblock::{Superblock, VERSION, label, read_copies};
use crate::tree::ZERO;
use crate::{Layout, Options};

/// Partition tables, file systems and volume managers keep a signature within 1 MiB of an end.
const END_BLOCKS: u64 = 256;
/// Between the ends, this many evenly spaced samples of 16 KiB are read. So any run of data that
/// covers a two-thousandth of the disk is seen.
const SAMPLES: u64 = 2048;
const SAMPLE_BLOCKS: u64 = 4;
const PARALLEL_READS: usize = 16;

/// What a disk appears to be. This guards against mistakes and is never a reason to trust it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Blank,
    /// It carries this volume's id, though it may be damaged or old.
    ThisVolume,
    /// This volume's, in the newer format version given.
    NewerFormat(u64),
    OtherVolume(VolumeId),
    Foreign,
}

/// Looks at a disk without writing to it.
pub async fn inspect(disk: &dyn Disk, keys: &Keys) -> io::Result<Contents> {
    let (_, copies): (Vec<_>, Vec<_>) = read_copies(disk, keys).await?.into_iter().unzip();
    let labels: Vec<_> = copies.iter().filter_map(|copy| label(&mut &copy[..])).collect();
    let version =
        labels.iter().filter(|(_, id)| *id == keys.volume).map(|(version, _)| *version).max();
    let readable = copies.iter().any(|copy| Superblock::decode(keys, copy).is_some());
    // Beside a readable copy, a newer version counts only with its MAC. Otherwise it is damage.
    let authentic = copies.iter().all(|copy| keys.superblock.open(copy).is_some());
    Ok(match (version, labels.first()) {
        (Some(version), _) if version > VERSION && (authentic || !readable) => {
            Contents::NewerFormat(version)
        }
        (Some(_), _) => Contents::ThisVolume,
        (None, Some((_, volume))) => Contents::OtherVolume(*volume),
        // Whatever has been put onto a disk since, an old journal may still be there.
        (None, None) if !are_zero(disk, ends(disk.blocks()?)).await? => Contents::Foreign,
        (None, None) if are_zero(disk, samples(disk.blocks()?)).await? => Contents::Blank,
        (None, None) if has_journal(disk, keys).await? => Contents::ThisVolume,
        (None, None) => Contents::Foreign,
    })
}

/// Makes the disk an empty copy that claims nothing.
pub(crate) async fn format(
    disk: &dyn Disk,
    keys: &Keys,
    runtime: &dyn Runtime,
    journal_blocks: u64,
) -> io::Result<Superblock> {
    assert!(JOURNAL_LIMITS.contains(&journal_blocks), "unsupported journal size");
    let superblock = Superblock {
        generation: 0,
        journal_blocks,
        cursor: Cursor::default().relink(runtime),
        standing: Standing::default(),
        root: ZERO,
        syncing: false,
        marks: Vec::new(),
        copied_for: Ballot(0),
    };
    superblock.write(disk, keys, disk.blocks()?, &mut disk.blocks()?.saturating_sub(1)).await?;
    // In a sparse file or a thin volume, a first write allocates. Pay for that now, not in flushes.
    for piece in
        split(0..journal_blocks, 1024).flat_map(|piece| addresses(superblock.layout(), piece))
    {
        let mut zeros = Buffer::zeroed((piece.end - piece.start) as usize);
        let last = zeros.len() - BLOCK;
        let sign = signpost(keys);
        zeros[last..][..sign.len()].copy_from_slice(&sign);
        disk.write(piece.start, zeros.freeze(), Durability::Cached).await?;
    }
    disk.sync().await?;
    Ok(superblock)
}

/// Formatting leaves this in the journal every 4 MiB, until a journal record takes its place.
fn signpost(keys: &Keys) -> Vec<u8> {
    [&b"rbc ring"[..], &keys.volume.0].concat()
}

fn ends(size: u64) -> Vec<Blocks> {
    vec![0..END_BLOCKS.min(size), size.saturating_sub(END_BLOCKS)..size]
}

fn samples(size: u64) -> Vec<Blocks> {
    let stride = size.div_ceil(SAMPLES).max(SAMPLE_BLOCKS);
    let spread = split(0..size, stride).map(|it| it.start..it.end.min(it.start + SAMPLE_BLOCKS));
    // And all that formatting overwrites at once.
    let journal = journal(size);
    split(journal.clone(), END_BLOCKS).chain(spread.filter(|it| it.end > journal.end)).collect()
}

fn journal(size: u64) -> Blocks {
    0..size.min(Layout::JOURNAL_START + Options::DEFAULT.journal_blocks)
}

async fn are_zero(disk: &dyn Disk, runs: Vec<Blocks>) -> io::Result<bool> {
    let reads = runs.into_iter().map(async |blocks| {
        let read = disk.read(blocks.start, (blocks.end - blocks.start) as usize).await?;
        io::Result::Ok(read.chunks_exact(BLOCK).all(|block| *block == [0; BLOCK]))
    });
    stream::iter(Vec::from_iter(reads)).buffered(PARALLEL_READS).try_all(async |is| is).await
}

/// Whether this volume has had the disk, although both superblocks were wiped (R13).
async fn has_journal(disk: &dyn Disk, keys: &Keys) -> io::Result<bool> {
    let signpost = signpost(keys);
    let is_own = |block: &[u8]| block.starts_with(&signpost) || begins_a_record(keys, block);
    for piece in split(journal(disk.blocks()?), END_BLOCKS) {
        let read = disk.read(piece.start, (piece.end - piece.start) as usize).await?;
        if read.chunks_exact(BLOCK).any(is_own) {
            return Ok(true);
        }
    }
    Ok(false)
}
