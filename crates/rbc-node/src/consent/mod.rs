//! Finding out which consent the volume needs, and carrying it out (R14).

pub(crate) mod founding;
pub(crate) mod outage;
mod shortfall;
mod survey;

use rbc_recovery::{Blocked, Candidate, Intent, Kind, NodeEntry, Note, Record, candidates};

use self::survey::{Remedy, Survey, log_rollback};
use crate::ballot::Supervisor;
use crate::context::Context;
use crate::replica::Replica;
use crate::status::copies::{is_served, needs_consent};
use crate::{Outage, Probed, Terms};

pub(crate) struct Consents<'a> {
    cx: &'a Context,
    replica: &'a Replica,
    supervisor: &'a Supervisor,
}

impl<'a> Consents<'a> {
    pub(crate) fn new(cx: &'a Context, replica: &'a Replica, supervisor: &'a Supervisor) -> Self {
        Self { cx, replica, supervisor }
    }

    pub(crate) async fn outage(&self, terms: &Terms) -> Result<Outage, String> {
        Ok(self.survey(terms).await?.1)
    }

    pub(crate) async fn accept(&self, terms: &Terms, token: &str) -> Result<Outage, String> {
        let (survey, outage, remedy) = self.survey(terms).await?;
        if outage.reason.is_none() {
            return Err("the volume needs no consent, so none was recorded".into());
        }
        let matches = |valid: &String| valid.eq_ignore_ascii_case(token.trim());
        let remedy = remedy.filter(|_| outage.token.as_ref().is_some_and(matches));
        let note = self.cx.note(Kind::Consent, outage.for_history(terms.reason.as_deref()));
        match remedy.ok_or("the token is not for this outage, these disks and these options; run `rbc recover` to see the present one")? {
            Remedy::Reopen(chosen) => self.reopen(&survey, &chosen, &note).await?,
            Remedy::Found(chosen, mut record, lost) => {
                record.add_event(note);
                let intend = |consent| self.supervisor.intend(Intent::Consent(consent), true);
                founding::found(self.cx, &survey, &chosen, *record, &lost, intend).await?;
                self.replica.observe();
            }
            Remedy::GiveUp(node) => {
                let add = |record: &mut Record| {
                    record.note_after(survey.record.history.count(), &note);
                    Ok(())
                };
                let noted = self.cx.limit(self.cx.timeouts.fetch, self.cx.register.update(add)).await;
                noted.ok_or("the ledger does not take the consent; mend it, and run `rbc recover` again")?.map_err(|error| error.to_string())?;
                survey.tell(self.cx, &node, None).await?;
                tracing::warn!(event = "blocks_given_up", "the operator gave up the damaged blocks of node {:?}", node.name);
            }
        }
        Ok(outage)
    }

    async fn reopen(&self, survey: &Survey, chosen: &Candidate, note: &Note) -> Result<(), String> {
        let rollback = chosen.rollback(&survey.record);
        survey.tell(self.cx, &chosen.node, Some(rollback)).await?;
        let accept = |record: &mut Record| {
            record.accept(rollback).map(|()| record.note_after(survey.record.history.count(), note))
        };
        let record = self.cx.register.update(accept).await.map_err(|error| error.to_string())?;
        log_rollback(chosen);
        // The recorded primary reads the consent in the ledger. Without it, this node opens.
        let can_open = |Probed { report, .. }: &Probed| {
            report.node.name == record.primary_name() && report.fits(&record)
        };
        self.supervisor.intend(Intent::Consent(rollback), !survey.probed.iter().any(can_open));
        Ok(())
    }

