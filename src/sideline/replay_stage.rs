//! The Dmux stage of a replay. Its source is the logs, and its sideline only notes at which record a key has stopped.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedSemaphorePermit, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::replay_memory::ReplayMemory;
use crate::dmux::{
    BatchId, Cause, DistributorType, Dmux, DmuxSettings, Failure, FailureKind, Flow, Sideline, SidelineSettings, Sink,
    Source,
};
use crate::record::Record;
use crate::state::parked::Cursor;
use crate::util::time::LogicalTime;
use crate::util::{Error, ErrorKind, Result, Watched};

/// A record that fails more often stops its key.
const RETRIES: u32 = 3;

/// A record on its way to the sink.
pub(super) struct Pending {
    pub record: Record,
    /// The log's cursor once it is delivered.
    pub next: Cursor,
    pub _memory: Option<Arc<OwnedSemaphorePermit>>,
}

/// Invariant: `cursor` passes a record only once the sink has it, and never moves after `stopped` is set.
#[derive(Default)]
pub(super) struct Progress {
    pub pending: VecDeque<Pending>,
    pub cursor: Cursor,
    pub stopped: Option<Error>,
}

/// The progress of each log, by the moment that its records carry.
#[derive(Clone, Default)]
struct Logs {
    open: Arc<parking_lot::Mutex<BTreeMap<LogicalTime, Arc<Watched<Progress>>>>>,
    done: Arc<AtomicU64>,
}

impl Logs {
    fn of(&self, record: &Record) -> Option<Arc<Watched<Progress>>> {
        self.open.lock().get(&record.page.session.opened).cloned()
    }
}

pub(super) struct ReplayStage {
    logs: Logs,
    feed: mpsc::UnboundedSender<Vec<Record>>,
    pub memory: ReplayMemory,
    /// Cancelled once nothing is in flight any more, and nothing will be.
    pub ended: CancellationToken,
    outcome: AbortOnDropHandle<Result<()>>,
}

impl ReplayStage {
    pub fn start(
        sink: impl Sink<Record>,
        settings: &DmuxSettings,
        done: Arc<AtomicU64>,
        stop: CancellationToken,
    ) -> Result<Self> {
        let settings = DmuxSettings {
            distributor_type: DistributorType::KeyOrdered,
            sideline: Some(SidelineSettings { retries: RETRIES, max_keys: usize::MAX, ..SidelineSettings::default() }),
            ..settings.clone()
        };
        let logs = Logs { done, ..Logs::default() };
        let (feed, records) = mpsc::unbounded_channel();
        let source = Feed { records: records.into(), logs: logs.clone(), stop };
        let stage = Dmux::new(settings).for_replay().connect_with_sideline(
            source,
            Impatient { sink, logs: logs.clone() },
            logs.clone(),
        )?;
        let ended = CancellationToken::new();
        let on_end = ended.clone().drop_guard();
        let outcome = AbortOnDropHandle::new(tokio::spawn(async move {
            let _on_end = on_end;
            stage.join().await
        }));
        Ok(Self { logs, feed, memory: ReplayMemory::new(), ended, outcome })
    }

    pub fn open(&self, log: LogicalTime, cursor: Cursor) -> Arc<Watched<Progress>> {
        let progress = Arc::new(Watched::new(Progress { cursor, ..Progress::default() }));
        self.logs.open.lock().insert(log, progress.clone());
        progress
    }

    /// What is left of the log in the stage is dropped unsent.
    pub fn close(&self, log: LogicalTime) {
        self.logs.open.lock().remove(&log);
    }

    pub fn send(&self, progress: &Watched<Progress>, records: Vec<Pending>) {
        let batch = records.iter().map(|pending| pending.record.clone()).collect();
        progress.update(|progress| progress.pending.extend(records));
        self.feed.send(batch).ok();
    }

    pub async fn finish(self) -> Result<()> {
        drop(self.feed);
        self.outcome.await.map_err(|cause| Error::panicked("the replay", cause))?
    }
}

struct Feed {
    records: Mutex<mpsc::UnboundedReceiver<Vec<Record>>>,
    logs: Logs,
    stop: CancellationToken,
}

impl Source for Feed {
    type Item = Record;

    async fn emit_batch(&self, _id: BatchId) -> Result<Option<Vec<Record>>> {
        Ok(self.records.lock().await.recv().await)
    }

    fn settled(&self, records: &[Record]) {
        let advance = |progress: &mut Progress| {
            if progress.stopped.is_none()
                && let Some(delivered) = progress.pending.pop_front()
            {
                progress.cursor = delivered.next;
                self.logs.done.fetch_add(1, Relaxed);
            }
        };
        for log in records.iter().filter_map(|record| self.logs.of(record)) {
            log.update(advance);
        }
    }

    /// `ReplayMemory` is the limit.
    fn max_pending(&self) -> usize {
        usize::MAX
    }

    async fn next_flow(&self, _current: Flow) -> Result<Flow> {
        self.stop.cancelled().await;
        Ok(Flow::Stop)
    }
}

#[async_trait]
impl Sideline<Record> for Logs {
    fn is_parked(&self, record: &Record) -> bool {
        self.of(record).is_none_or(|log| log.read(|progress| progress.stopped.is_some()))
    }

    fn parked_keys(&self) -> usize {
        0
    }

    async fn park(&self, record: &Record, cause: &Cause) -> Result<()> {
        let failure = Error::new(ErrorKind::Sink, format_args!("the sink failed with {}", cause.error));
        if let Some(log) = self.of(record) {
            log.update(|progress| {
                progress.stopped.get_or_insert_with(|| failure.clone());
            });
        }
        Ok(())
    }

    async fn follow(&self, records: &[Record]) -> Result<usize> {
        Ok(records.iter().take_while(|record| self.is_parked(record)).count())
    }
}

/// Somebody is waiting for the replay, so every failure counts, and none ends the other keys.
#[derive(Clone)]
struct Impatient<K> {
    sink: K,
    logs: Logs,
}

/// For a record that still waited when its key's replay ended. Another replay may have passed it since.
fn stopped() -> Failure {
    Failure::reject("a replay that has stopped")
}

fn counted(mut failure: Failure) -> Failure {
    let is_final = matches!(failure.kind, FailureKind::Reject | FailureKind::Fatal);
    failure.kind = if is_final { FailureKind::Reject } else { FailureKind::Retry };
    failure
}

impl<K: Sink<Record>> Sink<Record> for Impatient<K> {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        if self.logs.is_parked(record) {
            return Err(stopped());
        }
        self.sink.consume(record).await.map_err(counted)
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let open = records.iter().take_while(|record| !self.logs.is_parked(record)).count();
        if open > 0 {
            self.sink.consume_batch(&records[..open]).await.map_err(counted)?;
        }
        if open < records.len() { Err(stopped().at(open)) } else { Ok(()) }
    }

    fn batch_group(&self, record: &Record) -> u64 {
        self.sink.batch_group(record)
    }

    fn batch_share(&self, record: &Record) -> f32 {
        self.sink.batch_share(record)
    }

    fn retry_delay(&self, failures: u32) -> Duration {
        self.sink.retry_delay(failures)
    }
}
