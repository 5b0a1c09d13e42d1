//! The endorsers of one view, and asking them all at once.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use borsh::{BorshDeserialize, BorshSerialize};
use rbc_endorser::{
    Charter, Hash, Label, Mandate, PublicKey, Refusal, SecretKey, Ties, View, Voucher, Warrant,
};
use rbc_ledger::LedgerError;
use rbc_types::{Runtime, random, timeout};
use tokio::sync::mpsc;

use crate::runtime::Tokio;
use crate::{Answer, Failure, Request, Result};

/// In a replacement, the rest get at least this long after a majority has answered.
const GRACE: Duration = Duration::from_secs(1);
/// In a survey they get as long as a first call does, so that a slow one is seldom reported as missing.
const SURVEY_GRACE: Duration = Duration::from_secs(2);

/// The way to endorsers. A call ends in bounded time.
#[async_trait]
pub trait Network: Send + Sync + 'static {
    /// Asks the endorser with the key `to`, in the process at `address`.
    async fn call(
        &self,
        address: &str,
        to: PublicKey,
        request: &Request,
    ) -> Result<Answer, Failure>;

    /// Where calls run and are timed. The default is the caller's tokio runtime.
    fn runtime(&self) -> &dyn Runtime {
        &Tokio
    }
}

/// A view, and where each member listens. Nobody has signed the addresses, so they say
/// where to look for a key and never which key to trust.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Panel {
    /// The view.
    pub mandate: Mandate,
    /// In the order of its members.
    pub addresses: Vec<String>,
}

/// A blank endorser.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// Where it listens.
    pub address: String,
    /// The key that it offers.
    pub key: PublicKey,
    /// Its attestation report, which nobody has checked yet.
    pub evidence: Option<Vec<u8>>,
}

/// Candidates that the operator is satisfied with.
pub struct Recruits {
    /// The members of the next view.
    pub candidates: Vec<Candidate>,
    /// What has satisfied the operator.
    pub voucher: Voucher,
    /// Which endorsers may follow them without the operator.
    pub warrant: Option<Warrant>,
}

/// What the members have said so far.
pub(crate) struct Tally<T> {
    pub(crate) answers: Vec<(PublicKey, T)>,
    pub(crate) failures: Vec<(String, Failure)>,
    /// The number of members that may fail.
    spare: usize,
}

impl Candidate {
    /// The one that the process at `address` offers.
    pub async fn at(network: &dyn Network, address: &str) -> Result<Self> {
        match network.call(address, PublicKey([0; 32]), &Request::Bootstrap).await {
            Ok(Answer::Key(key, evidence)) => Ok(Self { address: address.into(), key, evidence }),
            other => {
                let failure = other.err().unwrap_or_else(senseless);
                Err(LedgerError::Unavailable(format!("endorser {address}: {failure}")))
            }
        }
    }
}

impl Recruits {
    /// The view after `earlier`, or else the first.
    pub(crate) fn view(&self, earlier: Option<&Mandate>) -> View {
        let warrant = self.warrant.as_ref().map(Warrant::digest);
        let is_tied = |it: &&Mandate| warrant.is_some() || it.view.ties != Ties::default();
        View {
            number: earlier.map_or(0, |earlier| earlier.view.number.saturating_add(1)),
            members: self.candidates.iter().map(|candidate| candidate.key).collect(),
            voucher: self.voucher,
            ties: Ties { previous: earlier.filter(is_tied).map(Mandate::digest), warrant },
        }
    }

    /// Binds every one of them to the view after `earlier`, which must be a true one.
    pub(crate) async fn enlist(
        &self,
        network: &Arc<dyn Network>,
        operator: &SecretKey,
        (charter, earlier): (Charter, Option<&Mandate>),
    ) -> Result<Panel> {
        let panel = Panel {
            mandate: Mandate::new(operator, charter, self.view(earlier)),
            addresses: self.candidates.iter().map(|candidate| candidate.address.clone()).collect(),
        };
        if !panel.mandate.is_of(panel.mandate.charter.identity()) {
            let why = "a view needs 1 to 9 different endorsers, and the ledger's own operator key";
            return Err(LedgerError::Refused(why.into()));
        }
        panel.enlist(network).await.map(|()| panel)
    }
}

impl Panel {
    /// Whether it is of the instance `identity`, as far as that shows without a lineage.
    pub(crate) fn fits(&self, identity: Hash) -> bool {
        (self.mandate.seems_heir_in(identity) || self.mandate.is_of(identity))
            && self.addresses.len() == self.mandate.view.members.len()
    }

    pub(crate) async fn enlist(&self, network: &Arc<dyn Network>) -> Result<()> {
        let tally =
            self.ask_all(network, Request::Enlist(self.mandate.clone()), |_| Some(())).await;
        if tally.answers.len() < self.addresses.len() {
            return Err(tally.shortfall());
        }
        // It only lets them tell whether their machines can reboot.
        self.ask_all(network, Request::Introduce(self.addresses.clone()), |_| Some(())).await;
        Ok(())
    }

    /// For each member, why it cannot vote now, if it cannot.
    pub async fn troubles(&self, network: &Arc<dyn Network>) -> Vec<Option<Failure>> {
        let Tally { answers, failures, .. } = self.survey(network).await;
        let trouble = |(member, address): (&PublicKey, &String)| {
            let why = match answers.iter().find(|(asked, _)| asked == member) {
                Some((_, signer)) if *signer == Some(*member) => return None,
                Some(_) => "its answer is not signed with its key",
                None => "it does not answer",
            };
            let failure = failures.iter().find(|(at, _)| at == address).map(|it| it.1.clone());
            failure.or(Some(Failure::Unavailable(why.into())))
        };
        self.mandate.view.members.iter().zip(&self.addresses).map(trouble).collect()
    }

