//! A repository of snapshots. The sample is built from `docs/internals/format.md` alone, and so pins version 1.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use rbc_crypto::{Cipher, sha256};
use rbc_recovery::Snapshots;
use rbc_sim::SimObjects;
use rbc_snapshot::{Change, Repository, SnapshotError, Verifier};
use rbc_testkit::{SimRuntime, simulate};
use rbc_types::{BLOCK, Ballot, Digest, Plaintext};

use crate::{KEYS, edited};

/// The base page, the patch, four upper pages, the table and the manifest.
const PARTS: u8 = 8;
const SLOT_BYTES: u32 = 4112;

/// Run 1, and a salt.
fn pack_id(salt: u8) -> Vec<u8> {
    [&1u64.to_le_bytes()[..], &[salt; 12]].concat()
}

fn envelope(magic: &[u8], plain: &[u8]) -> Vec<u8> {
    let mut sealed = [magic, &1u64.to_le_bytes(), &[9; 16]].concat();
    KEYS.envelope_key(&sealed).append(&mut sealed, plain);
    sealed
}

/// Block 0 is full of ones, and block 1 of twos. `edit` is given each part before it is sealed.
fn sample(mut edit: impl FnMut(Vec<u8>) -> Vec<u8>) -> SimObjects {
    let data = Plaintext::copy_of([[1; BLOCK], [2; BLOCK]].as_flattened());
    let (leaves, data) = Cipher::new(KEYS.clone(), SimRuntime::new(0)).seal(0, data);
    let (mut blocks, mut tree) = (Vec::new(), Vec::new());
    for block in [&[0; BLOCK], &data[..BLOCK], &data[BLOCK..]] {
        KEYS.pack_key(&pack_id(1)).append(&mut blocks, block);
    }
    // Returns the blob.
    let mut add = |page: Vec<u8>| {
        let offset = tree.len();
        KEYS.pack_key(&pack_id(2)).append(&mut tree, &edit(page));
        let place = [offset, tree.len() - offset].map(|it| (it as u32).to_le_bytes());
        [pack_id(2), place.concat()].concat()
    };
    let one = 1u32.to_le_bytes();
    let entry = |nth: u8| {
        let leaf = &leaves[32 * usize::from(nth)..][..32];
        [&one[..], &pack_id(1), &one, &[nth], leaf, &[1, 0, nth + 1, 0]].concat()
    };
    let base = add([vec![0], entry(0)].concat());
    let mut blob = add([vec![1], base, entry(1)].concat());
    let hash_of = |first: &[u8]| sha256(&[first, &vec![0; BLOCK - first.len()]].concat()).0;
    let mut hash = hash_of(&leaves);
    for _ in 1..=4 {
        (blob, hash) = (add([&one[..], &[0], &hash, &[1], &blob].concat()), hash_of(&hash));
    }
    let table = edit([1, SLOT_BYTES, 2 * SLOT_BYTES].map(u32::to_le_bytes).concat());
    let table = envelope(b"rbc thin", &table);
    let thinned = [&(table.len() as u32).to_le_bytes()[..], &table, &blocks[SLOT_BYTES as usize..]];
    let [zero, blocks] = [0u64, 2].map(u64::to_le_bytes);
    let facts = [&zero[..], &one, b"n", &blocks, &4096u32.to_le_bytes(), &zero, &zero].concat();
    let manifest = edit([&1u64.to_le_bytes()[..], &facts, &zero, &hash, &[1], &blob].concat());
    let manifest = envelope(b"rbc snap", &manifest);
    let (volume, id) = (KEYS.volume, hex::encode(&sha256(&manifest).0[..16]));
    let objects = SimObjects::default();
    objects.0.lock().extend([
        (format!("packs/{volume}/0000000000000001/{}.1", "01".repeat(12)), thinned.concat().into()),
        (format!("packs/{volume}/0000000000000001/{}", "02".repeat(12)), tree.into()),
        (format!("snapshots/{volume}/0000000000000001-{id}"), manifest.into()),
    ]);
    objects
}

/// The input's last byte chooses the part to edit.
pub fn repository(input: &[u8]) -> bool {
    let (chosen, mut next) = (input.last().map(|byte| byte % PARTS), 0);
    let objects = sample(|part| {
        next += 1;
        if chosen == Some(next - 1) { edited(&part, input) } else { part }
    });
    let repository = Repository::new(Arc::new(objects), KEYS.clone(), SimRuntime::new(0));
    simulate(async {
        let (ledger, before) = (Snapshots::default(), read(&repository).await);
        repository.plan((&ledger, Digest::default()), Ballot(1), false).await.ok();
        let catalog = repository.catalog(None).await.expect("the store answers");
        repository.prune(&ledger, &catalog, &BTreeSet::new()).await.ok();
        assert!(before.is_err() || read(&repository).await == before, "prune has harmed it");
        before == Ok(2)
    })
}

/// Returns how many blocks it has.
async fn read(repository: &Repository) -> Result<usize, SnapshotError> {
    let mut count = 0;
    for snapshot in repository.catalog(None).await?.snapshots {
        let verified = Verifier::new(repository).verify(&snapshot).await;
        let mut changes = repository.changes(None, &snapshot, 0).await?;
        while let Some(change) = changes.try_next().await? {
            let Change::Data(start, data) = change else { continue };
            for (number, block) in (start..).zip(data.expose().chunks(BLOCK)) {
                assert!(block == [number as u8 + 1; BLOCK], "block {number} is wrong");
                count += 1;
            }
        }
        verified?;
    }
    Ok(count)
}
