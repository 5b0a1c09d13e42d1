//! What the store's tasks and callers wait for. Whatever changes the state also wakes them.

use rbc_types::Signal;

#[derive(Clone, Copy)]
pub(crate) enum Wake {
    Journal,
    Place,
    Sync,
    Checkpoint,
    /// A batch was journaled, placed or synced.
    Progress,
    Room,
}

#[derive(Default)]
pub(crate) struct Signals([Signal; Wake::Room as usize + 1]);

impl Signals {
    pub(crate) fn notify(&self, wake: Wake) {
        self.0[wake as usize].notify();
    }

    pub(crate) fn notify_all(&self) {
        self.0.iter().for_each(Signal::notify);
    }

    pub(crate) fn get(&self, wake: Wake) -> &Signal {
        &self.0[wake as usize]
    }
}
