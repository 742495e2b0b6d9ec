use super::source_control::SourceControlHandle;
use super::{Failure, Item};
use crate::record::Event;
use crate::util::Result;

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

    /// For this crate's own sources, whose items stay theirs while they wait in the stage.
    #[doc(hidden)]
    fn source_control(&self) -> Option<SourceControlHandle<Self::Item>> {
        None
    }

    /// Called once, after the last acknowledgement, however the stage ends.
    fn close(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}
