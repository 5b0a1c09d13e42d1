//! One test for each attack. `campaign` mixes them at random.

use std::sync::Arc;

use async_trait::async_trait;
use rbc_endorser::{Entry, Label, Mandate, Nonce, Refusal, SecretKey, Tail, hash};
use rbc_ledger::LedgerError;
use rbc_nimble::{
    Client, Coordinator, Failure, Latest, Network, Receipt, Request, Salvage, Service, Stored,
};
use rbc_types::Mutex;

use crate::block_on;
use crate::lab::{FIRST, Lab, OWNER, operator};

/// Passes each receipt through `change`, and with `replay` repeats its first answer to a read.
struct Tampering {
    honest: Coordinator,
    change: fn(&mut Receipt),
    replay: Option<Mutex<Option<Latest>>>,
}

#[async_trait]
impl Service for Tampering {
    async fn mandate(&self) -> Result<Mandate, LedgerError> {
        self.honest.mandate().await
    }

    async fn append(&self, stored: Stored) -> Result<Receipt, LedgerError> {
        let mut receipt = self.honest.append(stored).await?;
        (self.change)(&mut receipt);
        Ok(receipt)
    }

    async fn read_latest(&self, label: Label, nonce: Nonce) -> Result<Latest, LedgerError> {
        let mut latest = self.honest.read_latest(label, nonce).await?;
        (self.change)(&mut latest.fresh);
        Ok(match &self.replay {
            Some(first) => first.lock().get_or_insert(latest).clone(),
            None => latest,
        })
    }
}

fn through(lab: &Lab, change: fn(&mut Receipt), replay: bool) -> Client {
    let replay = replay.then(Mutex::default);
    Client::new(
        lab.identity,
        &OWNER,
        Arc::new(Tampering { honest: lab.coordinator(), change, replay }),
    )
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, LedgerError>) {
    assert!(matches!(outcome, Err(LedgerError::Unproved(_))), "{outcome:?}");
}

#[test]
fn a_replayed_receipt_is_refused() {
    block_on(async {
        let lab = Lab::start().await;
        for (index, client) in [(1, through(&lab, |_| (), true)), (2, through(&lab, |_| (), true))]
        {
            client.read("v").await.unwrap();
            lab.client().update("v", b"new", index).await.unwrap();
            refused(client.read("v").await);
        }
    });
}

#[test]
fn minority_repeated_and_foreign_signatures_are_refused() {
    let changes: [fn(&mut Receipt); 5] = [
        |receipt| receipt.votes.truncate(1),
        |receipt| receipt.votes = vec![receipt.votes[0].clone(); 3],
        |receipt| receipt.votes[1].signature = receipt.votes[0].signature,
        |receipt| receipt.mandate.view.members.retain(|member| *member == receipt.votes[0].member),
        |receipt| receipt.mandate.view.number += 1,
    ];
    for change in changes {
        block_on(async {
            let lab = Lab::start().await;
            refused(through(&lab, change, false).update("v", b"block", 1).await);
            refused(through(&lab, change, false).read("v").await);
        });
    }
}

#[test]
fn another_instance_cannot_answer_for_this_one() {
    block_on(async {
        let (lab, other) = (Lab::start().await, Lab::start().await);
        refused(Client::new(lab.identity, &OWNER, Arc::new(other.coordinator())).read("v").await);
    });
}

#[test]
fn an_old_or_forked_store_is_refused() {
    block_on(async {
        let lab = Lab::start().await;
        let empty = lab.forked();
        lab.client().update("v", b"one", 1).await.unwrap();
        let (fork, rival) = {
            let fork = lab.forked();
            (fork.clone(), fork.without(&["a"]).client())
        };
        rival.read("v").await.unwrap();
        lab.without(&["c"]).client().update("v", b"true", 2).await.unwrap();
        refused(empty.client().read("v").await);
        refused(fork.client().read("v").await);

        // The fork takes the rival entry, and so does the endorser that lags.
        rival.update("v", b"false", 2).await.unwrap_err();
        fork.client().read("v").await.unwrap_err();
        // The two that disagree cannot hand over by themselves.
        let recruits = lab.recruit(&["d", "e", "f"]).await;
        lab.without(&["a"]).coordinator().replace(&operator(), &recruits).await.unwrap_err();
        lab.coordinator().resume().await.unwrap();
        assert_eq!(lab.client().read("v").await, Ok(Some((2, b"true".into()))));
    });
}

