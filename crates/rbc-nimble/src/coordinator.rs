//! Appends and reads, between the backend and the endorsers.
//!
//! Nobody trusts a coordinator, and it keeps nothing that matters, so each client runs its own. An
//! entry goes into the backend first, which settles races. Whoever meets it there finishes its append.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use rbc_endorser::{Hash, Label, Lineage, Mandate, Nonce, PublicKey, Refusal, State, Tail};
use rbc_ledger::{Ledger, LedgerError};
use rbc_types::Mutex;

use crate::{Answer, Failure, Latest, Network, Receipt, Request, Result, Roster, Stored};

/// A call waits this long for a replacement, and then finishes it in place of whoever began it.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(3);
const HANDOVER_POLL: Duration = Duration::from_millis(10);
/// How often one call follows a change of endorsers, or a read tries for an entry's votes.
const MAX_ATTEMPTS: usize = 8;

/// What a client needs of a coordinator. It checks every answer.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    /// Any mandate of the instance.
    async fn mandate(&self) -> Result<Mandate>;

    /// Fails with `Conflict` if another entry has that height.
    async fn append(&self, stored: Stored) -> Result<Receipt>;

    /// A ledger's latest entry, with votes that cover `nonce`.
    async fn read_latest(&self, label: Label, nonce: Nonce) -> Result<Latest>;

    /// The way to the heirs whose receipts it has given, if there are any.
    async fn lineage(&self) -> Result<Option<Lineage>> {
        Ok(None)
    }

    /// See [`Ledger::mend`].
    async fn mend(&self) {}

    /// Fails if the backend would now turn an append away.
    async fn try_append(&self, _label: Label) -> Result<()> {
        Ok(())
    }

    /// What an operator should mend, although calls still work.
    fn warning(&self) -> Option<String> {
        None
    }
}

/// The [`Service`] of one instance, which also replaces its endorsers.
pub struct Coordinator {
    pub(crate) identity: Hash,
    pub(crate) backend: Arc<dyn Ledger>,
    pub(crate) network: Arc<dyn Network>,
    known: Mutex<Option<Arc<Known>>>,
    /// Calls that wait for one replacement take turns at finishing it.
    pub(crate) resuming: tokio::sync::Mutex<()>,
}

struct Known {
    roster: Roster,
    /// Why each endorser's last call failed, by address.
    troubles: Mutex<BTreeMap<String, Failure>>,
    /// Why one that has restarted has not come back.
    obstacle: Mutex<Option<String>>,
}

impl Coordinator {
    /// It runs on [`Network::runtime`], so by default its methods need a tokio runtime.
    pub fn new(identity: Hash, backend: Arc<dyn Ledger>, network: Arc<dyn Network>) -> Self {
        Self { identity, backend, network, known: Mutex::default(), resuming: ().into() }
    }

    /// What the backend says now.
    pub async fn roster(&self) -> Result<Roster> {
        Ok(Roster::load_true(&*self.backend, self.identity).await?.1)
    }

    /// The backend's roster, and for each current member why it cannot vote, if it cannot.
    pub async fn survey(&self) -> Result<(Roster, Vec<Option<Failure>>)> {
        let roster = self.roster().await?;
        let failures = roster.current.troubles(&self.network).await;
        Ok((roster, failures))
    }

    /// For each of the current members' processes that has been active in this instance, the tails
    /// that it has had. Nothing is signed, so they can only be a warning.
    pub async fn remembered(&self) -> Result<Vec<(String, State)>> {
        let ask = async |address: String| {
            let request = Request::Tails(self.identity);
            match self.network.call(&address, PublicKey([0; 32]), &request).await {
                Ok(Answer::Tails(state)) => Some((address, state?)),
                _ => None,
            }
        };
        let addresses = self.roster().await?.current.addresses;
        Ok(join_all(addresses.into_iter().map(ask)).await.into_iter().flatten().collect())
    }

    async fn known(&self) -> Result<Arc<Known>> {
        let known = self.known.lock().clone();
        match known {
            Some(known) => Ok(known),
            None => self.reload().await,
        }
    }

    async fn reload(&self) -> Result<Arc<Known>> {
        // A client checks what it is given.
        let (_, roster) = Roster::load(&*self.backend, self.identity).await?;
        let mut known = self.known.lock();
        known.take_if(|known| known.roster != roster);
        let (troubles, obstacle) = Default::default();
        Ok(known.get_or_insert_with(|| Arc::new(Known { roster, troubles, obstacle })).clone())
    }

    async fn operator(&self) -> Result<PublicKey> {
        Ok(self.known().await?.roster.current.mandate.charter.operator)
    }

    /// Gets a majority's votes, from whichever view is active.
    async fn poll(&self, request: Request) -> Result<Receipt> {
        let mut known = self.known().await?;
        for _ in 0..MAX_ATTEMPTS {
            let (panel, listener) = (&known.roster.current, known.clone());
            let pick = |answer| if let Answer::Vote(vote) = answer { Some(vote) } else { None };
            let hear =
                move |address: &str, failure: Option<&Failure>| listener.hear(address, failure);
            let tally = panel.ask_majority(&self.network, request.clone(), pick, hear).await;
            if panel.has_majority(&tally) {
                let votes = tally.answers.into_iter().map(|(_, vote)| vote).collect();
                return Ok(Receipt { mandate: panel.mandate.clone(), votes });
            }
            if tally.failures.iter().all(|(_, why)| *why == Refusal::Unauthorized.into()) {
                let why = "the store has an entry that its owner has not signed for this identity; put back the true store or, if a node ran on with an old URL, stop it and see `rbc ledger refound`";
                return Err(LedgerError::Unproved(why.into()));
            }
            let latest = self.await_handover().await?;
            if latest.roster.current == *panel {
                return Err(tally.shortfall());
            }
            known = latest;
        }
        Err(LedgerError::Unavailable("the endorsers keep changing".into()))
    }

