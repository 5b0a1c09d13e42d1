//! A ledger behind the network, which loses its replies and delivers appends late. It can also be
//! emptied or go back.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use rbc_ledger::{Ledger, LedgerError};
use rbc_recovery::{Fate, Record};
use rbc_types::{Ballot, Mutex};
use tokio::time::Instant;

use crate::network::Route;

/// Every entry of one volume, in each of the *sites* that it may move between. By itself it is the
/// one that has the live record. Clones are the same.
#[derive(Clone, Default)]
pub struct SimLedger(Arc<Mutex<Book>>);

#[derive(Default)]
struct Book {
    /// The record's, at `home`.
    entries: Vec<Vec<u8>>,
    home: Site,
    /// The record's at other sites, and the segments of the history at any.
    others: BTreeMap<(Site, String), Vec<Vec<u8>>>,
    /// Every record that it has ever taken.
    log: Vec<Arc<Logged>>,
    /// The last ballot that was activated, whatever the entries say now.
    last_active: Ballot,
    /// The active ballot of each record that it has gone back to, with whether the operator has
    /// accepted that this loses what came after.
    returns: Vec<(Ballot, bool)>,
    /// How often it has been founded anew, which its clients can tell.
    refoundings: u8,
    /// How often it has lost entries, in that way or another.
    setbacks: u8,
    /// It answers reads, and turns appends away.
    is_full: bool,
}

pub(crate) struct Logged {
    pub(crate) at: Instant,
    pub(crate) record: Record,
    /// The ballot whose flushes the next one owes, unless a consent excuses them.
    pub(crate) follows: Ballot,
    /// The ledger has gone back to this record's ballot, and that rollback is accepted.
    pub(crate) is_rolled_back: bool,
}

pub(crate) type Site = u8;

/// One site as one process reaches it.
pub(crate) struct Remote(pub(crate) SimLedger, pub(crate) Route, pub(crate) Site);

fn is_segment(label: &str) -> bool {
    label.contains('!')
}

pub(crate) fn parse(entry: &[u8]) -> Option<Record> {
    // The JSON lies between the format version and the MAC.
    serde_json::from_slice(entry.get(8..entry.len().checked_sub(32)?)?).ok()
}

impl Book {
    fn at(&mut self, (site, label): (Site, &str)) -> &mut Vec<Vec<u8>> {
        match (is_segment(label), site == self.home) {
            (true, _) => self.others.entry((site, label.to_owned())).or_default(),
            (false, true) => &mut self.entries,
            (false, false) => self.others.entry((site, String::new())).or_default(),
        }
    }

    /// For a record that is about to go live at `site`.
    fn move_to(&mut self, site: Site) {
        let arrived = self.others.remove(&(site, String::new())).unwrap_or_default();
        let [old, new] = [&self.entries, &arrived].map(|entries| parse(entries.last()?)?.fate);
        assert!(
            matches!((&old, &new), (Some(Fate::Sealed { arrival: Some(named), .. }), Some(Fate::Arriving(name))) if named == name),
            "a second record goes live: the first is {old:?}, and it was {new:?}"
        );
        let left = std::mem::replace(&mut self.entries, arrived);
        self.others.insert((std::mem::replace(&mut self.home, site), String::new()), left);
    }
}

impl SimLedger {
    pub(crate) fn log(&self) -> Vec<Arc<Logged>> {
        self.0.lock().log.clone()
    }

    /// The last record that it took, which it may have lost since.
    pub(crate) fn last_taken(&self) -> Record {
        self.0.lock().log.last().expect("a volume begins with a record").record.clone()
    }

    /// What it has now, or else the last that it had.
    pub(crate) fn record(&self) -> Record {
        let present = self.0.lock().entries.last().and_then(|entry| parse(entry));
        present.unwrap_or_else(|| self.last_taken())
    }

    pub(crate) fn entries(&self) -> Vec<Vec<u8>> {
        self.0.lock().entries.clone()
    }

    pub(crate) fn home(&self) -> Site {
        self.0.lock().home
    }

    /// Empties a site that is not the home.
    #[cfg(test)]
    pub(crate) fn wipe(&self, site: Site) {
        self.0.lock().others.retain(|(at, _), _| *at != site);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().entries.is_empty()
    }

    /// How many of the last entries have the present nodes.
    pub(crate) fn entries_with_these_nodes(&self) -> usize {
        let nodes = self.record().nodes;
        let is_alike = |entry: &&Vec<u8>| parse(entry).is_some_and(|record| record.nodes == nodes);
        self.0.lock().entries.iter().rev().take_while(is_alike).count()
    }

    pub(crate) fn restore(&self, entries: Vec<Vec<u8>>, is_accepted: bool) {
        let mut book = self.0.lock();
        let record = entries.last().and_then(|entry| parse(entry));
        book.returns.extend(record.map(|record| (record.anchor().ballot, is_accepted)));
        (book.entries, book.setbacks) = (entries, book.setbacks + 1);
    }

    /// Goes back by one entry, as if restored from a backup.
    pub fn forget_last(&self) {
        let mut entries = self.entries();
        entries.pop();
        self.restore(entries, false);
    }

    /// Whether a disk may be of a history that nothing tells from a later part of the present one.
    pub(crate) fn has_rival_history(&self) -> bool {
        let book = self.0.lock();
        book.setbacks > book.refoundings.min(1)
    }

