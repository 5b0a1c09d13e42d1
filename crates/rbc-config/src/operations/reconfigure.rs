//! Adding, moving and removing nodes. This changes the ledger's record, and the primary does the rest.
//!
//! A node to be removed is only marked as leaving. The primary takes it out once the others have
//! complete copies, so that holds wherever the command runs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use rbc_node::{Register, Status};
use rbc_recovery::{NodeEntry, Record, RecordError};
use tokio::time::{sleep, timeout};

use crate::access::register;
use crate::blocking::block_on;
use crate::config::Config;
use crate::error::usage;
use crate::names::{check_distinct, same_name};
use crate::target::Target;

const LEDGER_PATIENCE: Duration = Duration::from_secs(30);
/// How long the primary gets to confirm a removal, besides `timeout`.
const PRIMARY_PATIENCE: Duration = Duration::from_secs(10);
/// How long the command then waits for the primary's scrub. The removal goes on without it.
const SCRUB_PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);
const REMEDY: &str = "Wait until the nodes that stay are complete. --force goes on all the same, which can lose data or cost a consent";

/// The part of the record that this command changes.
#[derive(Clone, PartialEq)]
struct Membership {
    nodes: Vec<NodeEntry>,
    leaving: BTreeSet<String>,
    f: usize,
}

pub struct Reconfiguration {
    /// Names and addresses.
    pub add: Vec<(String, String)>,
    /// Nodes that keep their disks, with their new addresses.
    pub moves: Vec<(String, String)>,
    pub remove: Vec<String>,
    pub f: Option<usize>,
    /// Remove nodes at once.
    pub force: bool,
}

/// Returns the new record. `here` is the node of this machine, which may not be running. `scrub`
/// verifies its copy, where a node has to leave before its successor can copy.
pub fn reconfigure(
    config: &Config,
    here: Option<&Target>,
    args: &Reconfiguration,
    scrub: fn(&Target) -> anyhow::Result<()>,
) -> anyhow::Result<Arc<Record>> {
    let asked = here.filter(|_| !args.remove.is_empty());
    let running = asked.and_then(|here| Some((here, here.status().ok()?.node)));
    let running = running.filter(|(_, status)| status.primary.is_some());
    block_on(async {
        let register = register(config).await?;
        carry_out(config, &register, running.as_ref(), args, scrub).await?;
        Ok(register.record())
    })
}

async fn carry_out(
    config: &Config,
    register: &Register,
    running: Option<&(&Target, Status)>,
    args: &Reconfiguration,
    scrub: fn(&Target) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let record = register.record();
    let before = Membership::of(&record);
    let removed = named_for_removal(&record, args).map_err(usage)?;
    let mut after = before.changed(config, &removed, args).map_err(usage)?;
    let at_once = after.without(&removed);
    at_once.check(config).map_err(usage)?;
    at_once.check_limits(&record).map_err(usage)?;
    let is_new = |node: &NodeEntry| !before.nodes.contains(node);
    let is_replacement = after.nodes.iter().any(is_new);
    // A node that takes over a name or an address cannot run beside the one that had it.
    let can_overlap = after.check(config).is_ok();

    if removed.is_empty() || args.force || record.active.is_none() {
        return change(register, &before, &at_once).await;
    }
    if !can_overlap && removed.len() > 1 {
        bail!(
            "nothing was changed: a node whose name or address is taken over leaves before its successor has copied, so replace it by itself"
        );
    }
    if let Some(other) =
        at_once.leaving.first().filter(|_| !is_replacement && !removed.is_subset(&before.leaving))
    {
        bail!(
            "nothing was changed, because node {other:?} is on its way out, and would go too. Wait until it has, keep it with --add, or name it with --remove as well"
        );
    }
    if !(is_replacement && can_overlap) {
        let stays = |name: &String| {
            at_once.nodes.iter().any(|it| it.name == *name && !is_new(it))
                && !at_once.leaving.contains(name)
        };
        let mut others = running.iter().flat_map(|it| &it.1.nodes).filter(|node| stays(&node.name));
        if let Some((name, problem)) = others.find_map(|it| Some((&it.name, it.problem.as_ref()?)))
        {
            bail!(
                "nothing was changed, because node {name:?} has no complete copy: {problem}. {REMEDY}"
            );
        }
    }
    if !can_overlap {
        let Some((here, _)) = running.filter(|(_, status)| !removed.contains(&status.node)) else {
            bail!(
                "nothing was changed: the new node takes the old one's name or address, so it cannot copy first. Run this on a node that stays, which then verifies its own copy, or use --force"
            );
        };
        scrub(here).context("nothing was changed, because this node's copy is not whole")?;
        return change(register, &before, &at_once).await;
    }
    if record.version < 2 {
        bail!(
            "nothing was changed, because nodes of rbc 0.1.0 cannot check the other copies first. Upgrade every node, or make sure of those copies yourself and use --force"
        );
    }
    after.leaving.extend(removed.iter().cloned());
    change(register, &before, &after).await?;
    if is_replacement {
        return Ok(());
    }
    let is_done = |record: &Record| !removed.iter().any(|name| record.has_node(name));
    let is_accepted = |record: &Record| is_done(record) || record.is_verifying;
    let comes_true = async |limit, holds: &dyn Fn(&Record) -> bool| {
        let poll = async {
            while !register.refresh().await.is_ok_and(|record| holds(&record)) {
                sleep(POLL).await;
            }
        };
        timeout(limit, poll).await.is_ok()
    };
    if comes_true(PRIMARY_PATIENCE + config.timeout(), &is_accepted).await
        && (comes_true(SCRUB_PATIENCE, &is_done).await || is_accepted(&register.record()))
    {
        return Ok(());
    }
    let withdrawn = change(register, &after, &before).await;
    if is_done(&register.record()) {
        return Ok(());
    }
    withdrawn?;
    bail!(
        "nothing was changed, because no serving primary has confirmed that the other nodes have complete copies; see `rbc status`. {REMEDY}"
    )
}

