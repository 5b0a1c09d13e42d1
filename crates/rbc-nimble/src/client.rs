//! The paper's update and read protocols. This is all that an application has to trust, beside the
//! endorsers.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use lru::LruCache;
use rbc_endorser::{Charter, Entry, Hash, Label, Mandate, Nonce, PublicKey, SecretKey, Tail, hash};
use rbc_ledger::{Ledger, LedgerError, MAX_ENTRY_BYTES};
use rbc_types::{Mutex, Runtime, random};

use crate::claims::{Claim, Claims};
use crate::runtime::Tokio;
use crate::{Latest, Receipt, Result, Service, Stored};

/// Ledgers whose tail is remembered. An update of any other begins with a read.
const REMEMBERED_LEDGERS: NonZeroUsize = NonZeroUsize::new(1024).expect("it is not zero");

/// One owner's ledgers, by name.
///
/// It is also a [`Ledger`], for entries that name their writer: there, equal entries at one index
/// are the same append, and may all succeed. Anything else needs [`Client::update`].
pub struct Client {
    identity: Hash,
    owner: SecretKey,
    service: Arc<dyn Service>,
    /// The last mandate that has passed, which most receipts share.
    checked: Mutex<Option<Mandate>>,
    /// The digests of the views in the last lineage that has passed.
    heirs: Mutex<BTreeSet<Hash>>,
    charter: OnceLock<Charter>,
    endorsed: Mutex<LruCache<Label, (Tail, Receipt)>>,
    claims: Claims,
    runtime: Arc<dyn Runtime>,
}

/// A ledger's latest entry, as proved.
struct Proved {
    tail: Tail,
    receipt: Receipt,
    stored: Option<Stored>,
}

impl Client {
    /// `identity` must come from somewhere that the host cannot change. Whoever has `secret`, 32
    /// random bytes, owns the same ledgers. Blocks are not encrypted.
    pub fn new(identity: Hash, secret: &[u8; 32], service: Arc<dyn Service>) -> Self {
        Self {
            identity,
            owner: SecretKey::from_seed(secret),
            service,
            checked: Mutex::default(),
            heirs: Mutex::default(),
            charter: OnceLock::new(),
            endorsed: Mutex::new(LruCache::new(REMEMBERED_LEDGERS)),
            claims: Claims::new(),
            runtime: Arc::new(Tokio),
        }
    }

    /// Draws its nonces and tags from `runtime`, in place of the kernel.
    pub fn on(self, runtime: Arc<dyn Runtime>) -> Self {
        Self { runtime, ..self }
    }

    /// The latest index and block, or `None` if there is no entry yet. No update that had
    /// completed before this began is missing.
    pub async fn read(&self, name: &str) -> Result<Option<(u64, Vec<u8>)>> {
        self.read_with(name, self.nonce()).await
    }

    /// Adds entry number `index`, counting from 1, if the latest is the one before. Of all calls
    /// for one index, in any process, at most one returns `Ok`, even if their blocks are equal.
    ///
    /// After `Conflict`, read again: if others have followed it, this call's own entry may have been
    /// added. `Refused` has changed nothing, and is final. After any other error the entry may or
    /// may not be added, so repeat the call on this client, with the same arguments.
    pub async fn update(&self, name: &str, block: &[u8], index: u64) -> Result<()> {
        check(block, index)?;
        let update = hash("update", &(name, block, index));
        let claim = self.claims.open(update, &*self.runtime);
        let outcome = self.add(name, block, index, Some(&claim)).await;
        self.claims.settle(update, &claim, outcome)
    }

    /// `Ok` if the entry is endorsed, whoever has sent it.
    async fn add(&self, name: &str, block: &[u8], index: u64, claim: Option<&Claim>) -> Result<()> {
        let (operator, name) = (self.operator().await?, hash("name", name));
        let label = Label::new(operator, self.owner.public(), name);
        let before = match claim.and_then(|claim| claim.previous.get()) {
            Some(before) => before.clone(),
            None => self.before(label, index).await?,
        };
        claim.map(|claim| claim.previous.get_or_init(|| before.clone()));
        let ((previous, previous_receipt), tag) = (before, claim.map(|claim| claim.tag));
        let digest = Stored::digest(block, tag);
        let entry = Entry::new((operator, self.identity), &self.owner, name, previous, digest);
        let tail = entry.tail(operator);
        let stored = Stored { entry, block: block.to_vec(), previous_receipt, tag };
        match self.service.append(stored).await {
            Ok(receipt) if !receipt.endorses(label, tail) => return Err(forged()),
            Ok(receipt) if self.trusts(&receipt).await? => {
                self.remember(label, tail, receipt);
                return Ok(());
            }
            // A kept receipt can be of a lineage that the operator has ended since.
            Ok(receipt) if receipt.mandate.seems_heir_in(self.identity) => {}
            Ok(_) => return Err(forged()),
            // A conflict needs proof too, or the entry could take effect after all.
            Err(LedgerError::Conflict) => {}
            Err(error) => return Err(unless_claim(error)),
        }
        match self.prove(label, self.nonce()).await? {
            latest if latest.tail.height < index => Err(forged()),
            latest if latest.tail == tail => Ok(()),
            Proved { stored: Some(next), .. } if next.entry.previous == tail => Ok(()),
            _ => Err(LedgerError::Conflict),
        }
    }

