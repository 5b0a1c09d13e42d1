//! Lets the work that is under way end, and keeps other work from beginning.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::Signal;

#[derive(Default)]
pub struct Pause {
    is_wanted: AtomicBool,
    /// Workers that do not rest.
    working: AtomicUsize,
    changed: Signal,
}

/// A pause waits until it is dropped or [rests](Pause::rest).
pub struct Worker<P: Deref<Target = Pause>>(P);

struct Resting<'a>(&'a Pause);

impl Pause {
    /// Returns once every worker rests. They do until [`Pause::end`], even if the caller gives up.
    pub async fn begin(&self) {
        self.is_wanted.store(true, SeqCst);
        self.changed.notify();
        self.changed.wait_until(|| self.working.load(SeqCst) == 0).await;
    }

    pub fn end(&self) {
        self.is_wanted.store(false, SeqCst);
        self.changed.notify();
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(SeqCst)
    }

    pub async fn wanted(&self) {
        self.changed.wait_until(|| self.is_wanted()).await;
    }

    /// Sits out the pause, if there is one. The caller has a [`Worker`].
    pub async fn rest(&self) {
        while self.is_wanted() {
            self.leave();
            let _resting = Resting(self);
            self.changed.wait_until(|| !self.is_wanted()).await;
        }
    }

    fn leave(&self) {
        if self.working.fetch_sub(1, SeqCst) == 1 && self.is_wanted() {
            self.changed.notify();
        }
    }
}

impl<P: Deref<Target = Pause>> Worker<P> {
    /// Unless another worker makes it, a pause may have begun, so it must rest before it works.
    pub fn new(pause: P) -> Self {
        pause.working.fetch_add(1, SeqCst);
        Self(pause)
    }
}

impl<P: Deref<Target = Pause>> Drop for Worker<P> {
    fn drop(&mut self) {
        self.0.leave();
    }
}

impl Drop for Resting<'_> {
    fn drop(&mut self) {
        self.0.working.fetch_add(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn it_begins_once_every_worker_has_ended_or_rests() {
        let pause = Pause::default();
        let has_begun = || pause.begin().now_or_never().is_some();
        let (ending, _resting) = (Worker::new(&pause), Worker::new(&pause));
        assert!(!has_begun());
        let mut rest = pin!(pause.rest());
        assert!(rest.as_mut().now_or_never().is_none() && !has_begun());
        drop(ending);
        assert!(has_begun());

        pause.end();
        assert!(rest.now_or_never().is_some() && !has_begun());
    }
}
