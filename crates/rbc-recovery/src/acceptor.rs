//! One process's promises. They live in memory only, and so does the identity that gave them.

use rbc_types::Ballot;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Acceptor {
    promised: Ballot,
    /// The ballot whose opening batch this process last took, unless it has been overwritten since.
    opened: Option<Ballot>,
    stopped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it has promised the higher ballot {0}")]
    Superseded(Ballot),
    #[error("it is not a member of this ballot")]
    Stranger,
    #[error("it is stopping")]
    Stopped,
}

impl Acceptor {
    pub fn promised(&self) -> Ballot {
        self.promised
    }

    /// Whether this process has a state of its own to answer with.
    pub fn has_opened(&self) -> bool {
        self.opened.is_some()
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Promises to ignore every ballot below `ballot` (P1a).
    pub fn promise(&mut self, ballot: Ballot) -> Result<(), Refusal> {
        self.promised = self.promised.max(ballot);
        self.check(ballot)
    }

    /// Whether work for `ballot` may go on.
    pub fn check(&self, ballot: Ballot) -> Result<(), Refusal> {
        if self.stopped {
            Err(Refusal::Stopped)
        } else if self.promised > ballot {
            Err(Refusal::Superseded(self.promised))
        } else {
            Ok(())
        }
    }

    /// Whether it may take and acknowledge batches of `ballot`.
    pub fn follows(&self, ballot: Ballot) -> Result<(), Refusal> {
        self.check(ballot)?;
        if self.opened == Some(ballot) { Ok(()) } else { Err(Refusal::Stranger) }
    }

    /// Whether it is a member of the newest ballot that it knows of.
    pub fn is_current(&self) -> bool {
        self.follows(self.promised).is_ok()
    }

    /// Notes that the store has taken the opening batch of `ballot`.
    pub fn open(&mut self, ballot: Ballot) {
        assert_eq!(self.check(ballot), Ok(()), "a ballot that is over was opened");
        self.opened = Some(ballot);
    }

    /// Notes that a tree comparison is about to overwrite the state that it answered with.
    pub fn forget(&mut self) {
        self.opened = None;
    }

    /// Stops acknowledging for good, so that the present position can be a final mark.
    pub fn stop(&mut self) {
        self.stopped = true;
    }
}
