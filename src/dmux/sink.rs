use std::fmt;
use std::time::Duration;

use super::Item;
use super::source::describe;
use crate::model::{Event, backoff};

/// Takes items. Each worker has its own clone, and makes one call at a time.
///
/// A `batch_size` above 1 spares the stage a task for each item, even where only `consume` is written.
///
/// `Ok` settles the items for good, so give it only once they are safe.
pub trait Sink<T: Sync>: Clone + Send + 'static {
    /// Takes one item.
    fn consume(&mut self, item: &T) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Takes up to `batch_size` items, at most one per key. By default they are consumed one by one.
    fn consume_batch(&mut self, items: &[T]) -> impl Future<Output = Result<(), Failure>> + Send {
        async move {
            for (index, item) in items.iter().enumerate() {
                self.consume(item).await.map_err(|failure| failure.at(index))?;
            }
            Ok(())
        }
    }

    /// Takes a watermark, idle or snapshot event, on a clone that consumes nothing.
    ///
    /// A failed event is tried again. While the call waits, a newer event replaces an older one of its kind.
    fn event(&mut self, _event: &Event) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Only items of the same group share a batch.
    fn batch_group(&self, _item: &T) -> u64 {
        0
    }

    /// The part of one batch that the item fills, such as its size over the largest body. One item always fits.
    fn batch_share(&self, _item: &T) -> f32 {
        0.0
    }

    /// The wait after this many failures in a row. By default it doubles, with jitter, from 100 ms to 5 s.
    fn retry_delay(&self, failures: u32) -> Duration {
        backoff::delay(backoff::FIRST, backoff::LONGEST, failures)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Retry,
    Outage,
    Timeout,
    Reject,
    Fatal,
}

/// Why a sink did not take an item, and what should happen next.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub(crate) verdict: Verdict,
    message: String,
    pub(crate) wait: Duration,
    pub(crate) index: Option<usize>,
}

impl Failure {
    fn new(verdict: Verdict, message: impl fmt::Display) -> Self {
        Self { verdict, message: message.to_string(), wait: Duration::ZERO, index: None }
    }

    pub(crate) fn on(&self, item: &impl Item) -> String {
        format!("sink failing with {self} on {}", describe(item))
    }

    /// Try again. It counts towards the sideline's `retries`.
    pub fn retry(message: impl fmt::Display) -> Self {
        Self::new(Verdict::Retry, message)
    }

    /// Try again; the item is not at fault, so it never counts.
    pub fn outage(message: impl fmt::Display) -> Self {
        Self::new(Verdict::Outage, message)
    }

    /// Try again. It counts only if another delivery has succeeded meanwhile.
    pub fn timeout(message: impl fmt::Display) -> Self {
        Self::new(Verdict::Timeout, message)
    }

    /// Park the item now. Without a sideline it is tried again, since nothing may be lost.
    pub fn reject(message: impl fmt::Display) -> Self {
        Self::new(Verdict::Reject, message)
    }

    /// Stop the stage with this error.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self::new(Verdict::Fatal, message)
    }

    /// Waits at least this long before the next try.
    #[must_use]
    pub fn after(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Names the item of a batch that failed. Those before it are done, and those after it were not tried.
    #[must_use]
    pub fn at(self, index: usize) -> Self {
        Self { index: Some(index), ..self }
    }
}