    /// The endorsed tail that entry `index` follows. Nothing is signed without it.
    async fn before(&self, label: Label, index: u64) -> Result<(Tail, Option<Receipt>)> {
        let height = index.checked_sub(1).ok_or(LedgerError::Conflict)?;
        let known = self.endorsed.lock().get(&label).cloned();
        let (tail, receipt) = match known {
            None if height == 0 => return Ok((Tail::default(), None)),
            Some(known) if known.0.height >= height => known,
            _ => {
                self.prove(label, self.nonce()).await.map(|latest| (latest.tail, latest.receipt))?
            }
        };
        if tail.height == height { Ok((tail, Some(receipt))) } else { Err(LedgerError::Conflict) }
    }

    async fn read_with(&self, name: &str, nonce: Nonce) -> Result<Option<(u64, Vec<u8>)>> {
        let label = Label::new(self.operator().await?, self.owner.public(), hash("name", name));
        let Proved { tail, stored, .. } = self.prove(label, nonce).await?;
        Ok(stored.map(|stored| (tail.height, stored.block)))
    }

    async fn prove(&self, label: Label, nonce: Nonce) -> Result<Proved> {
        let Charter { operator, ref forebears, .. } = *self.charter().await?;
        let Latest { stored, fresh, endorsed } =
            self.service.read_latest(label, nonce).await.map_err(unless_claim)?;
        let tail = stored.as_ref().map_or_else(Tail::default, |stored| stored.entry.tail(operator));
        // One old endorser that has been broken into can plant a tail in a handover.
        let is_authentic = |stored: &Stored| {
            let mut identities = [&self.identity].into_iter().chain(forebears.iter().rev());
            identities.any(|identity| stored.is_authentic(operator, *identity))
        };
        let is_proved = stored.as_ref().is_none_or(is_authentic)
            && self.trusts(&fresh).await?
            && match &endorsed {
                None => fresh.is_exact(label, tail, nonce),
                Some(receipt) => {
                    fresh.bounds(label, tail.height, nonce)
                        && self.trusts(receipt).await?
                        && receipt.endorses(label, tail)
                }
            };
        if !is_proved {
            return Err(forged());
        }
        let receipt = endorsed.unwrap_or(fresh);
        self.remember(label, tail, receipt.clone());
        Ok(Proved { tail, receipt, stored })
    }

    fn nonce(&self) -> Nonce {
        random(&*self.runtime)
    }

    /// Whether its view is one that the operator has signed, or an heir of one.
    async fn trusts(&self, Receipt { mandate, .. }: &Receipt) -> Result<bool> {
        if self.checked.lock().as_ref() == Some(mandate) {
            return Ok(true);
        }
        let is_true = match mandate.seems_heir_in(self.identity) {
            true => self.is_heir(mandate.digest()).await?,
            false => mandate.is_of(self.identity),
        };
        if is_true {
            *self.checked.lock() = Some(mandate.clone());
        }
        Ok(is_true)
    }

    async fn is_heir(&self, view: Hash) -> Result<bool> {
        if self.heirs.lock().contains(&view) {
            return Ok(true);
        }
        let lineage = self.service.lineage().await.map_err(unless_claim)?;
        let mut heirs = self.heirs.lock();
        if let Some(digests) = lineage.and_then(|it| it.verify(self.identity, &heirs)) {
            *heirs = BTreeSet::from_iter(digests);
        }
        Ok(heirs.contains(&view))
    }

    async fn charter(&self) -> Result<&Charter> {
        if let Some(charter) = self.charter.get() {
            return Ok(charter);
        }
        let Mandate { charter, .. } = self.service.mandate().await.map_err(unless_claim)?;
        let is_true = charter.identity() == self.identity;
        is_true.then(|| self.charter.get_or_init(|| charter)).ok_or_else(forged)
    }

    async fn operator(&self) -> Result<PublicKey> {
        Ok(self.charter().await?.operator)
    }

    fn remember(&self, label: Label, tail: Tail, receipt: Receipt) {
        let mut endorsed = self.endorsed.lock();
        if endorsed.peek(&label).is_none_or(|(known, _)| known.height <= tail.height) {
            endorsed.put(label, (tail, receipt));
        }
    }
}

#[async_trait]
impl Ledger for Client {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<()> {
        check(entry, 1)?;
        self.add(label, entry, 1, None).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<()> {
        if index < 2 {
            return Err(LedgerError::Conflict);
        }
        check(entry, index)?;
        self.add(label, entry, index, None).await
    }

    async fn read_latest(&self, label: &str, nonce: Nonce) -> Result<(u64, Vec<u8>)> {
        self.read_with(label, nonce).await?.ok_or(LedgerError::NotFound)
    }

    async fn try_append(&self, label: &str) -> Result<()> {
        let label = Label::new(self.operator().await?, self.owner.public(), hash("name", label));
        self.service.try_append(label).await.map_err(unless_claim)
    }

    async fn mend(&self) {
        self.service.mend().await;
    }

    fn identity(&self) -> Option<[u8; 32]> {
        Some(self.identity)
    }

    fn warning(&self) -> Option<String> {
        self.service.warning()
    }
}

fn check(block: &[u8], index: u64) -> Result<()> {
    if block.len() > MAX_ENTRY_BYTES {
        return Err(LedgerError::Refused("a block has at most 1 MiB; keep a hash instead".into()));
    } else if index == 0 {
        return Err(LedgerError::Refused("entries count from 1; give the first that index".into()));
    }
    Ok(())
}

/// These errors say something about a ledger, which a coordinator may not unproved.
fn unless_claim(error: LedgerError) -> LedgerError {
    match error {
        LedgerError::Conflict | LedgerError::NotFound => forged(),
        // It may have passed the entry on all the same.
        LedgerError::Refused(why) => LedgerError::Unproved(why),
        error => error,
    }
}

fn forged() -> LedgerError {
    LedgerError::Unproved(
        "no majority of endorsers has signed for the store's answer, so it is old or forged; put back the true store".into(),
    )
}
