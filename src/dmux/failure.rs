use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::item::{Item, describe};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Retry,
    Outage,
    /// The sink's fault, unless other requests succeed meanwhile.
    Ambiguous,
    Reject,
    Fatal,
}

/// Why a sink did not take an item, and what should happen next.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub(crate) kind: FailureKind,
    message: String,
    pub(crate) wait: Duration,
    pub(crate) is_postponement: bool,
    /// The items of a batch among which one has failed. Those before them are done.
    pub(crate) suspects: Option<Range<usize>>,
    /// Set by the stage where so many keys are failing that `retries` does not park this one.
    pub(super) failing_keys: Option<usize>,
}

impl Failure {
    fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            wait: Duration::ZERO,
            is_postponement: false,
            suspects: None,
            failing_keys: None,
        }
    }

    pub(crate) fn on(&self, item: &impl Item) -> String {
        let problem = format!("sink failing with {self} on {}", describe(item));
        match self.failing_keys {
            Some(keys) => {
                format!("{problem}; {keys} keys are failing, so none is parked unless other requests succeed")
            }
            None => problem,
        }
    }

    /// Try again. It counts towards the sideline's `retries`, unless so many keys are failing that it looks like an outage.
    pub fn retry(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Retry, message)
    }

    /// Try again; the item is not at fault, so it never counts.
    pub fn outage(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Outage, message)
    }

    /// Try again. It counts only if another delivery has succeeded meanwhile.
    pub fn timeout(message: impl fmt::Display) -> Self {
        Self::ambiguous(message)
    }

    /// As [`timeout`](Self::timeout), for a refusal that may be of the caller or of this one item.
    pub fn ambiguous(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Ambiguous, message)
    }

    /// For a shard sink that hands records back without any fault. They come again once other shards have had their
    /// turn, with no warning and no wait. Other drivers take it for an [outage](Self::outage).
    pub fn postponed() -> Self {
        Self { is_postponement: true, ..Self::outage("a call that was postponed") }
    }

    /// Park the item now. Without a sideline it is tried again, since nothing may be lost.
    pub fn reject(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Reject, message)
    }

    /// Stop the stage with this error.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self::new(FailureKind::Fatal, message)
    }

    /// Waits at least this long before the next try.
    #[must_use]
    pub fn after(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Names the item of a batch that failed. Those before it are done, and those after it were not tried.
    #[must_use]
    pub fn at(self, index: usize) -> Self {
        self.among(index..index.saturating_add(1))
    }

    /// As [`at`](Self::at), for a sink that cannot tell neighbouring items apart.
    #[must_use]
    pub fn among(self, suspects: Range<usize>) -> Self {
        Self { suspects: Some(suspects), ..self }
    }
}