async fn change(register: &Register, from: &Membership, to: &Membership) -> anyhow::Result<()> {
    let change = |record: &mut Record| {
        if ![from, to].contains(&&Membership::of(record)) {
            return Err(RecordError::Invalid(
                "someone else changed the nodes meanwhile; look again".into(),
            ));
        }
        to.put_into(record);
        Ok(())
    };
    let updated = timeout(LEDGER_PATIENCE, register.update(change)).await;
    let unknown =
        "the ledger did not answer, so the change may or may not be made; see `rbc status`";
    updated.context(unknown)?.map(drop).map_err(usage)
}

fn named_for_removal(record: &Record, args: &Reconfiguration) -> Result<BTreeSet<String>, String> {
    let find = |name: &String| match record.nodes.iter().find(|node| same_name(&node.name, name)) {
        None => Err(format!("the volume has no node {name:?}")),
        Some(node) if node.name == record.primary_name() => Err(format!(
            "node {name:?} is the primary; run `rbc switchover --to NODE` before removing it"
        )),
        Some(node) => Ok(node.name.clone()),
    };
    args.remove.iter().map(find).collect()
}

impl Membership {
    fn of(record: &Record) -> Self {
        Self { nodes: record.nodes.clone(), leaving: record.leaving.clone(), f: record.f }
    }

    fn put_into(&self, record: &mut Record) {
        record.f = self.f;
        record.set_nodes(self.nodes.clone(), self.leaving.clone());
    }

    /// With the new nodes and `f`, and still with the `removed` nodes. Adding a node that is on its
    /// way out keeps it.
    fn changed(
        &self,
        config: &Config,
        removed: &BTreeSet<String>,
        args: &Reconfiguration,
    ) -> Result<Self, String> {
        let mut new = Self { f: args.f.unwrap_or(self.f), ..self.clone() };
        for (name, address) in &args.moves {
            let node = new.nodes.iter_mut().find(|node| same_name(&node.name, name));
            let node = node.ok_or_else(|| format!("the volume has no node {name:?}; use --add"))?;
            *node = node.at(address, &config.nodes);
        }
        for (name, address) in &args.add {
            let is_it = |node: &NodeEntry| {
                node.name == *name && node.locate(&config.nodes) == Some(address)
            };
            if removed.contains(name) || !self.nodes.iter().any(is_it) || !new.leaving.remove(name)
            {
                new.nodes.push(match self.nodes.iter().find(|node| node.name == *name) {
                    None => NodeEntry::added(name, address, &config.nodes),
                    Some(old) if removed.contains(name) => old.at(address, &config.nodes),
                    Some(_) => {
                        return Err(format!(
                            "the volume already has a node {name:?}; give it a new address with --move, or replace it with --remove and --add"
                        ));
                    }
                });
            }
        }
        Ok(new)
    }

    /// Without the first node of each of these names. A second is its successor.
    fn without(&self, removed: &BTreeSet<String>) -> Self {
        let (mut new, mut pending) = (self.clone(), removed.clone());
        new.nodes.retain(|node| !pending.remove(&node.name));
        new.leaving.retain(|name| !removed.contains(name));
        new
    }

    fn check(&self, config: &Config) -> Result<(), String> {
        let address = |node: &NodeEntry| node.locate(&config.nodes).unwrap_or(&node.name).clone();
        check_distinct(&Vec::from_iter(self.nodes.iter().map(|it| (it.name.clone(), address(it)))))
    }

    fn check_limits(&self, record: &Record) -> Result<(), RecordError> {
        let mut record = record.clone();
        self.put_into(&mut record);
        record.validate()
    }
}
