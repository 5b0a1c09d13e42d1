//! The operator: grows and reconfigures the volume, and follows the runbook once the faults end.

use fastrand::Rng;
use rbc_node::{Register, State, Status, Terms};
use rbc_recovery::{Blocked, Commit, NodeEntry, Record};
use rbc_testkit::Image;

use crate::harm::{Due, Harm};
use crate::workload::GROWN;
use crate::world::{LAYOUT, Machine, World};

const ASTRAY: &str = "replace it with a blank disk";
const PROMISED: &str = "if that lasts, restart it";

/// What came of one look at the statuses.
#[derive(PartialEq)]
pub(crate) enum Step {
    Acted,
    NothingToDo,
    /// No disk has anything left of the volume.
    Hopeless,
}

impl World {
    /// Enlarges every disk, and has the primary take up the space.
    pub(crate) fn grow(&mut self) {
        self.disk_blocks = LAYOUT.disk_blocks(GROWN);
        for machine in &self.machines {
            machine
                .twin
                .iter()
                .chain([&machine.process])
                .for_each(|it| it.disk.enlarge(self.disk_blocks));
        }
        if let Some(client) = self.working_device() {
            let node = self.seen.lock().copies.processes[&client.primary].node.clone();
            drop(client.process.clone().run(async move { client.grow(&node).await }));
        }
    }

    /// Returns the nodes that it has added or removed.
    pub(crate) async fn reconfigure_at_random(&mut self, rng: &mut Rng) -> Vec<String> {
        let record = self.ledger.record();
        let backups = record.nodes.iter().filter(|node| node.name != record.primary_name());
        let remove =
            rng.choice(Vec::from_iter(backups)).filter(|_| rng.bool()).map(|it| it.name.clone());
        let add = record.nodes.len() < 4 && self.machines.len() < 7 && rng.bool();
        let staying = record.staying().filter(|node| Some(&node.name) != remove.as_ref());
        let count = staying.count() + usize::from(add);
        if count == 0 {
            return Vec::new();
        }
        let (added, f) = (add.then(|| self.new_name()), rng.usize(Record::choices_of_f(count)));
        self.reconfigure(remove.map(|name| (name, rng.bool())), added, f).await
    }

    fn new_name(&self) -> String {
        char::from(b'a' + self.machines.len() as u8).to_string()
    }

    /// A node to `remove` comes with whether that is forced.
    async fn reconfigure(
        &mut self,
        remove: Option<(String, bool)>,
        added: Option<String>,
        f: usize,
    ) -> Vec<String> {
        tracing::info!("removes {remove:?}, adds {added:?}, f = {f}");
        let change = |record: &mut Record| {
            let (mut nodes, mut leaving) = (record.nodes.clone(), record.leaving.clone());
            match remove.clone() {
                Some((name, true)) => nodes.retain(|node| node.name != name),
                unforced => leaving.extend(unforced.map(|(name, _)| name)),
            }
            nodes.retain(|node| Some(&node.name) != added.as_ref());
            nodes.extend(added.clone().map(|name| NodeEntry::added(&name, &name, &[].into())));
            record.f = f;
            record.set_nodes(nodes, leaving);
            Ok(())
        };
        if self.ledger.check_room().is_err() {
            return Vec::new();
        }
        match Register::open(self.slot(None)).await {
            Ok(register) if register.update(change).await.is_ok() => {}
            _ => return Vec::new(),
        }
        if let Some(name) = added.clone().filter(|name| *name == self.new_name()) {
            self.add_machine(name);
        }
        remove.into_iter().map(|(name, _)| name).chain(added).collect()
    }

