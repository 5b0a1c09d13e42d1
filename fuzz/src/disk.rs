//! Superblocks and the journal, as a store meets them when it opens a disk.

use std::sync::LazyLock;

use rbc_crypto::{Cipher, Codec, Extent};
use rbc_store::{Layout, Options, Store, inspect};
use rbc_testkit::{Image, SimDisk, SimRuntime, simulate};
use rbc_types::{BLOCK, Digest, Plaintext, Position, Standing, WriteIndex};

use crate::messages::sample_batch;
use crate::{KEYS, edited};

const OPTIONS: Options = Options { journal_blocks: 32, ..Options::DEFAULT };
const SIZE: u64 = 256;
/// The bytes of a new superblock that are not padding, and where its journal's first link is.
const USED_BYTES: usize = 200;
const LINK_AT: usize = 64;

static NEW_SUPERBLOCK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let disk = disk_with(Image::new());
    let process = SimRuntime::new(0);
    simulate(Store::open(disk.attach(&process), KEYS.clone(), process, OPTIONS))
        .expect("it formats");
    disk.image()[&0].to_vec()
});

fn disk_with(image: Image) -> SimDisk {
    let disk = SimDisk::new(Layout { journal_blocks: OPTIONS.journal_blocks }.disk_blocks(SIZE));
    disk.restore(image);
    disk
}

/// Opens, replays and reads a disk. Returns where it stood, and whether it had to be formatted.
fn recover(image: Image) -> (Standing, bool) {
    simulate(async {
        let (disk, process) = (disk_with(image), SimRuntime::new(1));
        inspect(&*disk.attach(&process), &KEYS).await.expect("the disk can be read");
        let store = Store::open(disk.attach(&process), KEYS.clone(), process, OPTIONS).await;
        let store = store.expect("any contents can be opened");
        let found = (store.standing(), disk.writes() > 0);
        assert!(store.capacity() <= SIZE);
        if store.settle(WriteIndex(2)).await.is_ok()
            && store.capacity() == SIZE
            && let Ok(data) = store.read(0..8).await
        {
            assert!(
                data.expose().iter().all(|byte| [0, 0x5A].contains(byte)),
                "bytes that nobody sealed"
            );
        }
        found
    })
}

/// Whether the edits come after the MACs, as the host's do.
fn is_forgery(input: &[u8]) -> bool {
    input.first() == Some(&2)
}

pub fn superblock(input: &[u8]) -> bool {
    if is_forgery(input) {
        let mut block = edited(&NEW_SUPERBLOCK, input);
        block.resize(BLOCK, 0);
        let is_intact = block == *NEW_SUPERBLOCK;
        assert_eq!(!recover([(0, block.into())].into()).1, is_intact);
        return is_intact;
    }
    let mut block = edited(&NEW_SUPERBLOCK[..USED_BYTES], input);
    block.resize(BLOCK - size_of::<Digest>(), 0);
    KEYS.superblock.sign(&block).put(&mut block);
    !recover([(0, block.into())].into()).1
}

pub fn journal(input: &[u8]) -> bool {
    let replays = |disk: &[u8]| {
        let image = (0..).zip(disk.chunks(BLOCK).map(|block| block.to_vec().into())).collect();
        recover(image).0 != Standing::default()
    };
    if !is_forgery(input) {
        return replays(&journaled(input));
    }
    let mut disk = journaled(&[]);
    let length =
        disk[BLOCK..2 * BLOCK].iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    let record = &mut disk[BLOCK..][..length];
    let mut forged = edited(record, input);
    forged.resize(length, 0);
    let is_intact = forged == record;
    record.copy_from_slice(&forged);
    assert_eq!(replays(&disk), is_intact);
    is_intact
}

/// A new superblock and a journal. The input is cut at each `0xFE` into the edits of each record.
fn journaled(input: &[u8]) -> Vec<u8> {
    let cipher = Cipher::new(KEYS.clone(), SimRuntime::new(2));
    let mut disk = NEW_SUPERBLOCK.clone();
    let (mut link, mut previous) = (disk[LINK_AT..][..32].to_vec(), Position::default());
    for (sequence, input) in (0u64..8).zip(input.split(|byte| *byte == 0xFE)) {
        let (leaves, data) = cipher.seal(3, Plaintext::copy_of(&[0x5A; BLOCK]));
        let extent = Extent { leaves, ..Extent::zeros(3..4) };
        // The header's place, what is durable, an error in its length, its data, then the batch.
        let offset = (disk.len() / BLOCK - 1) as u64;
        let fields = [offset, sequence, 0, 0, 1 - sequence % 2].map(u64::to_le_bytes).concat();
        let mut batch = edited(&[fields, sample_batch(previous, extent)].concat(), input);
        batch.resize(batch.len().max(40), 0);
        let fields: Vec<_> = batch.drain(..40).collect();
        let hmac = KEYS.batch.sign(&batch);
        hmac.put(&mut batch);
        let length = u64::take(&mut &fields[24..]).unwrap_or_default() ^ batch.len() as u64;
        let header =
            [&fields[..16], &link, &fields[16..24], &length.to_le_bytes(), &fields[32..], &hmac.0]
                .concat();
        link = KEYS.journal.sign(&header).0.to_vec();
        disk.extend([header, link.clone(), batch].concat());
        disk.resize(disk.len().next_multiple_of(BLOCK), 0);
        disk.extend(data.iter().filter(|_| sequence % 2 == 0));
        previous = Position { index: WriteIndex(previous.index.0 + 2), hmac, ..previous };
    }
    disk
}
