//! With an honest coordinator, calls end well through crashes, lag and races.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rbc_endorser::Label;
use rbc_ledger::{Ledger, LedgerError};
use rbc_nimble::{Network, Request, Salvage};

use crate::block_on;
use crate::lab::{FIRST, Lab, operator};

fn entry(index: u64) -> Option<(u64, Vec<u8>)> {
    Some((index, index.to_le_bytes().into()))
}

async fn extend(lab: &Lab, indexes: std::ops::RangeInclusive<u64>) {
    let client = lab.client();
    for index in indexes {
        client.update("v", &index.to_le_bytes(), index).await.unwrap();
    }
}

#[test]
fn it_waits_for_a_majority_only_and_rolls_a_laggard_forward() {
    block_on(async {
        let lab = Lab::start().await;
        extend(&Lab { hung: ["c"].into(), ..lab.clone() }, 1..=50).await;
        lab.restart("a");
        let client = lab.client();
        assert_eq!(client.read("v").await, Ok(entry(50)));
        assert!(client.warning().unwrap().contains("endorser a: it has restarted"));
        extend(&lab, 51..=52).await;
        assert!(matches!(
            lab.without(&["b"]).client().read("v").await,
            Err(LedgerError::Unavailable(_))
        ));
    });
}

#[test]
fn an_append_can_die_at_any_step() {
    block_on(async {
        let lab = Lab::start().await;
        let mut survived = 0;
        for index in 1..=40 {
            let (contacts, rereads) = (index / 2, index % 2 == 0);
            let block = u64::to_le_bytes(index);
            survived += usize::from(
                lab.dying_after(contacts as i64).client().update("v", &block, index).await.is_ok(),
            );
            let seen =
                if rereads { lab.without(&["a"]).client().read("v").await.unwrap() } else { None };
            // What one majority has shown, no other takes back.
            assert!(
                lab.without(&["c"]).client().read("v").await.unwrap().map(|it| it.0)
                    >= seen.map(|it| it.0)
            );
            let again = lab.client().update("v", &block, index).await;
            assert!(matches!(again, Ok(()) | Err(LedgerError::Conflict)), "{again:?}");
            assert_eq!(lab.client().read("v").await, Ok(entry(index)));
        }
        assert!((1..35).contains(&survived), "{survived}");
    });
}

/// Before each of its contacts, a rival appends `count` entries to the ledger, once that exists.
fn raced(lab: &Lab, count: usize) -> Lab {
    let rival = Arc::new(lab.client());
    let hook = move || {
        let rival = rival.clone();
        Box::pin(async move {
            for _ in 0..count {
                if let Some((index, _)) = rival.read("v").await.unwrap() {
                    rival.update("v", &(index + 1).to_le_bytes(), index + 1).await.ok();
                }
            }
        }) as _
    };
    Lab { hook: Some(Arc::new(hook)), ..lab.clone() }
}

#[test]
fn a_read_ends_although_appends_overtake_its_every_step() {
    block_on(async {
        let lab = Lab::start().await;
        extend(&lab, 1..=1).await;
        let read = raced(&lab, 3).client().read("v").await.unwrap();
        let index = read.as_ref().unwrap().0;
        assert!(index > 3 && read == entry(index), "{read:?}");
    });
}

#[test]
fn an_append_that_has_won_gets_its_receipt_although_others_have_followed() {
    block_on(async {
        let lab = Lab::start().await;
        assert_eq!(raced(&lab, 3).client().update("v", &1_u64.to_le_bytes(), 1).await, Ok(()));

        // The endorsers that voted are gone, so this receipt comes from the store.
        let lab = Lab::start().await;
        let dying = lab.dying_after(2);
        let client = dying.client();
        client.update("v", b"one", 1).await.unwrap_err();
        extend(&lab, 2..=2).await;
        FIRST.iter().for_each(|address| lab.restart(address));
        dying.fuse.unwrap().store(i64::MAX, Ordering::Relaxed);
        assert_eq!(client.update("v", b"one", 1).await, Ok(()));
    });
}

#[test]
fn a_replacement_can_die_at_any_step() {
    block_on(async {
        let (lab, mut deaths) = (Lab::start().await, 0);
        let early = lab.client();
        assert_eq!(early.read("v").await, Ok(None));
        for index in 1..=33 {
            // Each time another endorser lags, and the new ones are at other addresses.
            let addresses = [["d", "e", "f"], FIRST][index as usize % 2];
            let laggard = [FIRST, ["d", "e", "f"]].concat()[index as usize % 6];
            extend(&lab.without(&[laggard]), index..=index).await;
            let recruits = lab.recruit(&addresses).await;
            let dying = lab.dying_after(index as i64 - 1).coordinator();
            deaths += usize::from(dying.replace(&operator(), &recruits).await.is_err());
            lab.coordinator().resume().await.unwrap();
            let (roster, failures) = lab.coordinator().survey().await.unwrap();
            assert_eq!((roster.next, failures), (None, vec![None; 3]), "after {index} contacts");
            assert_eq!(lab.client().read("v").await, Ok(entry(index)));
        }
        assert!((18..33).contains(&deaths), "{deaths}");
        assert!(lab.coordinator().roster().await.unwrap().current.mandate.view.number > 20);
        assert_eq!(early.read("v").await, Ok(entry(33)));
    });
}

