//! A connection whose calls have a deadline, and which is made anew after one has passed.
//!
//! A proxy can swallow all that is sent on one connection, and still answer TCP's keepalives.

use std::time::Duration;

use rbc_types::Mutex;
use tokio::time::{Instant, timeout};

const SHORTEST_PATIENCE: Duration = Duration::from_secs(2);
/// The longest that a [`Line`] waits for an ordinary call.
pub const LONGEST_PATIENCE: Duration = Duration::from_secs(16);

/// The deadline follows the network: it is four times what the last call took, and doubles with
/// each connection that is given up.
pub struct Line<C> {
    dial: Box<dyn Fn() -> C + Send + Sync>,
    state: Mutex<State<C>>,
}

struct State<C> {
    connection: C,
    /// Counts connections, so that calls which fail together give up only one.
    number: u64,
    patience: Duration,
    /// The deadline of the first call since the last answer. It holds even if its caller has left.
    due: Option<Instant>,
}

impl<C: Clone> Line<C> {
    /// `dial` gives a connection that is made when it is first used.
    pub fn new(dial: impl Fn() -> C + Send + Sync + 'static) -> Self {
        let state = State { connection: dial(), number: 0, patience: SHORTEST_PATIENCE, due: None };
        Self { dial: Box::new(dial), state: Mutex::new(state) }
    }

    /// `None` if there was no answer in time. It waits `at_least` that long.
    pub async fn call<F: Future>(
        &self,
        at_least: Duration,
        call: impl FnOnce(C) -> F,
    ) -> Option<F::Output> {
        let began = Instant::now();
        let (connection, number, patience) = {
            let mut state = self.state.lock();
            if state.due.is_some_and(|due| due <= began) {
                self.redial(&mut state);
            }
            let patience = state.patience.max(at_least);
            state.due.get_or_insert(began + patience);
            (state.connection.clone(), state.number, patience)
        };
        let answer = timeout(patience, call(connection)).await.ok();
        let mut state = self.state.lock();
        if state.number == number && answer.is_some() {
            state.patience = (began.elapsed() * 4).clamp(SHORTEST_PATIENCE, LONGEST_PATIENCE);
            state.due = None;
        } else if state.number == number {
            self.redial(&mut state);
        }
        answer
    }

    fn redial(&self, state: &mut State<C>) {
        let patience = (state.patience * 2).min(LONGEST_PATIENCE);
        *state = State { connection: (self.dial)(), number: state.number + 1, patience, due: None };
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use tokio::time::sleep;

    use super::*;

    fn numbered() -> Line<u32> {
        let dialled = AtomicU32::new(0);
        Line::new(move || dialled.fetch_add(1, Ordering::Relaxed))
    }

    /// The number of the connection that answers after `seconds`.
    async fn ask(line: &Line<u32>, seconds: u64) -> Option<u32> {
        let answer = |number| async move {
            sleep(Duration::from_secs(seconds)).await;
            number
        };
        line.call(Duration::ZERO, answer).await
    }

    #[tokio::test(start_paused = true)]
    async fn the_deadline_follows_the_network() {
        let line = numbered();
        assert_eq!(tokio::join!(ask(&line, 5), ask(&line, 5)), (None, None));
        for (seconds, answer) in
            [(5, None), (5, Some(2)), (15, Some(2)), (17, None), (0, Some(3)), (3, None)]
        {
            assert_eq!(ask(&line, seconds).await, answer);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_give_up_early_get_a_new_connection_too() {
        let line = numbered();
        for _ in 0..3 {
            timeout(Duration::from_secs(1), ask(&line, 100)).await.unwrap_err();
        }
        assert_eq!(ask(&line, 0).await, Some(1));
    }
}
