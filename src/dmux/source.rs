use super::Failure;
use crate::model::{Event, Record, Result, Run};

/// What a [`Source`] emits.
pub trait Item: Send + Sync + 'static {
    /// Items with the same scope and key are delivered in order. Those without a key are in no order.
    fn key(&self) -> Option<&str>;

    /// What the key is unique within, such as a stream.
    fn scope(&self) -> &str {
        ""
    }

    /// Why the item cannot be given to a sink. It is parked, or stops the stage if there is no sideline.
    fn fault(&self) -> Option<String> {
        None
    }
}

pub(super) fn describe(item: &impl Item) -> String {
    item.key().map_or_else(|| "a record without a key".into(), |key| format!("key {key:?}"))
}

impl Item for String {
    fn key(&self) -> Option<&str> {
        Some(self)
    }
}

impl<V: Send + Sync + 'static> Item for (String, V) {
    fn key(&self) -> Option<&str> {
        Some(&self.0)
    }
}

impl<T: Send + Sync + 'static> Item for Record<T> {
    #[inline]
    fn key(&self) -> Option<&str> {
        self.raw().key()
    }

    fn scope(&self) -> &str {
        self.page.shard.stream()
    }

    fn fault(&self) -> Option<String> {
        self.value.as_ref().err().map(|cause| cause.to_string())
    }
}

impl Item for Run {
    fn key(&self) -> Option<&str> {
        Some(self.page.shard.id())
    }

    fn scope(&self) -> &str {
        self.page.shard.stream()
    }
}

/// Numbers the batches of one connection, from 0.
pub type BatchId = u64;

/// What a source asks of the stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// Deliver.
    #[default]
    Run,
    /// Start no delivery for now.
    Hold,
    /// Finish the deliveries in flight, then close the source.
    Stop,
}

/// Emits numbered batches, and is told when each is settled.
///
/// One call of `emit_batch` runs at a time, beside calls of the other methods. A stop drops the calls that wait.
pub trait Source: Send + Sync + 'static {
    /// The type of the items, which stands for Trident's output fields.
    type Item: Item;

    /// Called once, before any other method.
    fn open(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Waits for the next batch. None ends the stage once all is settled.
    fn emit_batch(&self, id: BatchId) -> impl Future<Output = Result<Option<Vec<Self::Item>>>> + Send;

    /// Every item of the batch is delivered or parked. Batches are acknowledged once each, in any order.
    fn ack(&self, _id: BatchId) {}

    /// These items are delivered or parked. Each is reported once, before its batch's `ack`.
    fn settled(&self, _items: &[Self::Item]) {}

    /// A delivery that begins with this item failed, and will be tried again.
    fn stalled(&self, _item: &Self::Item, _failure: &Failure) {}

    /// The stage was paused or resumed through its handle.
    fn paused(&self, _is_paused: bool) {}

    /// The most batches that may be unacknowledged at once.
    fn max_pending(&self) -> usize {
        1024
    }

    /// Waits for the next event for the sink. None means that no more will come, as it must once closed and drained.
    fn next_event(&self) -> impl Future<Output = Option<Event>> + Send {
        async { None }
    }

    /// Waits until the source wants a flow other than `current`. An error stops the stage.
    fn next_flow(&self, _current: Flow) -> impl Future<Output = Result<Flow>> + Send {
        std::future::pending()
    }

    /// Called once, after the last acknowledgement, however the stage ends.
    fn close(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}