    /// One step of `docs/troubleshooting.md`. `statuses` are those of the present machines.
    pub(crate) async fn follow_runbook(
        &mut self,
        statuses: &[(usize, Status)],
        harm: &Harm,
        may_consent: bool,
    ) -> Step {
        let (record, due) = (self.ledger.record(), harm.due(self));
        let find = |holds: &dyn Fn(&Status) -> bool| {
            statuses.iter().find(|it| holds(&it.1)).map(|it| it.0)
        };
        let says = |status: &Status, text: &str| {
            status.reason.as_ref().is_some_and(|it| it.contains(text))
        };
        let is_gone = |name: &str| self.machines.iter().any(|it| it.is_gone && it.name == name);
        let gone =
            record.nodes.iter().find(|node| is_gone(&node.name)).map(|node| node.name.clone());
        let is_advised = |node: &Status| {
            let advice = Blocked::NewerElsewhere(node.node.clone()).to_string();
            find(&|status| says(status, &advice)).is_some()
        };
        let asks = |status: &Status| says(status, "`rbc recover`");
        // The node of which the primary reports this problem.
        let named = |problem: &str| {
            let mut nodes = statuses.iter().flat_map(|(_, status)| &status.nodes);
            let node = nodes.find(|it| {
                it.problem
                    .as_ref()
                    .is_some_and(|it| it.contains("does not catch up") && it.contains(problem))
            })?;
            self.machines.iter().position(|machine| machine.name == node.name)
        };
        // An operator who knows that the ledger has not gone back does without such a disk.
        let is_planted = |machine: &Machine| {
            let blame = Blocked::RecordBehind(machine.name.clone()).to_string();
            harm.tampered && !harm.lost_record && find(&|status| says(status, &blame)).is_some()
        };
        let astray = named(ASTRAY)
            .or_else(|| self.machines.iter().position(is_planted).filter(|_| may_consent));
        let has_ledger = find(&|status| status.ledger_error.is_none()).is_some();
        let serves = |status: &Status| {
            self.seen.lock().copies.processes.values().any(|it| {
                it.name == status.node && !it.runtime.is_dead() && it.node.volume().is_some()
            })
        };

        if let Some(nth) = find(&|status| status.state == State::Failed)
            .or_else(|| find(&|status| says(status, "RECORD IS GONE") && serves(status)))
            .or_else(|| find(&|status| status.ledger_error.is_some() && asks(status) && has_ledger))
            .or_else(|| named(PROMISED).filter(|_| may_consent))
        {
            self.machines[nth].process.stop();
        } else if let Some(nth) = astray.filter(|_| self.ledger.has_rival_history()) {
            self.machines[nth].process.runtime.kill();
            self.machines[nth].process.disk.restore(Image::new());
        } else if let Some(removed) = self.machines.iter().find(|it| {
            !it.is_gone
                && find(&|status| says(status, &format!("removed node {:?}", it.name))).is_some()
        }) {
            let f = record.f.max(1);
            self.reconfigure(None, Some(removed.name.clone()), f).await;
        } else if find(&|status| !asks(status)).is_none()
            || find(&|it| asks(it) && serves(it)).is_some()
        {
            if may_consent && !due.needs_no_consent {
                let nth = statuses[self.rng.usize(..statuses.len())].0;
                return self.consent(nth, harm, due).await;
            }
            return Step::NothingToDo;
        } else if let Some(nth) = find(&is_advised) {
            self.machines.iter().for_each(|machine| machine.process.set_takeover(false));
            self.machines[nth].process.set_takeover(true);
        } else if is_gone(record.primary_name()) {
            if find(&|status| status.reason.iter().any(|it| !it.contains("is not serving")))
                .is_none()
            {
                self.machines[statuses[0].0].process.set_takeover(true);
            }
        } else if let Some(gone) = gone.filter(|_| self.working_device().is_some()) {
            let successor = (!record.leaving.contains(&gone)).then(|| self.new_name());
            self.reconfigure(Some((gone, true)), successor, record.f).await;
        } else {
            return Step::NothingToDo;
        }
        Step::Acted
    }

    async fn consent(&mut self, nth: usize, harm: &Harm, due: Due) -> Step {
        let process = &self.machines[nth].process;
        let shown = process.ask(|node| async move { node.outage(&Terms::default()).await });
        let shown =
            shown.await.map(|shown| shown.inspect_err(|refusal| tracing::info!("{refusal}")));
        let Some(Ok(outage)) = shown else { return Step::Acted };
        let known = self.ledger.last_taken();
        let mut terms = Terms::default();
        if outage.founding.is_some() {
            terms.commit = Some(known.commit);
            terms.blocks = known.blocks.filter(|_| due.honest || self.rng.bool());
        } else if outage.blocks_at_stake.is_some() && self.working_device().is_none() {
            // A whole disk of the last ballot is better than giving up blocks.
            let whole = outage
                .disks
                .iter()
                .filter(|disk| !disk.damaged && disk.ballot == Some(outage.ballot));
            let best = whole
                .filter(|disk| harm.is_witness(self, &disk.node))
                .max_by_key(|disk| disk.write_index);
            terms.from = best.map(|disk| disk.node.clone());
        }
        let is_harmless =
            (due.honest && known.commit != Commit::Memory) || harm.has_whole_witness(self);
        let was_never_open = self.seen.lock().devices.is_empty();
        match process.consent(terms, is_harmless, self.rng.u8(..4) == 0).await {
            Some(false) if !due.honest || was_never_open => Step::Hopeless,
            _ => Step::Acted,
        }
    }
}