#[test]
fn nothing_is_finalized_for_endorsers_that_have_gone() {
    block_on(async {
        let lab = Lab::start().await;
        extend(&lab, 1..=1).await;
        let recruits = lab.recruit(&["d", "e", "f"]).await;
        // As far as the announcement.
        lab.dying_after(11).coordinator().replace(&operator(), &recruits).await.unwrap_err();
        let others = lab.recruit(&FIRST).await;
        assert_eq!(
            lab.coordinator().replace(&operator(), &others).await,
            Err(LedgerError::Conflict)
        );
        ["d", "e"].iter().for_each(|address| lab.restart(address));
        let error = lab.coordinator().resume().await.unwrap_err().to_string();
        assert!(error.contains("start over"), "{error}");
        extend(&lab, 2..=2).await;
        lab.coordinator().replace(&operator(), &others).await.unwrap();
        assert_eq!(lab.client().read("v").await, Ok(entry(2)));
    });
}

#[test]
fn a_replacement_whose_endorsers_are_out_of_reach_can_be_superseded() {
    block_on(async {
        let lab = Lab::start().await;
        extend(&lab, 1..=1).await;
        let (lost, others) = (lab.recruit(&["d", "e", "f"]).await, lab.recruit(&FIRST).await);
        lab.dying_after(11).coordinator().replace(&operator(), &lost).await.unwrap_err();
        let lab = lab.without(&["d", "e"]);
        // Not once a coordinator that reaches them has said that it will finalize.
        let begun = lab.forked();
        begun.without(&FIRST).coordinator().resume().await.unwrap_err();
        assert_eq!(
            begun.coordinator().replace(&operator(), &others).await,
            Err(LedgerError::Conflict)
        );
        lab.coordinator().replace(&operator(), &others).await.unwrap();
        assert_eq!(lab.client().read("v").await, Ok(entry(1)));
    });
}

#[test]
fn new_endorsers_that_start_from_different_states_go_on_together() {
    block_on(async {
        // The entry that only "c" has is in the first state, and not in the second.
        let lab = Lab::start().await;
        extend(&lab, 1..=1).await;
        let client = lab.without(&["a", "b"]).client();
        client.update("w", b"half", 1).await.unwrap_err();
        let recruits = lab.recruit(&["d", "e", "f"]).await;
        // It dies when it has activated one.
        lab.without(&["a"])
            .dying_after(21)
            .coordinator()
            .replace(&operator(), &recruits)
            .await
            .unwrap_err();
        let next = lab.coordinator().roster().await.unwrap().next.unwrap().mandate.view.members;
        let vote = Request::ReadLatest(Label([0; 32]), [0; 16]);
        assert!(
            lab.call("d", next[0], &vote).await.is_ok()
                && lab.call("e", next[1], &vote).await.is_err()
        );

        let lab = lab.without(&["c", "f"]);
        lab.coordinator().resume().await.unwrap();
        assert_eq!(lab.client().read("v").await, Ok(entry(1)));
        assert_eq!(lab.client().read("w").await, Ok(Some((1, b"half".into()))));
    });
}

#[test]
fn a_lost_ledger_is_founded_anew_under_another_identity() {
    block_on(async {
        let lab = Lab::start().await;
        extend(&lab, 1..=2).await;
        let old = lab.forked();
        extend(&lab, 3..=3).await;
        ["a", "b"].iter().for_each(|address| lab.restart(address));
        assert!(matches!(lab.client().read("v").await, Err(LedgerError::Unproved(_))));

        let salvage = Salvage::from_backend(&lab, lab.identity).await.unwrap();
        assert_ne!(
            salvage.token(),
            Salvage::from_backend(&old, lab.identity).await.unwrap().token()
        );
        let new = lab.found(salvage).await;
        assert_eq!(
            new.coordinator().roster().await.unwrap().current.mandate.charter.forebears,
            [lab.identity]
        );
        // The consent was to one state, and not to whatever the store has when it is first read.
        let swapped = new.forked();
        swapped.entries.lock().extend(old.entries.lock().clone());
        assert!(matches!(swapped.client().read("v").await, Err(LedgerError::Unproved(_))));
        assert_eq!(new.client().read("v").await, Ok(entry(3)));
        assert!(lab.client().read("v").await.is_err());
    });
}