    /// Returns once a majority has given an answer that `pick` takes, or can no longer. The others
    /// still get the request, and `hear` is told how each call went.
    pub(crate) async fn ask_majority<T>(
        &self,
        network: &Arc<dyn Network>,
        request: Request,
        pick: impl Fn(Answer) -> Option<T>,
        hear: impl Fn(&str, Option<&Failure>) + Clone + Send + 'static,
    ) -> Tally<T> {
        let (mut replies, mut tally) = self.send(network, request, hear);
        while !self.is_decided(&tally)
            && let Some(reply) = replies.recv().await
        {
            tally.add(reply, &pick);
        }
        tally
    }

    /// The same, but it gives the others time too: as long again, or [`GRACE`].
    pub(crate) async fn ask_all<T>(
        &self,
        network: &Arc<dyn Network>,
        request: Request,
        pick: impl Fn(Answer) -> Option<T>,
    ) -> Tally<T> {
        self.ask_with_grace(GRACE, network, request, pick).await
    }

    /// Asks each member for a fresh vote. An answer is the key that has signed it, if one has.
    pub(crate) async fn survey(&self, network: &Arc<dyn Network>) -> Tally<Option<PublicKey>> {
        let (view, label, nonce) =
            (self.mandate.digest(), Label([0; 32]), random(network.runtime()));
        let signer = |answer| match answer {
            Answer::Vote(vote) if vote.nonce == Some(nonce) && vote.is_authentic(view, label) => {
                Some(Some(vote.member))
            }
            _ => Some(None),
        };
        self.ask_with_grace(SURVEY_GRACE, network, Request::ReadLatest(label, nonce), signer).await
    }

    async fn ask_with_grace<T>(
        &self,
        grace: Duration,
        network: &Arc<dyn Network>,
        request: Request,
        pick: impl Fn(Answer) -> Option<T>,
    ) -> Tally<T> {
        let (runtime, began) = (network.runtime(), network.runtime().now());
        let (mut replies, mut tally) = self.send(network, request, |_, _| ());
        while let Some(reply) = if self.has_majority(&tally) {
            timeout(runtime, grace.max(runtime.now() - began), replies.recv()).await.flatten()
        } else {
            replies.recv().await
        } {
            tally.add(reply, &pick);
        }
        tally
    }

    pub(crate) fn has_majority<T>(&self, tally: &Tally<T>) -> bool {
        tally.answers.len() >= self.mandate.view.majority()
    }

    fn is_decided<T>(&self, tally: &Tally<T>) -> bool {
        self.has_majority(tally) || tally.failures.len() > tally.spare
    }

    fn send<T>(
        &self,
        network: &Arc<dyn Network>,
        request: Request,
        hear: impl Fn(&str, Option<&Failure>) + Clone + Send + 'static,
    ) -> (mpsc::Receiver<Reply>, Tally<T>) {
        let (view, request) = (&self.mandate.view, Arc::new(request));
        let (sender, replies) = mpsc::channel(view.members.len());
        for (member, address) in view.members.iter().copied().zip(self.addresses.clone()) {
            let (way, request, sender, hear) =
                (network.clone(), request.clone(), sender.clone(), hear.clone());
            network.runtime().spawn(Box::pin(async move {
                let answer = way.call(&address, member, &request).await;
                hear(&address, answer.as_ref().err());
                sender.send((member, address, answer)).await.ok();
            }));
        }
        let spare = view.members.len() - view.majority();
        (replies, Tally { answers: Vec::new(), failures: Vec::new(), spare })
    }
}

type Reply = (PublicKey, String, Result<Answer, Failure>);

impl<T> Tally<T> {
    fn add(&mut self, (member, address, answer): Reply, pick: impl Fn(Answer) -> Option<T>) {
        match answer.and_then(|answer| pick(answer).ok_or_else(senseless)) {
            Ok(value) => self.answers.push((member, value)),
            Err(failure) => self.failures.push((address, failure)),
        }
    }

    /// Whether too many have failed in a way that no wait will mend.
    pub(crate) fn is_hopeless(&self) -> bool {
        self.failures.iter().filter(|(_, failure)| failure.is_final()).count() > self.spare
    }

    pub(crate) fn shortfall(&self) -> LedgerError {
        let mut reasons: Vec<_> = self
            .failures
            .iter()
            .map(|(address, why)| format!("endorser {address}: {why}"))
            .collect();
        reasons.sort();
        let reasons =
            if reasons.is_empty() { "an endorser is slow".into() } else { reasons.join("; ") };
        let full = self.failures.iter().filter(|(_, why)| *why == Refusal::Full.into());
        // No ledger is ever removed. It is not `Refused`, since a minority may have the entry.
        if full.count() > self.spare {
            return LedgerError::Unproved(format!(
                "the endorsers start no more ledgers ({reasons}); create another instance with `rbc ledger init`"
            ));
        } else if !self.is_hopeless() {
            return LedgerError::Unavailable(reasons);
        }
        LedgerError::Unproved(format!(
            "a majority of the store's endorsers is gone ({reasons}); put back the true store if this one is old, or see `rbc ledger refound`"
        ))
    }
}

fn senseless() -> Failure {
    Failure::Unavailable("its answer does not fit the request".into())
}