    /// Reloads the roster, once no replacement is under way.
    async fn await_handover(&self) -> Result<Arc<Known>> {
        let runtime = self.network.runtime();
        let deadline = runtime.now() + HANDOVER_PATIENCE;
        while runtime.now() < deadline {
            let known = self.reload().await?;
            if known.roster.next.is_none() {
                return Ok(known);
            }
            runtime.sleep(HANDOVER_POLL).await;
        }
        self.resume().await?;
        self.reload().await
    }

    /// The second half of a read that appends have overtaken. Any entry at `height` or above will
    /// do, and endorsers keep their votes, so further appends do not make it start over.
    async fn read_from(&self, label: Label, height: u64) -> Result<(Stored, Receipt)> {
        let mut attempts = 0;
        loop {
            let stored = Stored::load(&*self.backend, &Stored::place(label)).await?;
            let has =
                stored.as_ref().map_or(0, |stored| stored.entry.previous.height.saturating_add(1));
            let Some(stored) = stored.filter(|_| has >= height) else {
                return Err(LedgerError::Unproved(format!(
                    "the store has been rolled back: it ends at entry {has}, and the endorsers at {height}; put back the true store, or see `rbc ledger refound`"
                )));
            };
            attempts += 1;
            match self.poll(Request::Append(stored.entry.clone())).await {
                Err(LedgerError::Unavailable(_)) if attempts < MAX_ATTEMPTS => {}
                polled => return Ok((stored, polled?)),
            }
        }
    }
}

impl Known {
    fn hear(&self, address: &str, failure: Option<&Failure>) {
        let mut troubles = self.troubles.lock();
        match failure {
            None | Some(Failure::Refused(Refusal::Taken(_))) => troubles.remove(address),
            Some(failure) => troubles.insert(address.to_owned(), failure.clone()),
        };
    }
}

#[async_trait]
impl Service for Coordinator {
    async fn mandate(&self) -> Result<Mandate> {
        Ok(self.known().await?.roster.current.mandate.clone())
    }

    async fn append(&self, stored: Stored) -> Result<Receipt> {
        let (operator, entry) = (self.operator().await?, stored.entry.clone());
        if !stored.is_authentic(operator, self.identity) {
            return Err(LedgerError::Refused(Refusal::Unauthorized.to_string()));
        }
        let (place, tail) = (Stored::place(entry.label(operator)), entry.tail(operator));
        let kept_receipt =
            |later: Stored| later.previous_receipt.filter(|_| later.entry.previous == tail);
        match stored.save(&*self.backend, &place, tail.height).await {
            Err(LedgerError::Conflict) => match Stored::load(&*self.backend, &place).await? {
                Some(same) if same.entry == entry => {}
                other => return other.and_then(kept_receipt).ok_or(LedgerError::Conflict),
            },
            saved => saved?,
        }
        let request = if tail.height == 1 { Request::NewLedger } else { Request::Append };
        match self.poll(request(entry)).await {
            Err(error) => {
                Stored::load(&*self.backend, &place).await?.and_then(kept_receipt).ok_or(error)
            }
            receipt => receipt,
        }
    }

    async fn read_latest(&self, label: Label, nonce: Nonce) -> Result<Latest> {
        let operator = self.operator().await?;
        let stored = Stored::load(&*self.backend, &Stored::place(label)).await?;
        // This also finishes an append whose coordinator has died, and rolls laggards forward.
        let (tail, request) = match &stored {
            Some(Stored { entry, .. }) => {
                (entry.tail(operator), Request::AppendWithReadLatest(entry.clone(), nonce))
            }
            None => (Tail::default(), Request::ReadLatest(label, nonce)),
        };
        let fresh = self.poll(request).await?;
        if fresh.votes.iter().all(|vote| vote.tail == tail) {
            return Ok(Latest { stored, fresh, endorsed: None });
        }
        let height = fresh.votes.iter().map(|vote| vote.tail.height).max().unwrap_or_default();
        let (stored, endorsed) = self.read_from(label, height).await?;
        Ok(Latest { stored: Some(stored), fresh, endorsed: Some(endorsed) })
    }

    async fn lineage(&self) -> Result<Option<Lineage>> {
        Ok(self.known().await?.roster.lineage.clone())
    }

    async fn mend(&self) {
        let Some(known) = self.known.lock().clone() else { return };
        if known.roster.lineage.is_none()
            || !known.troubles.lock().values().any(Failure::needs_handover)
        {
            return;
        }
        let obstacle = self.rejoin().await.err().map(|error| error.to_string());
        if let Ok(now) = self.reload().await {
            let number = now.roster.current.mandate.view.number;
            if number > known.roster.current.mandate.view.number {
                tracing::info!(
                    event = "endorsers_rejoined",
                    "the endorsers have handed over to view {number}"
                );
            } else {
                *now.obstacle.lock() = obstacle;
            }
        }
    }

    async fn try_append(&self, label: Label) -> Result<()> {
        self.backend.try_append(&Stored::place(label)).await
    }

    fn warning(&self) -> Option<String> {
        let known = self.known.lock().clone()?;
        let troubles = known.troubles.lock();
        let (address, why) = troubles.first_key_value()?;
        let advice = match (&known.roster.lineage, &*known.obstacle.lock()) {
            (None, _) => "run `rbc ledger status`, before another is lost".to_owned(),
            (Some(_), None) => "it comes back by itself once every endorser runs".to_owned(),
            (Some(_), Some(obstacle)) => format!("it cannot come back yet: {obstacle}"),
        };
        Some(format!("endorser {address}: {why}; {advice}"))
    }
}
