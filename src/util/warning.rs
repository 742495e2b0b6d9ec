//! Logs problems that may recur many times a second.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::time;

const WARNING_GAP: Duration = Duration::from_secs(10);

/// Lets one warning of a kind through every few seconds.
#[derive(Debug, Default)]
pub struct WarningLimit(Mutex<Warned>);

#[derive(Debug, Default)]
struct Warned {
    last: Option<Instant>,
    suppressed: u64,
}

impl WarningLimit {
    /// Logs `message`, unless another was logged lately.
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let now = time::now();
        let mut warned = self.0.lock();
        if warned.last.is_some_and(|last| now < last + WARNING_GAP) {
            warned.suppressed += 1;
            return;
        }
        warned.last = Some(now);
        match std::mem::take(&mut warned.suppressed) {
            0 => tracing::warn!("{message}"),
            suppressed => tracing::warn!(suppressed, "{message}"),
        }
    }
}

/// The latest problem, for `/status`.
#[derive(Debug, Default)]
pub(crate) struct LastError(Mutex<Option<Problem>>);

/// Problems are ordered by their time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Problem {
    pub at: Instant,
    pub message: String,
}

impl LastError {
    pub fn set(&self, message: String) {
        *self.0.lock() = Some(Problem { at: time::now(), message });
    }

    pub fn get(&self) -> Option<Problem> {
        self.0.lock().clone()
    }
}
