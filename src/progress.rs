//! What a terminal shows while a command waits. Elsewhere it shows nothing.

use indicatif::{ProgressBar, ProgressStyle};

const STEPS: u64 = 10_000;

/// It is wiped from the screen when it is dropped.
pub(crate) struct Progress {
    bar: ProgressBar,
    is_measured: bool,
}

impl Progress {
    pub(crate) fn start() -> Self {
        Self { bar: ProgressBar::new(STEPS), is_measured: false }
    }

    pub(crate) fn is_hidden(&self) -> bool {
        self.bar.is_hidden()
    }

    /// A wait whose end is not known.
    pub(crate) fn wait(&mut self, reason: &str) {
        self.is_measured = false;
        self.draw("{spinner} {elapsed} {wide_msg}", reason);
    }

    /// Work that is `done`, from 0 to 1.
    pub(crate) fn advance(&mut self, work: &str, done: f64) {
        self.bar.set_position((done * STEPS as f64) as u64);
        if !std::mem::replace(&mut self.is_measured, true) {
            self.bar.reset_eta();
        }
        self.draw("{msg} {wide_bar} {percent}%, ETA {eta}", work);
    }

    fn draw(&self, template: &str, message: &str) {
        self.bar.set_style(ProgressStyle::with_template(template).expect("it is well formed"));
        self.bar.set_message(message.to_owned());
        self.bar.tick();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
