//! One process's clock, which the host can speed up, slow down or move forward.

use std::sync::Arc;
use std::time::Duration;

use rbc_types::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

pub struct Clock {
    setting: Mutex<Setting>,
    changed: Notify,
}

#[derive(Clone, Copy)]
struct Setting {
    made: Instant,
    showed: Duration,
    percent: u32,
}

impl Default for Clock {
    fn default() -> Self {
        let setting = Setting { made: Instant::now(), showed: Duration::ZERO, percent: 100 };
        Self { setting: Mutex::new(setting), changed: Notify::new() }
    }
}

impl Clock {
    pub(crate) fn now(&self) -> Duration {
        let Setting { made, showed, percent } = *self.setting.lock();
        showed + made.elapsed() * percent / 100
    }

    /// Jumps ahead, and then runs at `percent` of the true speed.
    pub fn set(&self, jump: Duration, percent: u32) {
        let showed = self.now() + jump;
        *self.setting.lock() = Setting { made: Instant::now(), showed, percent };
        self.changed.notify_waiters();
    }

    pub(crate) async fn sleep_until(self: Arc<Self>, deadline: Duration) {
        loop {
            let changed = self.changed.notified();
            let left = deadline.saturating_sub(self.now());
            let percent = self.setting.lock().percent;
            tokio::select! {
                biased;
                () = tokio::time::sleep(left * 100 / percent) => return,
                () = changed => {}
            }
        }
    }
}
