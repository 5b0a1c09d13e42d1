//! Checks that no node shows `protected` or `safe_to_stop` for long after it has stopped being so.
//!
//! It asks every node for one status after another while the faults come, and compares each with
//! what the host knows to have been wrong, without a break, since before [`LIMIT`].

use std::collections::BTreeMap;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use rbc_node::{State, Status};
use tokio::time::{Instant, sleep};

use crate::Failure;
use crate::world::{LEDGER_NAME, Machine, World};

/// A node tries its disk every second, and a request or the ledger may take two more, or three. Its
/// clock may run at half speed, and a status takes some time.
pub(crate) const LIMIT: Duration = Duration::from_secs(7);
const STEP: Duration = Duration::from_millis(200);

/// Something that a node could observe. Machines go by their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ill {
    Down(usize),
    DiskHangs(usize),
    DiskIsUnreadable(usize),
    DiskIsBlank(usize),
    /// The first gets no answer from the second.
    Apart(usize, usize),
    ApartFromLedger(usize),
    LedgerIsFull,
    LedgerIsEmpty,
}

#[derive(Default)]
pub(crate) struct Truth {
    since: BTreeMap<Ill, Instant>,
    /// By machine, with when they were asked for.
    statuses: BTreeMap<usize, (Instant, BoxFuture<'static, Option<Status>>)>,
    /// The statuses that had an old enough ill to tell of.
    pub(crate) tested: u64,
}

impl Truth {
    /// Lets `time` pass, and looks at its start, at its end, and at every step between.
    pub(crate) async fn watch(&mut self, world: &World, time: Duration) -> Result<(), Failure> {
        let end = Instant::now() + time;
        loop {
            self.look(world)?;
            match end.saturating_duration_since(Instant::now()) {
                Duration::ZERO => return Ok(()),
                rest => sleep(rest.min(STEP)).await,
            }
        }
    }

    fn look(&mut self, world: &World) -> Result<(), Failure> {
        let (now, ills) = (Instant::now(), ills(world));
        self.since.retain(|ill, _| ills.contains(ill));
        for ill in ills {
            self.since.entry(ill).or_insert(now);
        }
        for (nth, machine) in world.machines.iter().enumerate() {
            if let Some((asked, mut status)) = self.statuses.remove(&nth) {
                match (&mut status).now_or_never() {
                    Some(Some(status)) => self.check(world, nth, asked, &status)?,
                    Some(None) => {}
                    None => drop(self.statuses.insert(nth, (asked, status))),
                }
            }
            let ask =
                || (now, machine.process.ask(|node| async move { node.status().await }).boxed());
            self.statuses.entry(nth).or_insert_with(ask);
        }
        Ok(())
    }

    fn check(
        &mut self,
        world: &World,
        nth: usize,
        asked: Instant,
        status: &Status,
    ) -> Result<(), Failure> {
        let old =
            |ill: Ill| self.since.get(&ill).filter(|since| **since + LIMIT <= asked).map(|_| ill);
        let of_copy = |other: usize| {
            let disk =
                [Ill::DiskHangs, Ill::DiskIsUnreadable, Ill::DiskIsBlank].map(|ill| ill(other));
            [Ill::Down(other), Ill::Apart(nth, other)].into_iter().chain(disk).find_map(old)
        };
        let of_ledger = [Ill::ApartFromLedger(nth), Ill::LedgerIsFull, Ill::LedgerIsEmpty]
            .into_iter()
            .find_map(old);
        let listed =
            |other: &usize| status.nodes.iter().any(|it| it.name == world.machines[*other].name);
        let listed = Vec::from_iter((0..world.machines.len()).filter(listed));
        let of_node = |other: usize| of_copy(other).or(old(Ill::ApartFromLedger(other)));
        let unprotected = of_ledger.or(listed.iter().copied().find_map(of_node));
        let others = listed.iter().filter(|other| **other != nth).map(|other| of_copy(*other));
        let no_other_copy =
            others.collect::<Option<Vec<_>>>().and_then(|ills| ills.first().copied());
        let unsafe_to_stop = of_ledger.or(old(Ill::DiskHangs(nth))).or(no_other_copy);
        self.tested += u64::from(unprotected.is_some());
        let shown = [
            ("protected", status.state == State::Protected, unprotected),
            ("safe_to_stop", status.safe_to_stop, unsafe_to_stop),
        ];
        match shown
            .into_iter()
            .find_map(|(what, is_shown, ill)| Some((what, ill.filter(|_| is_shown)?)))
        {
            Some((what, ill)) => Err(Failure::Green(status.node.clone(), what, ill)),
            None => Ok(()),
        }
    }
}

fn ills(world: &World) -> Vec<Ill> {
    let wires = world.wires.lock();
    let are_apart = |one: &str, other: &str| {
        let is_between =
            |(from, to): &(String, String)| [(one, other), (other, one)].contains(&(from, to));
        wires.severed.iter().chain(&wires.silences).any(is_between)
    };
    let mut ills = vec![
        (Ill::LedgerIsFull, world.ledger.check_room().is_err()),
        (Ill::LedgerIsEmpty, world.ledger.is_empty()),
    ];
    for (nth, Machine { name, process, twin, .. }) in world.machines.iter().enumerate() {
        let is_down = process.runtime.is_dead() || process.runtime.is_paused();
        let ([hangs, is_unreadable], is_blank) =
            (process.disk.is_out_of_order(), process.disk.is_blank());
        // A twin can answer in its place, and a node that is down cannot look.
        let (is_single, can_look) = (twin.is_none(), twin.is_none() && !is_down);
        ills.extend([
            (Ill::Down(nth), is_single && is_down),
            (Ill::DiskHangs(nth), can_look && hangs),
            (Ill::DiskIsUnreadable(nth), can_look && is_unreadable),
            (Ill::DiskIsBlank(nth), can_look && is_blank),
            (Ill::ApartFromLedger(nth), are_apart(name, LEDGER_NAME)),
        ]);
        let others = world.machines.iter().enumerate();
        ills.extend(others.map(|(other, it)| (Ill::Apart(nth, other), are_apart(name, &it.name))));
    }
    ills.into_iter().filter_map(|(ill, holds)| holds.then_some(ill)).collect()
}