    async fn survey(&self, terms: &Terms) -> Result<(Survey, Outage, Option<Remedy>), String> {
        self.cx.register.refresh().await.ok();
        let asked = self.known_nodes(terms);
        let probed = self.cx.probe(&asked, self.cx.timeouts.survey).await;
        // Read after the probes, or a ballot between the two would look like a ledger gone back.
        let (read, entry) = self.cx.register.look().await;
        let record = self.replica.observe();
        let mut outage = Outage {
            ballot: record.anchor().ballot.number(),
            anchor_index: record.anchor().index,
            ..Outage::default()
        };
        let probed = probed.into_iter().flatten().collect();
        let mut survey = Survey { record, asked, probed };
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
        let remedy = match loss {
            Some(loss) => {
                founding::offer(self.cx, &survey, &mut outage, terms, loss, entry).await?
            }
            None if terms.are_for_a_founding() => {
                return Err("the ledger has the volume's record, so that decides its size, f, commit mode and nodes; leave out those options".into());
            }
            None => self.offer_reopening(&mut survey, &mut outage, terms)?,
        };
        if outage.reason.is_some() {
            self.supervisor.check_namesake(&survey.record, &survey.probed).await?;
            if self.supervisor.was_replaced_by_a_namesake(&survey.record) {
                outage.warnings.push("another process under this node's name has taken the volume from this one, and may still serve it; look for a second VM of this name before you consent".into());
            }
        }
        outage.token = remedy.as_ref().map(|remedy| survey.token(remedy, &outage));
        Ok((survey, outage, remedy))
    }

    /// Every node that has been heard of. Even one that was removed may have the last copy.
    fn known_nodes(&self, terms: &Terms) -> Vec<NodeEntry> {
        let configured = self.cx.settings.nodes.iter().chain([&self.cx.me.name]);
        let configured = configured.map(|name| NodeEntry::named(name));
        let mut known: Vec<NodeEntry> = self.cx.register.record().nodes.clone();
        for node in terms.nodes.iter().flatten().cloned().chain(configured) {
            match known.iter_mut().find(|other| other.name == node.name) {
                Some(other) if node.address.is_some() => *other = node,
                Some(_) => {}
                None => known.push(node),
            }
        }
        known
    }

    fn offer_reopening(
        &self,
        survey: &mut Survey,
        outage: &mut Outage,
        terms: &Terms,
    ) -> Result<Option<Remedy>, String> {
        let record = survey.record.clone();
        survey.asked.retain(|node| record.has_node(&node.name));
        survey.probed.retain(|node| record.has_node(&node.report.node.name));
        let candidates = candidates(record.anchor().ballot, false, &survey.reports());
        outage.disks = survey.disks(&candidates);
        let mut give_up = |node: &Probed| {
            outage.offer_giving_up(node);
            Ok(Some(Remedy::GiveUp(node.report.node.clone())))
        };
        if is_served(&record, &survey.probed) {
            let is_stuck = |node: &&Probed| node.condition.serving && node.report.is_flawed;
            if let Some(primary) = survey.probed.iter().find(is_stuck) {
                let name = &primary.report.node.name;
                if let Some(from) = terms.from.as_ref().filter(|from| *from != name) {
                    return Err(format!(
                        "node {name:?} still serves the volume; run `rbc detach` there, and then this on node {from:?}"
                    ));
                }
                return give_up(primary);
            }
            return Ok(None);
        }
        let Some(blocked) = needs_consent(&record, &survey.probed) else { return Ok(None) };
        let is_named = |node: &&Probed| blocked == Blocked::Flawed(node.report.node.name.clone());
        let is_wanted =
            |node: &&Probed| terms.from.as_ref().is_none_or(|from| *from == node.report.node.name);
        if let Some(flawed) = survey.probed.iter().find(is_named).filter(is_wanted) {
            return give_up(flawed);
        }
        Ok(outage.choose(candidates, terms, blocked.to_string())?.map(|chosen| {
            outage.warn_of_losses(&record, &chosen, self.cx.settings.block_on_backup_loss);
            if let Some(last) = record.rollbacks.last() {
                outage.warn_of_longer_disks(&chosen, last.anchor.ballot.number());
            }
            Remedy::Reopen(chosen)
        }))
    }
}