#[test]
fn what_a_consent_has_dropped_does_not_return() {
    block_on(async {
        let lab = Lab::start().await;
        lab.client().update("v", b"one", 1).await.unwrap();
        let old = lab.forked();
        for index in 2..=3 {
            lab.client().update("v", b"dropped", index).await.unwrap();
        }
        let new = old.found(Salvage::from_backend(&old, old.identity).await.unwrap()).await;
        // Twice, so that an entry has been signed for an identity before the last.
        let new = new.found(Salvage::from_backend(&new, new.identity).await.unwrap()).await;
        new.client().update("v", b"two", 2).await.unwrap();
        let swapped = new.forked();
        swapped.entries.lock().extend(lab.entries.lock().clone());
        refused(swapped.client().read("v").await);
        assert_eq!(new.client().read("v").await, Ok(Some((2, b"two".into()))));
    });
}

#[test]
fn of_two_rival_replacements_one_takes_over() {
    block_on(async {
        let lab = Lab::start().await;
        lab.client().update("v", b"one", 1).await.unwrap();
        let fork = lab.forked();
        let (ours, theirs) =
            (lab.recruit(&["d", "e", "f"]).await, lab.recruit(&["g", "h", "i"]).await);
        fork.without(&["a", "b"]).coordinator().replace(&operator(), &theirs).await.unwrap_err();
        lab.coordinator().replace(&operator(), &ours).await.unwrap();
        lab.client().update("v", b"two", 2).await.unwrap();
        fork.coordinator().resume().await.unwrap_err();
        let rivals = fork.coordinator().roster().await.unwrap().next.unwrap();
        for (address, member) in rivals.addresses.iter().zip(rivals.mandate.view.members) {
            let answer =
                lab.call(address, member, &Request::ReadLatest(Label([0; 32]), [0; 16])).await;
            assert_eq!(answer.unwrap_err(), Refusal::NotActive.into());
        }
    });
}

#[test]
fn only_the_owner_appends_and_only_the_operator_replaces() {
    block_on(async {
        let (lab, stranger) = (Lab::start().await, SecretKey::from_seed(&[9; 32]));
        let mandate = lab.coordinator().mandate().await.unwrap();
        let ask =
            async |request| lab.call("a", mandate.view.members[0], &request).await.unwrap_err();
        let block = b"forged".to_vec();
        let own = Entry::new(
            (operator().public(), lab.identity),
            &stranger,
            hash("name", "v"),
            Tail::default(),
            hash("block", &block),
        );
        let entry = Entry { owner: SecretKey::from_seed(&OWNER).public(), ..own };
        assert_eq!(ask(Request::NewLedger(entry.clone())).await, Refusal::Unauthorized.into());
        lab.coordinator()
            .append(Stored { entry, block, previous_receipt: None, tag: None })
            .await
            .unwrap_err();
        let theirs = Client::new(lab.identity, &[9; 32], Arc::new(lab.coordinator()));
        theirs.update("v", b"their own", 1).await.unwrap();
        assert_eq!(lab.client().read("v").await, Ok(None));

        let mut view = mandate.view.clone();
        view.number += 1;
        let next = Mandate::new(&stranger, mandate.charter.clone(), view);
        assert_eq!(ask(Request::Finalize(next)).await, Refusal::Unauthorized.into());
        assert_eq!(ask(Request::Finalize(mandate.clone())).await, Refusal::Unauthorized.into());
        assert_eq!(
            ask(Request::Initialize(Default::default())).await,
            Failure::Refused(Refusal::Enlisted)
        );
        let network: Arc<dyn Network> = Arc::new(lab.clone());
        let recruits = lab.recruit(&FIRST).await;
        let usurped =
            rbc_nimble::found(&lab, &network, &stranger, &recruits, Default::default()).await;
        assert!(usurped.unwrap_err().to_string().contains("another operator"));
    });
}
