//! Finding out which consent the volume needs, and carrying it out (R14).

use std::sync::Arc;

use rbc_crypto::{Codec, sha256};
use rbc_recovery::{Blocked, Candidate, Member, NodeEntry, Record, Report, candidates};

use crate::assess::{is_served, needs_consent};
use crate::register::Entry;
use crate::{Consent, DiskState, Node, Outage, Probed, Terms};

/// What a token stands for.
pub(crate) enum Remedy {
    /// Reopen from this state, although it may be old.
    Reopen(Candidate),
    /// The same under a new record, in the place of this entry.
    Found(Candidate, Box<Record>, Entry),
    /// Go on without the damaged blocks of this process's copy.
    GiveUp(Member),
}

/// The ledger and the nodes, as they have just answered.
pub(crate) struct Survey {
    /// If it is lost, the last one known.
    pub(crate) record: Arc<Record>,
    pub(crate) asked: Vec<NodeEntry>,
    pub(crate) probed: Vec<Probed>,
    pub(crate) outage: Outage,
    pub(crate) remedy: Option<Remedy>,
}

impl Node {
    /// Looks at the ledger and at every disk. It changes nothing.
    pub async fn outage(self: &Arc<Self>, terms: &Terms) -> Result<Outage, String> {
        Ok(self.survey(terms).await?.outage)
    }

    /// Carries out the consent, if `token` names what would be offered now.
    pub async fn accept_rollback(
        self: &Arc<Self>,
        terms: &Terms,
        token: &str,
    ) -> Result<Outage, String> {
        let mut survey = self.survey(terms).await?;
        if survey.outage.reason.is_none() {
            return Err("the volume needs no consent, so none was recorded".into());
        }
        let matches = |valid: &String| valid.eq_ignore_ascii_case(token.trim());
        let remedy =
            survey.remedy.take().filter(|_| survey.outage.token.as_ref().is_some_and(matches));
        match remedy.ok_or("the token is not for this outage, these disks and these options; run `rbc recover` to see the present one")? {
            Remedy::Reopen(chosen) => self.reopen(&survey, &chosen).await?,
            Remedy::Found(chosen, record, lost) => self.found(&survey, &chosen, *record, &lost).await?,
            Remedy::GiveUp(node) => {
                self.tell(&survey, &node, Consent { to: node.identity, rollback: None }).await?;
                tracing::warn!(event = "blocks_given_up", "the operator gave up the damaged blocks of node {:?}", node.name);
            }
        }
        Ok(survey.outage)
    }

    async fn reopen(self: &Arc<Self>, survey: &Survey, chosen: &Candidate) -> Result<(), String> {
        let rollback = chosen.rollback(&survey.record);
        let consent = Consent { to: chosen.node.identity, rollback: Some(rollback) };
        self.tell(survey, &chosen.node, consent).await?;
        let accepted = self.register.update(|record| record.accept(rollback)).await;
        let record = accepted.map_err(|error| error.to_string())?;
        log_rollback(chosen);
        // The recorded primary reads the consent in the ledger. Without it, this node opens.
        let can_open = |Probed { report, .. }: &Probed| {
            report.node.name == record.primary_name() && report.fits(&record)
        };
        self.state.lock().opens_for = (!survey.probed.iter().any(can_open)).then_some(rollback);
        Ok(())
    }

    pub(crate) async fn tell(
        self: &Arc<Self>,
        survey: &Survey,
        node: &Member,
        consent: Consent,
    ) -> Result<(), String> {
        let told = self
            .within(self.settings.timeout, self.peer(&survey.entry(&node.name)).consent(consent))
            .await;
        told.map_err(|error| {
            format!(
                "node {:?} did not take the consent ({error}); run `rbc recover` again",
                node.name
            )
        })
    }

