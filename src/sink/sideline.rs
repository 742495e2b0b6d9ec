//! A sideline that lies in a sink's own destination, so that parking and replay are a part of its transactions.

use std::sync::Arc;

use async_trait::async_trait;

use crate::record::{Page, Record, RecordBuffer, SequenceNumber, Shard, ShardSession};
use crate::sideline::{ParkedKey, ParkedRecord};
use crate::util::time::LogicalTime;
use crate::util::{Error, ErrorKind, Result};

/// What `status` and the `sideline` commands use for a sink that parks records itself.
#[async_trait]
pub trait SinkSideline: Send + Sync {
    /// Each parked key, with the error and the time of its oldest record.
    async fn keys(&self) -> Result<Vec<ParkedKey>>;

    /// Calls `visit` with the key's records, oldest first.
    async fn list(&self, key: &ParkedKey, visit: &mut (dyn FnMut(ParkedRecord) + Send)) -> Result<()>;

    /// Delivers some of the key's oldest records, and removes them in the same commit. Gives how many, and 0 once the key
    /// has none. It fails if the oldest is refused again.
    async fn replay_some(&self, key: &ParkedKey) -> Result<u64>;

    /// Removes the key's oldest record, if that is still `record`. Gives whether it was.
    async fn discard_first(&self, key: &ParkedKey, record: &Record) -> Result<bool>;

    /// Removes the key's records, and gives how many.
    async fn discard(&self, key: &ParkedKey) -> Result<u64>;
}

/// All that a [`RawRecord`](crate::RawRecord) tells, from which a sink can make the record again.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "each field is what the method of its name gives")]
pub struct RecordParts {
    pub stream: String,
    pub shard: String,
    pub sequence: String,
    pub subsequence: u32,
    pub offset: u64,
    pub generation: u64,
    pub key: Option<String>,
    pub data: Vec<u8>,
    pub arrival: i64,
    pub timestamp: i64,
}

impl RecordParts {
    /// It fails unless `sequence` is a sequence number.
    pub fn into_record(self) -> Result<Record> {
        let damaged = |_| Error::new(ErrorKind::State, "a parked record has no valid sequence number");
        let sequence: SequenceNumber = self.sequence.parse().map_err(damaged)?;
        let mut records = RecordBuffer::default();
        let entry = records.push_owned(sequence.as_str(), self.key.as_deref(), self.data, self.arrival);
        entry.subsequence = self.subsequence;
        entry.timestamp = self.timestamp;
        let session = ShardSession::new(Shard::new(&self.stream, &self.shard), self.generation, LogicalTime::now());
        let page = Page { session: Arc::new(session), first_offset: self.offset, records };
        Ok(Record { page: Arc::new(page), index: 0, value: Ok(()) })
    }
}
