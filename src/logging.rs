//! Logs go to standard error.

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::shared::{LogArgs, LogFormat};
use crate::output::Stderr;

pub(crate) fn start(args: &LogArgs) {
    let own = Targets::new().with_target("rbc", args.log_level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| Stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match args.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let subscriber = tracing_subscriber::registry().with(lines.with_filter(own));
    #[cfg(debug_assertions)]
    let subscriber = subscriber.with(stop_at::layer());
    subscriber.init();
}

/// Fault injection, absent from release builds. With `RBC_STOP_AT=STEP[,STEP...]`, the process
/// stops itself once it has logged those steps, so a test can strike there.
#[cfg(debug_assertions)]
mod stop_at {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use rustix::process::{Signal, getpid, kill_process};
    use tracing::field::Field;
    use tracing::{Event, Subscriber};
    use tracing_subscriber::filter::filter_fn;
    use tracing_subscriber::layer::{Context, Layer};
    use tracing_subscriber::registry::LookupSpan;

    struct StopAt {
        steps: Vec<String>,
        passed: AtomicUsize,
    }

    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> Option<impl Layer<S>> {
        let steps =
            std::env::var("RBC_STOP_AT").ok()?.split(',').map(|step| format!("{step:?}")).collect();
        let layer = StopAt { steps, passed: 0.into() };
        Some(layer.with_filter(filter_fn(|metadata| metadata.fields().field("step").is_some())))
    }

    impl<S: Subscriber> Layer<S> for StopAt {
        fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
            event.record(&mut |_: &Field, step: &dyn std::fmt::Debug| {
                if self.steps.get(self.passed.load(Ordering::Relaxed)) == Some(&format!("{step:?}"))
                    && self.passed.fetch_add(1, Ordering::Relaxed) + 1 == self.steps.len()
                {
                    crate::backlog::flush();
                    kill_process(getpid(), Signal::STOP).expect("a process may signal itself");
                }
            });
        }
    }
}
