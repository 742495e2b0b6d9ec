use std::time::Duration;

use super::Failure;
use crate::record::Event;
use crate::util::backoff;

/// Takes items. Each worker has its own clone, and makes one call at a time.
///
/// A `batch_size` above 1 spares the stage a task for each item, even where only `consume` is written.
///
/// `Ok` settles the items for good, so give it only once they are safe.
pub trait Sink<T: Sync>: Clone + Send + 'static {
    /// Takes one item.
    fn consume(&mut self, item: &T) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Takes up to `batch_size` items, and up to `batch_per_key` of one key, in their order. By default they are
    /// consumed one by one.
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

    /// Only items of the same group, and of the same [generation](super::Item::generation), share a batch.
    fn batch_group(&self, _item: &T) -> u64 {
        0
    }

    /// The part of one batch that the item fills, such as its size over the largest body. One item always fits.
    fn batch_share(&self, _item: &T) -> f32 {
        0.0
    }

    /// The wait after this many failures in a row. By default it doubles, with jitter, from 100 ms to 5 s.
    fn retry_delay(&self, failures: u32) -> Duration {
        backoff::usual(failures)
    }
}
