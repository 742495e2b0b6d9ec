//! The fetcher as its consumer sees it: alone, or as a source of the Dmux stage.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;

use super::FetcherHandle;
use super::control::{Control, Phase};
use crate::dmux::{BatchId, Failure, Flow, Item, PurgeRequest, Sideline, Source, SourceControl, SourceControlHandle};
use crate::fetcher::shard::feed::Feed;
use crate::fetcher::shard::table::ShardTable;
use crate::memory::{MemoryCost, MemoryPool};
use crate::record::{Event, Record, ShardSession};
use crate::sideline::StoreSideline;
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
    pub(crate) handle: FetcherHandle,
    pub(super) memory_cost: MemoryCost,
    /// Serves where the sideline is off.
    pub(crate) passive_sideline: StoreSideline,
    pub(super) feed: Feed<T>,
}

impl<T: Send + Sync + 'static> Fetcher<T> {
    /// A handle that outlives the fetcher.
    pub fn handle(&self) -> FetcherHandle {
        self.handle.clone()
    }

    /// Waits for records or an event. It is safe to cancel.
    ///
    /// After a shutdown or an error, the next call stores the last snapshot: acknowledge what is done before it.
    /// The last events follow, and then none, or the first error. In a fleet, any call may hand an index over.
    pub async fn next(&self) -> Result<Option<Fetched<T>>> {
        let control = &self.handle.control;
        let records = self.feed.next_when(|| control.delivery_allowed());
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
        self.handle.table.settle_records(records);
    }
}

impl<T> Drop for Fetcher<T> {
    fn drop(&mut self) {
        self.handle.control.advance_to(Phase::Closing);
    }
}

impl<T> fmt::Debug for Fetcher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").field("store", &self.handle.store).finish_non_exhaustive()
    }
}

impl<T: Send + Sync + 'static> Source for Fetcher<T> {
    type Item = Record<T>;

    async fn emit_batch(&self, _id: BatchId) -> Result<Option<Vec<Record<T>>>> {
        // The stage itself asks whether a record may go, just before each call.
        Ok(Some(self.feed.next_when(|| async {}).await))
    }

    fn settled(&self, records: &[Record<T>]) {
        self.acknowledge(records);
    }

    fn stalled(&self, record: &Record<T>, failure: &Failure) {
        let message = failure.on(record);
        self.handle
            .table
            .update(&record.page.session, |state| state.note_blocked_record(record.raw().offset(), message));
    }

    fn paused(&self, is_paused: bool) {
        self.handle.control.set_paused(is_paused);
    }

    /// The byte budget is the limit.
    fn max_pending(&self) -> usize {
        usize::MAX
    }

    async fn next_event(&self) -> Option<Event> {
        self.handle.control.next_event().await
    }

    async fn next_flow(&self, current: Flow) -> Result<Flow> {
        self.handle.control.next_flow(current).await
    }

    fn source_control(&self) -> Option<SourceControlHandle<Record<T>>> {
        Some(SourceControlHandle(Arc::new(FetcherControl {
            control: self.handle.control.clone(),
            table: self.handle.table.clone(),
            pool: self.handle.pool.clone(),
            memory_cost: self.memory_cost,
            passive_sideline: self.passive_sideline.clone(),
        })))
    }

    async fn close(&self) -> Result<()> {
        self.handle.control.advance_to(Phase::Closing);
        self.handle.control.outcome().await
    }
}

/// What the stage needs of the fetcher for the records that wait in it.
struct FetcherControl {
    control: Control,
    table: Arc<ShardTable>,
    pool: MemoryPool,
    memory_cost: MemoryCost,
    passive_sideline: StoreSideline,
}

#[async_trait]
impl<T: Send + Sync + 'static> SourceControl<Record<T>> for FetcherControl {
    fn session_of(&self, record: &Record<T>) -> Arc<ShardSession> {
        record.page.session.clone()
    }

    fn repack(&self, records: &mut [Record<T>]) {
        self.table.repack(records, self.memory_cost);
    }

    fn read_further(&self, is_needed: bool) {
        self.pool.stretch(is_needed);
    }

    fn stored_sideline(&self) -> Option<Arc<dyn Sideline<Record<T>>>> {
        Some(Arc::new(self.passive_sideline.clone()))
    }

    fn begin_stop(&self, deadline: Instant) {
        self.control.begin_stop(deadline);
    }

    fn allows_delivery(&self) -> bool {
        self.control.allows_delivery()
    }

    async fn next_purge(&self) -> PurgeRequest {
        self.control.next_purge().await
    }
}
