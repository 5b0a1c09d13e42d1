//! Whom an entry counts for, which errors are final, and how entries are stored.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use rbc_endorser::{Entry, PublicKey, Refusal, hash};
use rbc_ledger::{Ledger, LedgerError, MAX_ENTRY_BYTES};
use rbc_nimble::{Answer, Client, Coordinator, Failure, Network, Receipt, Request, Salvage};

use crate::block_on;
use crate::lab::{Lab, OWNER};

/// Changes the store's item of the only ledger.
fn edit(lab: &Lab, change: impl FnOnce(&mut Vec<u8>)) {
    let mut entries = lab.entries.lock();
    let item = entries.iter_mut().find(|(place, _)| place.starts_with("nimble-ledger-"));
    change(&mut item.unwrap().1.1);
}

#[test]
fn only_a_clients_own_retry_matches_and_only_once() {
    block_on(async {
        for rereads in [false, true] {
            let lab = Lab::start().await;
            // It dies when the store has the entry.
            let dying = lab.dying_after(2);
            let client = dying.client();
            client.update("v", b"same", 1).await.unwrap_err();
            assert_eq!(lab.client().update("v", b"same", 1).await, Err(LedgerError::Conflict));

            dying.fuse.unwrap().store(i64::MAX, Ordering::Relaxed);
            if rereads {
                assert_eq!(client.read("v").await, Ok(Some((1, b"same".into()))));
            }
            assert_eq!(client.update("v", b"other", 1).await, Err(LedgerError::Conflict));
            assert_eq!(client.update("v", b"same", 1).await, Ok(()));
            assert_eq!(client.update("v", b"same", 1).await, Err(LedgerError::Conflict));
        }
    });
}

/// Endorsers that start no more ledgers.
struct Full;

#[async_trait]
impl Network for Full {
    async fn call(&self, _: &str, _: PublicKey, _: &Request) -> Result<Answer, Failure> {
        Err(Refusal::Full.into())
    }
}

#[test]
fn what_no_retry_can_mend_says_so() {
    block_on(async {
        let lab = Lab::start().await;
        let (client, large) = (lab.client(), vec![0; MAX_ENTRY_BYTES + 1]);
        for outcome in [
            client.update("v", &large, 1).await,
            client.create("v", &large).await,
            client.update("v", b"early", 0).await,
        ] {
            assert!(matches!(outcome, Err(LedgerError::Refused(_))), "{outcome:?}");
        }
        client.update("v", &large[1..], 1).await.unwrap();

        let full = Coordinator::new(lab.identity, Arc::new(lab.clone()), Arc::new(Full));
        let outcome = Client::new(lab.identity, &OWNER, Arc::new(full)).update("w", b"", 1).await;
        assert!(matches!(outcome, Err(LedgerError::Unproved(_))), "{outcome:?}");
    });
}

#[test]
fn a_volumes_entries_keep_version_1_and_mix_with_updates() {
    block_on(async {
        let lab = Lab::start().await;
        lab.client().update("v", b"one", 1).await.unwrap();
        lab.client().append("v", b"two", 2).await.unwrap();
        edit(&lab, |item| {
            let (version, entry, block, _): (u8, Entry, Vec<u8>, Option<Receipt>) =
                borsh::from_slice(item).unwrap();
            assert_eq!((version, entry.block, &block[..]), (1, hash("block", &block), &b"two"[..]));
        });
        assert_eq!(lab.client().read("v").await, Ok(Some((2, b"two".into()))));
        lab.client().update("v", b"three", 3).await.unwrap();
        let lab = lab.found(Salvage::from_backend(&lab, lab.identity).await.unwrap()).await;
        assert_eq!(lab.client().read_latest("v", [0; 16]).await, Ok((3, b"three".into())));
    });
}

#[test]
fn a_newer_item_is_refused_and_is_not_salvaged_as_damage() {
    block_on(async {
        let lab = Lab::start().await;
        lab.client().update("v", b"one", 1).await.unwrap();
        edit(&lab, |item| item[0] = 4);
        let salvage = Salvage::from_backend(&lab, lab.identity).await;
        for error in [lab.client().read("v").await.err(), salvage.err()] {
            assert!(error.unwrap().to_string().contains("version 4, which needs a newer rbc"));
        }
    });
}
