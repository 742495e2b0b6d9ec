use async_trait::async_trait;

use crate::record::{Progress, RawRecord, Subtask};

/// Makes a typed value of each record. A closure will do.
///
/// ```
/// use shardmux::{Fetcher, RawRecord, StateStore};
///
/// let amounts = |record: RawRecord<'_>| Ok(Some(str::from_utf8(record.data())?.parse::<i64>()?));
/// let builder = Fetcher::typed(StateStore::memory(), amounts);
/// ```
pub trait Deserializer<T>: Send + Sync + 'static {
    /// None skips the record and moves the position. An error parks it where there is a sideline, and else stops the run.
    fn deserialize(&self, record: RawRecord<'_>) -> anyhow::Result<Option<T>>;
}

impl<T, F: Fn(RawRecord<'_>) -> anyhow::Result<Option<T>> + Send + Sync + 'static> Deserializer<T> for F {
    fn deserialize(&self, record: RawRecord<'_>) -> anyhow::Result<Option<T>> {
        self(record)
    }
}

/// Gives the event times and watermarks of one shard, whose records it sees in order. A closure will do for the times.
///
/// ```
/// use shardmux::{Fetcher, RawRecord, StateStore};
///
/// let first_eight_bytes = |record: RawRecord<'_>, _: &()| Some(i64::from_be_bytes(*record.data().first_chunk()?));
/// let builder = Fetcher::builder(StateStore::memory()).watermark_assigner(move |_shard| first_eight_bytes);
/// ```
pub trait WatermarkAssigner<T>: Send + 'static {
    /// The event time in epoch milliseconds. Without one the record takes its arrival time and moves no watermark.
    fn timestamp(&mut self, record: RawRecord<'_>, value: &T) -> Option<i64>;

    /// The watermark that holds once the record just seen is settled. One below the shard's last is ignored.
    ///
    /// `usual` is the record's time less `out_of_orderness` and 1 ms.
    fn watermark(&mut self, usual: i64) -> Option<i64> {
        Some(usual)
    }
}

impl<T, F: FnMut(RawRecord<'_>, &T) -> Option<i64> + Send + 'static> WatermarkAssigner<T> for F {
    fn timestamp(&mut self, record: RawRecord<'_>, value: &T) -> Option<i64> {
        self(record, value)
    }
}

/// Shares event time between subtasks, for `max_lookahead`. The default one works through the state store.
#[async_trait]
pub trait WatermarkTracker: Send + 'static {
    /// Publishes where `subtask` stands, and gives the lowest of the other live subtasks, or `Idle` if there is none.
    ///
    /// A subtask that has stopped calling must soon be left out, or it holds the others for ever.
    async fn exchange(&mut self, subtask: Subtask, progress: Progress) -> anyhow::Result<Progress>;
}