    async fn survey(self: &Arc<Self>, terms: &Terms) -> Result<Survey, String> {
        self.register.refresh().await.ok();
        let asked = self.known_nodes(terms);
        let probed = self.probe_each(&asked, self.settings.timeout / 2).await;
        // Read after the probes, or a ballot between the two would look like a ledger gone back.
        let (read, entry) = self.register.look().await;
        let record = self.register.record();
        self.observe(&record);
        let outage = Outage {
            ballot: record.anchor().ballot.number(),
            anchor_index: record.anchor().index,
            ..Outage::default()
        };
        let probed = probed.into_iter().flatten().collect();
        let mut survey = Survey { record, asked, probed, outage, remedy: None };
        let loss = match read {
            Ok(_) if is_served(&survey.record, &survey.probed) => None,
            Ok(_) => survey
                .reports()
                .iter()
                .find(|report| report.is_ahead_of(&survey.record))
                .map(|ahead| Blocked::RecordBehind(ahead.node.name.clone()).to_string()),
            Err(error) if error.is_loss() => Some(error.to_string()),
            Err(error) => return Err(error.to_string()),
        };
        match loss {
            Some(loss) => self.offer_founding(&mut survey, terms, loss, entry).await?,
            None if terms.are_for_a_founding() => {
                return Err("the ledger has the volume's record, so that decides its size, f, commit mode and nodes; leave out those options".into());
            }
            None => self.offer_reopening(&mut survey, terms)?,
        }
        survey.outage.token = survey.token();
        Ok(survey)
    }

    /// Every node that has been heard of. Even one that was removed may have the last copy.
    fn known_nodes(&self, terms: &Terms) -> Vec<NodeEntry> {
        let configured = self.settings.nodes.iter().chain([&self.me.name]);
        let configured = configured.map(|name| NodeEntry { name: name.clone(), address: None });
        let mut known: Vec<NodeEntry> = self.register.record().nodes.clone();
        for node in terms.nodes.iter().flatten().cloned().chain(configured) {
            match known.iter_mut().find(|other| other.name == node.name) {
                Some(other) => other.address = node.address.or(other.address.take()),
                None => known.push(node),
            }
        }
        known
    }

    fn offer_reopening(&self, survey: &mut Survey, terms: &Terms) -> Result<(), String> {
        let record = survey.record.clone();
        survey.asked.retain(|node| record.has_node(&node.name));
        survey.probed.retain(|node| record.has_node(&node.report.node.name));
        let candidates = candidates(record.anchor().ballot, false, &survey.reports());
        survey.list_disks(&candidates);
        if is_served(&record, &survey.probed) {
            let is_stuck = |node: &&Probed| node.condition.serving && node.report.is_flawed;
            if let Some(primary) = survey.probed.iter().find(is_stuck).cloned() {
                let name = &primary.report.node.name;
                if let Some(from) = terms.from.as_ref().filter(|from| *from != name) {
                    return Err(format!(
                        "node {name:?} still serves the volume; run `rbc detach` there, and then this on node {from:?}"
                    ));
                }
                survey.offer_giving_up(&primary);
            }
            return Ok(());
        }
        let Some(blocked) = needs_consent(&record, &survey.probed) else { return Ok(()) };
        let is_named = |node: &&Probed| blocked == Blocked::Flawed(node.report.node.name.clone());
        let is_wanted =
            |node: &Probed| terms.from.as_ref().is_none_or(|from| *from == node.report.node.name);
        if let Some(flawed) = survey.probed.iter().find(is_named).cloned().filter(is_wanted) {
            survey.offer_giving_up(&flawed);
        } else if let Some(chosen) = survey.choose(candidates, terms, blocked.to_string())? {
            survey.outage.warn_of_losses(&record, &chosen, self.settings.block_on_backup_loss);
            survey.remedy = Some(Remedy::Reopen(chosen));
        }
        Ok(())
    }
}

impl Survey {
    pub(crate) fn reports(&self) -> Vec<Report> {
        self.probed.iter().map(|node| node.report.clone()).collect()
    }

    pub(crate) fn report(&self, name: &str) -> Option<&Report> {
        self.probed.iter().map(|node| &node.report).find(|report| report.node.name == name)
    }

