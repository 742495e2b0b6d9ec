//! Reading by shard iterator, for Kinesis and DynamoDB Streams alike.

use async_trait::async_trait;

use crate::record::Shard;
use crate::source::error::{ReadError, ReadErrorKind};
use crate::source::publisher::{ReadFrom, Reading, ShardReader};

/// A new iterator may have to cross the same empty pages again, but LocalStack answers a stale one with a 500.
const FAILURES_PER_ITERATOR: u32 = 4;

#[async_trait]
pub(super) trait Polls: Send + Sync {
    async fn iterator(&mut self, shard: &str, from: &ReadFrom) -> Result<Option<String>, ReadError>;

    /// The records, and the next iterator if there is one. The reading `is_end` if the reply names the shard's children.
    async fn records(&mut self, iterator: &str, limit: usize) -> Result<(Reading, Option<String>), ReadError>;
}

pub(super) struct Poller<P> {
    pub service: P,
    shard: Shard,
    /// An iterator, and the place that it stands for.
    held: Option<(ReadFrom, String)>,
    failures: u32,
}

impl<P> Poller<P> {
    pub fn new(service: P, shard: &Shard) -> Self {
        Self { service, shard: shard.clone(), held: None, failures: 0 }
    }
}

#[async_trait]
impl<P: Polls> ShardReader for Poller<P> {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        let iterator = match self.held.take() {
            Some((place, iterator)) if place == *from => iterator,
            _ => match self.service.iterator(self.shard.id(), from).await? {
                Some(iterator) => iterator,
                None if self.shard.is_closed() => return Ok(Reading { is_end: true, ..Reading::default() }),
                None => return Err(ReadError::new(ReadErrorKind::NotFound, "GetShardIterator gave no iterator")),
            },
        };
        match self.service.records(&iterator, limit).await {
            Ok((reading, next)) => {
                self.failures = 0;
                self.held = next.map(|next| (reading.next().unwrap_or_else(|| from.clone()), next));
                let is_last = self.held.is_none();
                Ok(Reading { is_end: is_last && reading.is_end, may_be_end: is_last, ..reading })
            }
            // The place was accepted, so it is the iterator that is refused.
            Err(error) if error.kind == ReadErrorKind::BadPlace => Err(ReadError::transient(error)),
            Err(error) => {
                self.failures += u32::from(error.kind != ReadErrorKind::Throttled);
                let is_spent = matches!(error.kind, ReadErrorKind::ExpiredIterator | ReadErrorKind::Trimmed);
                if is_spent || self.failures >= FAILURES_PER_ITERATOR {
                    self.failures = 0;
                } else {
                    self.held = Some((from.clone(), iterator));
                }
                Err(error)
            }
        }
    }
}
