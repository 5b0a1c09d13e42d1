//! Coverage marks: a branch logs `mark = "name"`, and a test fails unless it got there.

use std::collections::BTreeSet;
use std::sync::Arc;

use rbc_types::Mutex;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

struct Watch(Arc<Mutex<BTreeSet<String>>>);

/// Runs `test` on this thread.
#[cfg(test)]
#[track_caller]
pub(crate) fn reaches(mark: &str, test: impl FnOnce()) {
    assert!(watch(test).1.contains(mark), "the test no longer reaches {mark:?}");
}

/// The same, and returns the marks that it has reached.
pub fn watch<T>(test: impl FnOnce() -> T) -> (T, BTreeSet<String>) {
    let reached = Arc::new(Mutex::default());
    let watch = Watch(reached.clone());
    let only_marks = filter_fn(|metadata| metadata.fields().field("mark").is_some());
    // With a second subscriber alive, tracing does not cache what another test's thread wants.
    let _other = tracing::Dispatch::new(tracing_subscriber::registry());
    let subscriber = tracing_subscriber::registry().with(watch.with_filter(only_marks));
    let outcome = tracing::subscriber::with_default(subscriber, test);
    (outcome, std::mem::take(&mut reached.lock()))
}

impl<S: Subscriber> Layer<S> for Watch {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
            self.0.lock().insert(format!("{value:?}").trim_matches('"').to_owned());
        });
    }
}
