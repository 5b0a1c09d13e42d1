//! Coverage marks: a branch logs `mark = "name"`, and a test fails unless it got there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

struct Watch {
    mark: String,
    is_reached: Arc<AtomicBool>,
}

/// Runs `test` on this thread.
#[cfg(test)]
#[track_caller]
pub(crate) fn reaches(mark: &str, test: impl FnOnce()) {
    assert!(watch(mark, test).1, "the test no longer reaches {mark:?}");
}

/// The same, and returns whether it has reached `mark`.
pub fn watch<T>(mark: &str, test: impl FnOnce() -> T) -> (T, bool) {
    let is_reached = Arc::new(AtomicBool::new(false));
    let watch = Watch { mark: format!("{mark:?}"), is_reached: is_reached.clone() };
    let only_marks = filter_fn(|metadata| metadata.fields().field("mark").is_some());
    // With a second subscriber alive, tracing does not cache what another test's thread wants.
    let _other = tracing::Dispatch::new(tracing_subscriber::registry());
    let subscriber = tracing_subscriber::registry().with(watch.with_filter(only_marks));
    (tracing::subscriber::with_default(subscriber, test), is_reached.load(Ordering::Relaxed))
}

impl<S: Subscriber> Layer<S> for Watch {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
            self.is_reached.fetch_or(format!("{value:?}") == self.mark, Ordering::Relaxed);
        });
    }
}
