//! Batches and the ledger's record.

use std::sync::Arc;

use rbc_crypto::{Batch, BatchHeader, Codec, Extent, MAX_BATCH_BLOCKS};
use rbc_ledger::Ledger;
use rbc_node::{Register, Slot};
use rbc_recovery::{
    Commit, Configuration, Member, Proposal, Record, Report, candidates, designate,
};
use rbc_sim::SimLedger;
use rbc_testkit::{SimRuntime, simulate};
use rbc_types::{BLOCK, Ballot, Identity, Offer, Position, Standing, WriteIndex};

use crate::{KEYS, edited};

/// A batch that follows `previous`, without its HMAC.
pub(crate) fn sample_batch(previous: Position, sealed: Extent) -> Vec<u8> {
    let last = WriteIndex(previous.index.0.wrapping_add(2));
    let header = BatchHeader {
        ballot: previous.ballot,
        previous,
        last,
        checkpoint: false,
        opens_from: None,
    };
    let batch = Batch::sign(&KEYS, header, vec![sealed, Extent::zeros(100..200)]);
    batch.signed()[..batch.signed().len() - 32].to_vec()
}

pub fn batch(input: &[u8]) -> bool {
    let sealed = Extent { leaves: vec![1; 64].into(), ..Extent::zeros(5..7) };
    let mut bytes = edited(&sample_batch(Position::default(), sealed), input);
    assert!(Batch::verify(&KEYS, &bytes).is_err(), "accepted without its HMAC");
    KEYS.batch.sign(&bytes).put(&mut bytes);
    let Ok(batch) = Batch::verify(&KEYS, &bytes) else { return false };

    assert!(batch.data_blocks() <= MAX_BATCH_BLOCKS);
    let again = Batch::sign(&KEYS, *batch.header(), batch.extents().to_vec());
    assert_eq!(again.signed(), &bytes, "one batch has two encodings");
    let follows = batch.after(&Standing::default()).is_some();
    assert_eq!(follows, batch.header().previous == Position::default());
    let is_one_pair = batch
        .extents()
        .iter()
        .map(|extent| extent.leaves().len())
        .filter(|count| *count > 0)
        .eq([2]);
    assert_eq!(batch.with_data(&[vec![0; 2 * BLOCK].into()]).is_ok(), is_one_pair);
    true
}

fn member(name: &str) -> Member {
    Member { name: name.into(), identity: Identity([name.as_bytes()[0]; 32]) }
}

pub fn record(input: &[u8]) -> bool {
    let anchor = Position { ballot: Ballot(1), ..Position::default() };
    let sample = Record {
        proposed: Some(Proposal { ballot: Ballot(1), by: member("a") }),
        active: Some(Configuration {
            primary: member("a"),
            backups: vec![member("b")],
            f: 1,
            anchor,
        }),
        ..Record::new(KEYS.volume, Some(9), 1, Commit::Disk, vec!["a".into(), "b".into()])
    };
    let mut sample_entry = 2u64.to_le_bytes().to_vec();
    serde_json::to_writer(&mut sample_entry, &sample).expect("a record is JSON");
    let mut entry = edited(&sample_entry, input);
    // The label's length, the label and the index.
    let one = 1u64.to_le_bytes();
    KEYS.ledger.sign(&[&one[..], b"v", &one, &entry].concat()).put(&mut entry);

    let opened = simulate(async {
        let ledger = Arc::new(SimLedger::default());
        ledger.create("v", &entry).await.expect("the ledger is new");
        Register::open(Slot {
            ledger,
            label: "v".into(),
            keys: KEYS.clone(),
            runtime: SimRuntime::new(0),
        })
        .await
    });
    let Ok(record) = opened.map(|register| register.record()) else { return false };
    assert!(record.has_node(record.primary_name()));
    let standing = Standing::at(rbc_types::Reach::exactly(anchor));
    let reports = ["a", "b"].map(|name| Report {
        node: member(name),
        live: Some(standing),
        marks: Vec::new(),
        offer: Some(Offer { standing, held: anchor.index }),
        is_flawed: false,
        consent: None,
        capacity: 9,
    });
    designate(&record, &reports[0], &reports, &Default::default()).ok();
    assert!(candidates(record.anchor().ballot, false, &reports).len() <= 2);
    assert!(record.highest_ballot().after(1, 0) > record.highest_ballot(), "no ballot can follow");
    true
}
