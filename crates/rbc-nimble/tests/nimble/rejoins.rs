//! Endorsers that come back without the operator.

use futures::future::join_all;
use rbc_endorser::Ties;
use rbc_ledger::{Ledger, LedgerError};
use rbc_nimble::{Client, Network, Request};

use crate::block_on;
use crate::lab::{FIRST, Lab, operator};

async fn is_whole(lab: &Lab) -> bool {
    let (roster, troubles) = lab.coordinator().survey().await.unwrap();
    roster.next.is_none() && troubles.iter().all(Option::is_none)
}

/// Appends one entry after `index` others, and reads it back as a stranger to the views so far.
async fn goes_on(lab: &Lab, client: &Client, index: u64) {
    client.update("v", &index.to_le_bytes(), index + 1).await.unwrap();
    assert_eq!(lab.client().read("v").await, Ok(Some((index + 1, index.to_le_bytes().into()))));
}

#[test]
fn each_restart_is_mended_by_whoever_uses_the_ledger() {
    block_on(async {
        let lab = Lab::start_with_machine_keys().await;
        let (client, idle) = (lab.client(), lab.client());
        for index in 0..20 {
            lab.restart(FIRST[index as usize % 3]);
            goes_on(&lab, &client, index).await;
            assert!(client.warning().is_some() && !is_whole(&lab).await);
            client.mend().await;
            assert!(client.warning().is_none() && is_whole(&lab).await);
        }
        goes_on(&lab, &idle, 20).await;
        assert_eq!(lab.coordinator().roster().await.unwrap().lineage.unwrap().links.len(), 20);
    });
}

#[test]
fn a_coordinator_can_die_after_any_contact_and_rivals_can_race() {
    for contacts in 0..50 {
        block_on(async {
            let lab = Lab::start_with_machine_keys().await;
            goes_on(&lab, &lab.client(), 0).await;
            lab.restart("b");
            let died = lab.dying_after(contacts).coordinator().rejoin().await.is_err();
            assert!(contacts < 49 || !died, "it needs more contacts than were tried");
            join_all([(); 3].map(async |()| lab.coordinator().rejoin().await)).await;
            lab.coordinator().rejoin().await.unwrap();
            assert!(is_whole(&lab).await, "after {contacts} contacts");
            goes_on(&lab, &lab.client(), 1).await;
        });
    }
}

#[test]
fn a_view_takes_no_stranger_no_second_seat_and_no_gap() {
    block_on(async {
        let lab = Lab::start_with_machine_keys().await;
        lab.restart("c");
        for (key, why) in [("x", "not pinned"), ("a", "shares its machine key")] {
            lab.machines.lock().insert("c".into(), key.into());
            let refusal = lab.coordinator().rejoin().await.unwrap_err();
            assert!(refusal.to_string().contains(why), "{refusal}");
        }
        lab.machines.lock().insert("c".into(), "c".into());
        lab.without(&["c"]).coordinator().rejoin().await.unwrap();
        lab.without(&["a"]).coordinator().rejoin().await.unwrap_err();
        let roster = lab.coordinator().roster().await.unwrap();
        assert!(roster.current.mandate.view.number == 0 && roster.next.is_none());
        lab.coordinator().rejoin().await.unwrap();
        assert!(is_whole(&lab).await);
    });
}

#[test]
fn a_lost_majority_is_not_replaced() {
    block_on(async {
        let lab = Lab::start_with_machine_keys().await;
        ["a", "b"].iter().for_each(|address| lab.restart(address));
        assert!(matches!(lab.coordinator().rejoin().await, Err(LedgerError::Unproved(_))));
    });
}

#[test]
fn the_operator_opts_in_withdraws_a_key_and_opts_out() {
    block_on(async {
        let lab = Lab::start().await;
        let client = lab.client();
        let replace = async || {
            lab.coordinator().replace(&operator(), &lab.recruit(&FIRST).await).await.unwrap()
        };
        let formats = || Vec::from_iter(lab.entries.lock().values().map(|(_, bytes)| bytes[0]));
        replace().await;
        client.create("w", b"entry").await.unwrap();
        assert_eq!(formats(), [1, 1], "the last release could no longer read it");
        lab.restart("a");
        assert!(matches!(lab.coordinator().rejoin().await, Err(LedgerError::Refused(_))));

        lab.machines.lock().extend(FIRST.map(|address| (address.into(), address.into())));
        replace().await;
        lab.restart("b");
        lab.coordinator().rejoin().await.unwrap();
        goes_on(&lab, &client, 0).await;

        lab.machines.lock().insert("c".into(), "new".into());
        replace().await;
        lab.restart("c");
        lab.machines.lock().insert("c".into(), "c".into());
        assert!(lab.coordinator().rejoin().await.unwrap_err().to_string().contains("not pinned"));
        goes_on(&lab, &client, 1).await;

        lab.machines.lock().clear();
        replace().await;
        let Ties { previous, warrant } =
            lab.coordinator().roster().await.unwrap().current.mandate.view.ties;
        assert!(previous.is_some() && warrant.is_none());
        goes_on(&lab, &client, 2).await;
    });
}

#[test]
fn the_operator_signs_after_no_view_that_the_store_has_made_up() {
    block_on(async {
        let lab = Lab::start_with_machine_keys().await;
        lab.restart("a");
        lab.coordinator().rejoin().await.unwrap();
        let member = lab.coordinator().roster().await.unwrap().current.mandate.view.members[0].0;
        for (_, roster) in lab.entries.lock().values_mut() {
            let places =
                Vec::from_iter((0..roster.len()).filter(|at| roster[*at..].starts_with(&member)));
            assert_eq!(places.len(), 2, "it is in the view, and in the link");
            places.into_iter().for_each(|at| roster[at] ^= 1);
        }
        let replaced = lab.coordinator().replace(&operator(), &lab.recruit(&FIRST).await).await;
        assert!(matches!(replaced, Err(LedgerError::Unproved(_))), "{replaced:?}");
    });
}

#[test]
fn rivals_that_enlist_late_do_not_push_out_the_announced_heir() {
    for contacts in 10..40 {
        block_on(async {
            let lab = Lab::start_with_machine_keys().await;
            goes_on(&lab, &lab.client(), 0).await;
            lab.restart("b");
            // Each has read the roster before the announcement, and its own never arrives.
            let rivals = Vec::from_iter((0..8).map(|_| lab.forked().dying_after(13)));
            lab.dying_after(contacts).coordinator().rejoin().await.ok();
            let next = lab.coordinator().roster().await.unwrap();
            for rival in rivals {
                rival.coordinator().rejoin().await.ok();
            }
            for (address, key) in
                FIRST.into_iter().zip(next.next.iter().flat_map(|it| &it.mandate.view.members))
            {
                let is_there = lab.call(address, *key, &Request::Proof).await.is_ok();
                assert!(is_there || !next.is_finalizing, "after {contacts} contacts");
            }
            lab.coordinator().rejoin().await.unwrap();
            goes_on(&lab, &lab.client(), 1).await;
        });
    }
}
