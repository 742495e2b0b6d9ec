//! The fetcher as its consumer sees it: alone, or as a source of the Dmux stage.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;

use super::FetcherHandle;
use super::control::Phase;
use super::process::Process;
use crate::dmux::{BatchId, Failure, Flow, Item, PurgeRequest, Sideline, Source, SourceControl, SourceControlHandle};
use crate::fetcher::shard::feed::Feed;
use crate::record::{Event, Record, ShardSession};
use crate::util::{Error, ErrorKind, Result};

/// What [`Fetcher::next`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fetched<T = ()> {
    /// The next records of one shard, in order.
    Records(Vec<Record<T>>),
    /// News about records that were acknowledged.
    Event(Event),
}

/// Reads one subtask's shards. Connect it to a [`Dmux`](crate::dmux::Dmux) stage, or take and acknowledge its records yourself.
///
/// ```no_run
/// use shardmux::{Fetched, Fetcher, SourceSettings, StateStore};
///
/// # async fn run() -> shardmux::Result<()> {
/// let store = StateStore::folder("state")?;
/// let fetcher = Fetcher::builder(store).source(SourceSettings::for_stream("orders")).start().await?;
/// while let Some(fetched) = fetcher.next().await? {
///     if let Fetched::Records(records) = fetched {
///         println!("{} records", records.len());
///         fetcher.acknowledge(&records);
///     }
/// }
/// # Ok(())
/// # }
/// ```
pub struct Fetcher<T = ()> {
    process: Arc<Process>,
    pub(super) feed: Feed<T>,
}

impl<T: Send + Sync + 'static> Fetcher<T> {
    pub(super) fn new(process: Arc<Process>, feed: Feed<T>) -> Self {
        Self { process, feed }
    }

    pub(crate) fn process(&self) -> &Process {
        &self.process
    }

    /// A handle that outlives the fetcher.
    pub fn handle(&self) -> FetcherHandle {
        FetcherHandle { process: self.process.clone() }
    }

    /// Waits for records or an event. It is safe to cancel.
    ///
    /// After a shutdown or an error, the next call stores the last snapshot: acknowledge what is done before it.
    /// The last events follow, and then none, or the first error. In a fleet, any call may hand an index over.
    pub async fn next(&self) -> Result<Option<Fetched<T>>> {
        let control = &self.process.control;
        let records = async {
            control.unheld().await;
            self.feed.next_records().await
        };
        // The caller has nothing in flight, so a subtask that is being handed over need not wait.
        let answer_purges = async {
            loop {
                control.next_purge().await;
            }
        };
        tokio::select! { biased;
            () = control.reached(Phase::Stopping) => {}
            () = answer_purges => {}
            Some(event) = control.next_event() => return Ok(Some(Fetched::Event(event))),
            records = records => match records.iter().find_map(Item::fault) {
                Some(fault) => control.fail(Error::new(ErrorKind::Hook, fault)),
                None => return Ok(Some(Fetched::Records(records))),
            },
        }
        control.advance_to(Phase::Closing);
        match control.next_event().await {
            Some(event) => Ok(Some(Fetched::Event(event))),
            None => control.outcome().await.map(|()| None),
        }
    }

    /// Settles records, in any order. Only this moves positions and watermarks, and frees the byte budget.
    pub fn acknowledge(&self, records: &[Record<T>]) {
        self.process.shards.settle_records(records);
    }
}

impl<T> Drop for Fetcher<T> {
    fn drop(&mut self) {
        self.process.control.advance_to(Phase::Closing);
    }
}

impl<T> fmt::Debug for Fetcher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").field("store", &self.process.store).finish_non_exhaustive()
    }
}

impl<T: Send + Sync + 'static> Source for Fetcher<T> {
    type Item = Record<T>;

    async fn emit_batch(&self, _id: BatchId) -> Result<Option<Vec<Record<T>>>> {
        Ok(Some(self.feed.next_records().await))
    }

    fn settled(&self, records: &[Record<T>]) {
        self.acknowledge(records);
    }

    fn stalled(&self, record: &Record<T>, failure: &Failure) {
        let message = failure.on(record);
        self.process
            .shards
            .update(&record.page.session, |state| state.note_blocked_record(record.raw().offset(), message));
    }

    fn paused(&self, is_paused: bool) {
        self.process.control.set_paused(is_paused);
    }

    /// The byte budget is the limit.
    fn max_pending(&self) -> usize {
        usize::MAX
    }

    async fn next_event(&self) -> Option<Event> {
        self.process.control.next_event().await
    }

    async fn next_flow(&self, current: Flow) -> Result<Flow> {
        self.process.control.next_flow(current).await
    }

    fn source_control(&self) -> Option<SourceControlHandle<Record<T>>> {
        Some(SourceControlHandle(self.process.clone()))
    }

    async fn close(&self) -> Result<()> {
        self.process.control.advance_to(Phase::Closing);
        self.process.control.outcome().await
    }
}

#[async_trait]
impl<T: Send + Sync + 'static> SourceControl<Record<T>> for Process {
    fn session_of(&self, record: &Record<T>) -> Arc<ShardSession> {
        record.page.session.clone()
    }

    fn repack(&self, records: &mut [Record<T>]) {
        self.shards.repack(records, self.settings.memory_cost);
    }

    fn read_further(&self, is_needed: bool) {
        self.budget.stretch(is_needed);
    }

    fn stored_sideline(&self) -> Option<Arc<dyn Sideline<Record<T>>>> {
        Some(Arc::new(self.passive_sideline.clone()))
    }

    fn begin_stop(&self, deadline: Instant) {
        self.control.begin_stop(deadline);
    }

    fn is_lease_expired(&self) -> bool {
        self.control.is_lease_expired()
    }

    async fn next_purge(&self) -> PurgeRequest {
        self.control.next_purge().await
    }
}
