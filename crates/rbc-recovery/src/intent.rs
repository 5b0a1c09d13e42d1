//! Why a node may propose a ballot to become the primary, and when it leaves that to a rival.

use std::mem::discriminant;

use crate::{Member, Record, Rollback};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// The record names this node as the primary. Every node has this intent.
    IfRecorded,
    /// The operator gave this consent here. It lapses once the record has no use for it.
    Consent(Rollback),
    /// The operator has told this node to take over.
    Takeover,
}

/// One process's intents. It can have several, since a takeover that is called off must leave a consent in force.
pub struct Intents {
    me: Member,
    held: Vec<Intent>,
    has_led: bool,
}

/// What a probe shows of the node whose ballot is unfinished.
#[derive(Clone, Copy, Debug)]
pub enum Rival {
    /// The process that proposed it answers.
    Running {
        is_proposing: bool,
    },
    /// Another process answers under its name.
    Restarted,
    Silent,
}

/// What is known of the recorded primary, where that is another process under this node's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Namesake {
    /// It answers, or a backup has just heard it.
    Serving,
    /// Its backups answer, and have long heard nothing.
    Gone,
    Unknown,
}

impl Intents {
    pub fn new(me: Member) -> Self {
        Self { me, held: vec![Intent::IfRecorded], has_led: false }
    }

    /// Takes up or drops `intent`. Either ends an earlier one of its kind.
    pub fn set(&mut self, intent: Intent, is_held: bool) {
        self.held.retain(|held| discriminant(held) != discriminant(&intent));
        self.held.extend(is_held.then_some(intent));
    }

    /// Notes that this process has become the primary.
    pub fn fulfil(&mut self) {
        self.set(Intent::Takeover, false);
        self.has_led = true;
    }

    pub fn is_taking_over(&self) -> bool {
        self.held.contains(&Intent::Takeover)
    }

    /// Whether the consent that `record` awaits was given here.
    pub fn has_consent(&self, record: &Record) -> bool {
        record.consent().is_some_and(|awaited| self.held.contains(&Intent::Consent(*awaited)))
    }

    /// Whether the volume is this node's to open.
    pub fn may_propose(&self, record: &Record, namesake: Namesake) -> bool {
        let applies = |intent: &Intent| match intent {
            Intent::IfRecorded => {
                let is_own = record.is_newly_founded()
                    || record.active.as_ref().is_some_and(|active| active.primary == self.me);
                // Without news, a new process is a restart. A replaced one would begin a fight.
                let is_free =
                    namesake == Namesake::Gone || (namesake == Namesake::Unknown && !self.has_led);
                record.primary_name() == self.me.name && (is_own || is_free)
            }
            Intent::Consent(given) => record.consent() == Some(given),
            Intent::Takeover => true,
        };
        record.has_node(&self.me.name) && self.held.iter().any(applies)
    }

    /// Whether another's unfinished ballot deserves more time, given that it `is_recent` or not. If
    /// the rival has died, the primary that it fenced opens the volume again, as a new device (R12).
    pub fn must_yield(
        &self,
        record: &Record,
        is_recent: bool,
        probe: impl FnOnce(&Member) -> Rival,
    ) -> bool {
        let unfinished = record.unfinished_rival_of(self.me.identity);
        let Some(rival) = unfinished.filter(|_| !self.is_taking_over()) else { return false };
        match probe(&rival.by) {
            Rival::Running { is_proposing } => is_proposing,
            Rival::Restarted if !self.has_led => false,
            Rival::Restarted | Rival::Silent => is_recent,
        }
    }
}