    pub(crate) fn entry(&self, name: &str) -> NodeEntry {
        let asked = self.asked.iter().find(|entry| entry.name == name).cloned();
        asked.unwrap_or_else(|| NodeEntry { name: name.to_owned(), address: None })
    }

    pub(crate) fn list_disks(&mut self, candidates: &[Candidate]) {
        let disk = |NodeEntry { name, .. }: &NodeEntry| {
            let state = candidates.iter().find(|candidate| candidate.node.name == *name);
            DiskState {
                node: name.clone(),
                answered: self.report(name).is_some(),
                ballot: state.map(|state| state.position.ballot.number()),
                write_index: state.map(|state| state.held),
                damaged: self.report(name).is_some_and(|report| report.is_flawed),
            }
        };
        self.outage.disks = self.asked.iter().map(disk).collect();
    }

    /// The best of `candidates`, or the one that the operator has named.
    pub(crate) fn choose(
        &mut self,
        candidates: Vec<Candidate>,
        terms: &Terms,
        reason: String,
    ) -> Result<Option<Candidate>, String> {
        let is_wanted =
            |it: &Candidate| terms.from.as_ref().is_none_or(|from| *from == it.node.name);
        let chosen = candidates.into_iter().find(is_wanted);
        match (&chosen, &terms.from) {
            (None, Some(from)) => {
                return Err(format!("node {from:?} offers no state of this volume; run `rbc recover` to see the nodes that do"));
            }
            (None, None) => self.outage.warnings.push(
                "no disk that answered has any state of this volume, so there is nothing to consent to".into(),
            ),
            (Some(_), _) => {}
        }
        self.outage.warn_of_unknowns();
        self.outage.reason = Some(reason);
        self.outage.chosen = chosen.as_ref().map(|chosen| chosen.node.name.clone());
        Ok(chosen)
    }

    fn offer_giving_up(&mut self, Probed { report, condition }: &Probed) {
        let outage = &mut self.outage;
        outage.reason = Some(Blocked::Flawed(report.node.name.clone()).to_string());
        outage.chosen = Some(report.node.name.clone());
        outage.blocks_at_stake = Some(condition.blocks_at_stake);
        outage.warn_of_unknowns();
        let is_other = |disk: &&DiskState| {
            disk.ballot.is_some() && !disk.damaged && disk.node != report.node.name
        };
        for DiskState { node, .. } in outage.disks.iter().filter(is_other) {
            let first = if condition.serving { "detach the primary and " } else { "" };
            outage.warnings.push(format!(
                "the disk of node {node:?} may be whole, and would be overwritten; to go back to it instead, {first}run `rbc recover --from {node}` on that node"
            ));
        }
        self.remedy = Some(Remedy::GiveUp(report.node.clone()));
    }

    fn token(&self) -> Option<String> {
        let mut bound = b"rbc/2 consent".to_vec();
        self.record.volume.put(&mut bound);
        self.record.anchor().ballot.put(&mut bound);
        match self.remedy.as_ref()? {
            Remedy::Reopen(chosen) | Remedy::Found(chosen, ..) => {
                chosen.node.identity.put(&mut bound);
                chosen.position.put(&mut bound);
                chosen.held.put(&mut bound);
            }
            Remedy::GiveUp(node) => node.identity.put(&mut bound),
        }
        let nodes = match self.remedy.as_ref()? {
            Remedy::Found(_, record, _) => Some(&record.nodes),
            _ => None,
        };
        let shown = (&self.outage.founding, nodes, self.outage.blocks_at_stake);
        serde_json::to_writer(&mut bound, &shown).expect("it has only string keys");
        Some(hex::encode(&sha256(&bound).0[..10]))
    }
}

pub(crate) fn log_rollback(chosen: &Candidate) {
    tracing::warn!(
        event = "rollback_accepted",
        "the operator accepted a rollback to write {} of ballot {}",
        chosen.held,
        chosen.position.ballot
    );
}