    pub(crate) fn has_lost_entries(&self) -> bool {
        self.0.lock().setbacks > 0
    }

    pub(crate) fn last_proposed(&self) -> Ballot {
        self.0.lock().log.last().map_or(Ballot(0), |it| it.record.highest_ballot())
    }

    pub(crate) fn refound(&self, entries: Vec<Vec<u8>>) {
        self.restore(entries, true);
        self.0.lock().refoundings += 1;
    }

    pub(crate) fn set_full(&self, is_full: bool) {
        self.0.lock().is_full = is_full;
    }

    pub(crate) fn check_room(&self) -> Result<(), LedgerError> {
        if self.0.lock().is_full {
            Err(LedgerError::Unavailable("it is full".into()))
        } else {
            Ok(())
        }
    }

    pub(crate) fn put(&self, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.put_at((self.home(), ""), None, entry, index)
    }

    fn read_at(&self, place: (Site, &str)) -> Result<(u64, Vec<u8>), LedgerError> {
        let mut book = self.0.lock();
        let entries = book.at(place);
        Ok((entries.len() as u64, entries.last().ok_or(LedgerError::NotFound)?.clone()))
    }

    fn put_at(
        &self,
        place @ (site, label): (Site, &str),
        previous: Option<&[u8]>,
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        self.check_room()?;
        let mut book = self.0.lock();
        let entries = book.at(place);
        let last = entries.last().map(Vec::as_slice);
        if entries.len() as u64 + 1 != index || previous.is_some_and(|it| Some(it) != last) {
            return Err(LedgerError::Conflict);
        }
        if is_segment(label) || parse(entry).is_some_and(|record| record.fate.is_some()) {
            entries.push(entry.to_vec());
            return Ok(());
        } else if site != book.home {
            book.move_to(site);
        }
        let before =
            book.entries.last().and_then(|last| parse(last)).map(|record| record.anchor().ballot);
        book.entries.push(entry.to_vec());
        let Some(record) = parse(entry) else { return Ok(()) };
        let active = record.anchor().ballot;
        if before != Some(active) && !record.is_newly_founded() {
            book.last_active = active;
        }
        let returned = book.returns.iter().rfind(|(to, _)| *to == active).map(|(_, it)| *it);
        let owes_all = record.is_newly_founded() || returned == Some(false);
        let follows = if owes_all { book.last_active } else { active };
        let is_rolled_back = returned == Some(true);
        book.log.push(Arc::new(Logged { at: Instant::now(), record, follows, is_rolled_back }));
        Ok(())
    }
}

#[async_trait]
impl Ledger for SimLedger {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.append(label, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.put_at((self.home(), label), None, entry, index)
    }

    async fn append_after(
        &self,
        label: &str,
        previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        self.put_at((self.home(), label), Some(previous), entry, index)
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        self.read_at((self.home(), label))
    }

    async fn try_append(&self, _: &str) -> Result<(), LedgerError> {
        self.check_room()
    }

    fn identity(&self) -> Option<[u8; 32]> {
        Some([self.0.lock().refoundings; 32])
    }
}

impl Route {
    /// Either the request or its reply may be lost.
    pub(crate) async fn call_ledger<T>(
        &self,
        request: impl Future<Output = Result<T, LedgerError>>,
    ) -> Result<T, LedgerError> {
        let carry = async |back| {
            self.process.step().await;
            self.carry(back).await.map_err(|error| LedgerError::Unavailable(error.to_string()))
        };
        carry(false).await?;
        let reply = request.await;
        carry(true).await?;
        reply
    }

    /// The same, and the request may arrive after its sender has given up.
    pub(crate) async fn append_to_ledger(
        &self,
        put: impl FnOnce() -> Result<(), LedgerError> + Send + 'static,
    ) -> Result<(), LedgerError> {
        let Some(delay) = self.wires.lock().fault() else {
            return self.call_ledger(async { put() }).await;
        };
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            put()
        });
        Err(LedgerError::Unavailable("the append is still on its way".into()))
    }
}

#[async_trait]
impl Ledger for Remote {
    async fn create(&self, label: &str, entry: &[u8]) -> Result<(), LedgerError> {
        self.append(label, entry, 1).await
    }

    async fn append(&self, label: &str, entry: &[u8], index: u64) -> Result<(), LedgerError> {
        self.1.call_ledger(async { self.0.put_at((self.2, label), None, entry, index) }).await
    }

    async fn append_after(
        &self,
        label: &str,
        previous: &[u8],
        entry: &[u8],
        index: u64,
    ) -> Result<(), LedgerError> {
        let (ledger, site, label) = (self.0.clone(), self.2, label.to_owned());
        let (previous, entry) = (previous.to_vec(), entry.to_vec());
        self.1
            .append_to_ledger(move || ledger.put_at((site, &label), Some(&previous), &entry, index))
            .await
    }

    async fn read_latest(&self, label: &str, _: [u8; 16]) -> Result<(u64, Vec<u8>), LedgerError> {
        self.1.call_ledger(async { self.0.read_at((self.2, label)) }).await
    }

    async fn try_append(&self, label: &str) -> Result<(), LedgerError> {
        self.1.call_ledger(self.0.try_append(label)).await
    }

    fn identity(&self) -> Option<[u8; 32]> {
        self.0.identity()
    }
}
