//! The mode `checkpoints`: a processor for each shard, as in KCL. An answer accepts a batch, and only a checkpoint settles.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, Session};
use super::outgoing::{self, BatchHeader, SessionStart};
use crate::sink::{CheckpointTracker, CloseReason, Failure, ShardHandle, ShardSink, ShardSinkOptions, Slice};
use crate::sinks::kcl::start_word;
use crate::{RawRecord, SourceSettings, StartFrom};

/// As much as one call of GetRecords gives.
const BATCH_BYTES: usize = 10 << 20;

pub(super) struct Processors {
    connection: Arc<Connection>,
    from: StartFrom,
    stream_count: usize,
    empty_batch_interval: Option<Duration>,
    last_session: AtomicU64,
}

struct Processor {
    connection: Arc<Connection>,
    session: u64,
    shard: ShardHandle,
    /// When its last call ended. It is locked for each call, so that an empty batch comes between two others.
    idle_since: Mutex<Instant>,
}

/// Dropping it tells the program that the shard is lost, unless it was closed.
pub(super) struct Running {
    processor: Arc<Processor>,
    _empty_batches: Option<AbortOnDropHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        let Processor { connection, session, .. } = &*self.processor;
        if connection.remove_session(*session).is_some() {
            connection.send(outgoing::close(0, *session, CloseReason::Revoked));
        }
    }
}

impl Processor {
    async fn call(&self, records: usize, encode: impl FnOnce(u64) -> Vec<u8>) -> Result<(), Failure> {
        let answer = self.connection.call(records, None, encode).await.ok_or_else(Failure::postponed)?;
        match answer.failure {
            Some(failure) => Err(self.start_over(&failure.message)),
            None if (answer.handled as usize) < records => Err(self.start_over("a batch that was not finished")),
            None => Ok(()),
        }
    }

    /// The processor may have lost all that it had not checkpointed, so a new one begins there.
    fn start_over(&self, cause: &str) -> Failure {
        self.connection.remove_session(self.session);
        self.shard.rewind(&format!("the processor failed with {cause}"));
        Failure::postponed()
    }

    /// A session that has failed takes no more calls.
    fn require_open(&self) -> Result<(), Failure> {
        self.connection.with_session(self.session, |_| ()).ok_or_else(Failure::postponed)
    }

    async fn process(&self, records: &[RawRecord<'_>], is_shard_end: bool) -> Result<(), Failure> {
        self.require_open()?;
        let header = BatchHeader { session: self.session, lag: self.shard.read_lag(), is_shard_end };
        self.call(records.len(), |call| outgoing::batch(call, &header, self.shard.shard(), records)).await
    }

    async fn send_empty_batches(self: Arc<Self>, interval: Duration) {
        loop {
            let due = *self.idle_since.lock().await + interval;
            sleep_until(due).await;
            let mut idle_since = self.idle_since.lock().await;
            if idle_since.elapsed() >= interval {
                if self.shard.may_deliver() && self.process(&[], false).await.is_err() {
                    return;
                }
                *idle_since = Instant::now();
            }
        }
    }
}

impl Processors {
    pub fn new(connection: Arc<Connection>, source: &SourceSettings, empty_batch_interval: Option<Duration>) -> Self {
        let (from, stream_count) = (source.from, source.streams.len());
        Self { connection, from, stream_count, empty_batch_interval, last_session: AtomicU64::new(0) }
    }
}

impl ShardSink for Processors {
    type Shard = Running;

    /// A processor checkpoints when it likes, and may need more records before it does.
    fn options(&self) -> ShardSinkOptions {
        ShardSinkOptions { slice_bytes: BATCH_BYTES, can_flush: false, ends_calls_on_drop: false }
    }

    async fn open(&self, shard: ShardHandle) -> Result<Running, Failure> {
        let session = self.last_session.fetch_add(1, Relaxed) + 1;
        let position = shard.position();
        let checkpoints = CheckpointTracker::new(position.clone());
        self.connection.add_session(session, Session { shard: shard.clone(), checkpoints });
        let start = SessionStart {
            sequence: position.as_ref().map_or(start_word(self.from, shard.shard()), |at| at.sequence.as_str()),
            subsequence: position.as_ref().map_or(0, |at| at.subsequence),
            stream_count: self.stream_count,
        };
        let idle_since = Instant::now().into();
        let processor = Arc::new(Processor { connection: self.connection.clone(), session, shard, idle_since });
        let mut running = Running { processor: processor.clone(), _empty_batches: None };
        processor.call(0, |call| outgoing::open(call, session, &processor.shard, &start)).await?;
        let empty_batches =
            self.empty_batch_interval.map(|interval| tokio::spawn(processor.send_empty_batches(interval)));
        running._empty_batches = empty_batches.map(AbortOnDropHandle::new);
        Ok(running)
    }

    async fn write(&self, Running { processor, .. }: &mut Running, slice: &Slice) -> Result<(), Failure> {
        let records: Vec<_> = slice.records().collect();
        if records.is_empty() {
            return Ok(());
        }
        let mut idle_since = processor.idle_since.lock().await;
        self.connection.with_session(processor.session, |session| session.checkpoints.note_batch(slice));
        processor.process(&records, slice.is_end_of(&processor.shard)).await?;
        *idle_since = Instant::now();
        Ok(())
    }

    async fn close(&self, Running { processor, .. }: &mut Running, reason: CloseReason) -> Result<(), Failure> {
        let _no_empty_batch = processor.idle_since.lock().await;
        let session = processor.session;
        let encode = |call| outgoing::close(call, session, reason);
        if reason == CloseReason::Ended {
            processor.require_open()?;
            processor.call(0, encode).await?;
            return match self.connection.remove_session(session) {
                Some(closed) if closed.checkpoints.is_complete() => Ok(()),
                _ => Err(processor.start_over("no checkpoint at the shard's end, so the shard's children wait")),
            };
        }
        // Its last checkpoint stands, whatever comes of this.
        if processor.require_open().is_ok() {
            self.connection.call(0, None, encode).await;
        }
        self.connection.remove_session(session);
        Ok(())
    }
}
