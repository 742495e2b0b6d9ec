use std::time::Duration;

use async_trait::async_trait;

use super::error::ReadError;
use crate::record::{RecordBuffer, SequenceNumber, Shard, StreamStart};

/// Lists the shards of one stream and reads them. The built-in ones poll Kinesis, use fan-out, or read DynamoDB Streams.
///
/// The fetcher paces the calls and retries them.
///
/// ```
/// use shardmux::{Fetched, Fetcher, Listing, ReadError, ReadFrom, Reading, RecordPublisher, Shard, ShardReader};
///
/// struct Greeting;
///
/// #[shardmux::async_trait]
/// impl RecordPublisher for Greeting {
///     fn stream(&self) -> &str {
///         "greetings"
///     }
///
///     async fn list(&self) -> Result<Listing, ReadError> {
///         Ok(Listing::new(vec![Shard::new("greetings", "only").closed()], 0))
///     }
///
///     fn open(&self, _shard: &Shard) -> Box<dyn ShardReader> {
///         Box::new(Greeting)
///     }
/// }
///
/// #[shardmux::async_trait]
/// impl ShardReader for Greeting {
///     async fn read(&mut self, from: &ReadFrom, _limit: usize) -> Result<Reading, ReadError> {
///         let mut reading = Reading::default();
///         if !matches!(from, ReadFrom::After(_)) {
///             reading.push(&"1".parse().map_err(ReadError::fatal)?, Some("world"), b"hello", 0);
///         }
///         reading.is_end = true;
///         Ok(reading)
///     }
/// }
///
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let store = shardmux::StateStore::memory();
/// let fetcher = Fetcher::builder(store.clone()).publisher(Greeting).until_caught_up(true).start().await?;
/// while let Some(fetched) = fetcher.next().await? {
///     if let Fetched::Records(records) = fetched {
///         fetcher.acknowledge(&records);
///     }
/// }
/// assert!(store.load().await?.shards().all(|shard| shard.is_ended()));
/// # Ok::<(), shardmux::Error>(())
/// # }).unwrap();
/// ```
#[async_trait]
pub trait RecordPublisher: Send + Sync + 'static {
    /// The stream's name, as its shards have it.
    fn stream(&self) -> &str;

    /// Every shard that has not expired, closed ones included.
    async fn list(&self) -> Result<Listing, ReadError>;

    /// A reader for one of the listed shards.
    fn open(&self, shard: &Shard) -> Box<dyn ShardReader>;
}

/// Reads one shard.
#[async_trait]
pub trait ShardReader: Send {
    /// Up to `limit` records at `from`. That is usually the place after the last read, but may lie before it.
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError>;

    /// Whether `read` itself waits for records, so that the fetcher need not pause between calls.
    fn is_pushed(&self) -> bool {
        false
    }
}

/// A place in a shard. A reader must know every kind of place, so none is ever added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadFrom {
    /// The oldest record.
    Start,
    /// The first record that arrived at or after this time, in epoch milliseconds.
    Time(i64),
    /// This record.
    At(SequenceNumber),
    /// The record after this one.
    After(SequenceNumber),
}

/// A stream's shards at one time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// The shards, in any order.
    pub shards: Vec<Shard>,
    /// The service's clock in epoch milliseconds, never ahead of it.
    pub time: i64,
    /// When the stream was created. A change means that it is another stream of the same name.
    pub created: Option<i64>,
    /// How long records are kept, if they expire.
    pub retention: Option<Duration>,
    /// False where the service spreads a key's records over the shards.
    pub keeps_keys_together: bool,
    /// The service would not describe the stream just now, so `retention` is that of an earlier listing.
    pub(crate) is_retention_stale: bool,
    /// A table's stream that takes no more changes.
    pub(crate) is_disabled: bool,
    pub(crate) arn: Option<String>,
}

impl Listing {
    /// A listing of a stream whose records do not expire.
    pub fn new(shards: Vec<Shard>, time: i64) -> Self {
        Self {
            shards,
            time,
            created: None,
            retention: None,
            keeps_keys_together: true,
            is_retention_stale: false,
            is_disabled: false,
            arn: None,
        }
    }

    /// What users must know of `stream`, although it can be read.
    pub(crate) fn warning(&self, stream: &str) -> Option<String> {
        self.is_disabled.then(|| {
            let advice = "enable a stream on the table, put its ARN in source.streams, and run `shardmux state reset`";
            format!("the stream of table {stream:?} is disabled, and gets no more changes; once it is read, {advice}")
        })
    }

    /// A start of `stream` at its oldest record, decided at the time of this listing.
    pub(crate) fn oldest_start(&self, stream: &str) -> StreamStart {
        StreamStart::oldest(stream, self.time, self.created)
    }
}

/// What one read gave.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Reading {
    pub(crate) records: RecordBuffer,
    /// How far the reader is behind the newest record. Zero, with no records, means that it has caught up.
    pub lag: Duration,
    /// The shard is closed, and no record follows these.
    pub is_end: bool,
    /// An empty page that may precede records, from a service that gives no lag. The next read follows at once.
    pub(crate) is_crossing_gap: bool,
    /// The reply gave no way to read on, but named no children. It is the end only if the shard is known to be closed.
    pub(crate) may_be_end: bool,
}

impl Reading {
    /// Adds the next record, which arrived at `arrival` epoch milliseconds.
    pub fn push(&mut self, sequence: &SequenceNumber, key: Option<&str>, data: &[u8], arrival: i64) {
        self.records.push(sequence.as_str(), key, data, arrival);
    }

    /// Where the read after this one starts, if this one moved.
    pub(crate) fn next(&self) -> Option<ReadFrom> {
        let last = self.records.entries.last()?;
        Some(ReadFrom::After(SequenceNumber::from_checked(self.records.sequence(last))))
    }
}
