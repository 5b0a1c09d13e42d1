//! What the server remembers of the history and of each client: the paper's Algorithm 2.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::key::Kind;
use crate::message::{ADMIN, Executed, Operation, Point, Reply, Request, Token};
use crate::{Application, Error, Key, MAX_CLIENTS};

#[derive(BorshSerialize, BorshDeserialize)]
pub(crate) struct Group {
    admin_key: Key,
    key: Key,
    head: Point,
    /// The administrator has one too.
    slots: BTreeMap<u64, Slot>,
    stable: u64,
    /// The sequence number of the last change of members.
    changed: u64,
    is_halted: bool,
}

#[derive(BorshSerialize, BorshDeserialize)]
struct Slot {
    /// The latest point that the client has said it has seen.
    acknowledged: Point,
    /// Its operation since then. The outcome is kept for a retry.
    token: Option<Token>,
    last: Executed,
}

impl Slot {
    fn new(point: Point) -> Self {
        Self {
            acknowledged: Point::default(),
            token: None,
            last: Executed { point, result: Ok(Vec::new()) },
        }
    }
}

impl Group {
    pub(crate) fn new(admin_key: Key, key: Key, head: Point, last_id: u64) -> Self {
        let slots = (ADMIN..=last_id).map(|id| (id, Slot::new(head))).collect();
        Self { admin_key, key, head, slots, stable: 0, changed: 0, is_halted: false }
    }

    pub(crate) fn is_halted(&self) -> bool {
        self.is_halted
    }

    pub(crate) fn open(&self, message: &[u8]) -> Result<Request, Error> {
        let under = |key: &Key, is_admin| {
            let request: Request = key.open(Kind::Request, message)?;
            let changes = !matches!(request.operation, Operation::Execute(_));
            let is_entitled = (request.client == ADMIN) == is_admin && changes == is_admin;
            is_entitled.then_some(request).ok_or(Error::Unreadable)
        };
        under(&self.key, false).or_else(|_| under(&self.admin_key, true))
    }

    pub(crate) fn reply(&self, request: &Request, outcome: Result<Executed, Error>) -> Vec<u8> {
        let key = if request.client == ADMIN { &self.admin_key } else { &self.key };
        key.seal(Kind::Reply, &Reply { token: request.token, stable: self.stable, outcome })
    }

    /// Executes a request if it continues this history, and halts for good if it is from another.
    pub(crate) fn handle(
        &mut self,
        request: &Request,
        salt: [u8; 16],
        application: &mut impl Application,
    ) -> Result<Executed, Error> {
        match self.slots.get(&request.client).filter(|_| !self.is_halted) {
            Some(slot) if slot.token == Some(request.token) => return Ok(slot.last.clone()),
            Some(slot) if slot.last.point == request.seen => {}
            // The client has been further than this. An honest network may deliver it that late.
            Some(slot)
                if request.seen == slot.acknowledged
                    || request.seen.sequence < slot.acknowledged.sequence =>
            {
                return Err(Error::Outdated);
            }
            _ => {
                self.is_halted = true;
                return Err(Error::Forked);
            }
        }
        self.head = self.head.after(request, salt);
        let result = match &request.operation {
            Operation::Execute(operation) => Ok(application.execute(operation)),
            Operation::Add(id) => self.add(*id).map(|()| Vec::new()),
            Operation::Remove(id) => self.remove(*id).map(|()| self.key.expose().to_vec()),
        };
        let last = Executed { point: self.head, result };
        let slot =
            Slot { acknowledged: request.seen, token: Some(request.token), last: last.clone() };
        self.slots.insert(request.client, slot);
        Ok(last)
    }

    /// Raises `stable` to the highest sequence number that more than half have acknowledged.
    pub(crate) fn settle(&mut self) {
        let mut seen: Vec<_> =
            self.slots.range(ADMIN + 1..).map(|(_, slot)| slot.acknowledged.sequence).collect();
        let minority = (seen.len() - 1) / 2;
        self.stable = self.stable.max(*seen.select_nth_unstable(minority).1);
    }

    fn add(&mut self, id: u64) -> Result<(), Error> {
        self.change_to(self.clients() + 1)?;
        self.slots.insert(id, Slot::new(self.head));
        Ok(())
    }

    fn remove(&mut self, id: u64) -> Result<(), Error> {
        if id == ADMIN || !self.slots.contains_key(&id) {
            return Err(Error::NoSuchClient);
        }
        self.change_to(self.clients() - 1)?;
        self.slots.remove(&id);
        self.key = Key::random();
        Ok(())
    }

    /// Majorities of two groups share a client only if the groups differ by one. So each change
    /// waits for the last, or a minority's fork could shrink its group until it was a majority.
    fn change_to(&mut self, clients: usize) -> Result<(), Error> {
        if !(1..=MAX_CLIENTS).contains(&clients) {
            return Err(Error::GroupSize);
        } else if self.stable < self.changed {
            return Err(Error::Unsettled);
        }
        self.changed = self.head.sequence;
        Ok(())
    }

    fn clients(&self) -> usize {
        self.slots.len() - 1
    }
}
