//! The fetcher as its consumer sees it: alone, or as a source of the Dmux stage.

use std::fmt;
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};

use super::FetcherHandle;
use super::shard_task::Queued;
use super::shared::{Control, Phase, Shared};
use crate::dmux::{BatchId, Failure, Flow, Item, Source};
use crate::model::{Error, ErrorKind, Event, Page, Record, Result, Run, Value};

const LINE_BYTES: usize = 200;

pub(super) struct Prepared<T> {
    pub page: Arc<Page>,
    /// One for each record that is not dropped.
    pub values: Vec<Value<T>>,
    /// Holds the shard's next read back while the page waits to be taken.
    pub _queued: Queued,
}

impl<T> Prepared<T> {
    fn into_records(self) -> Vec<Record<T>> {
        let page = self.page;
        let mut records = Vec::with_capacity(self.values.len());
        let indexes = page.records.entries.iter().enumerate().filter(|(_, entry)| !entry.is_dropped);
        records.extend(indexes.zip(self.values).map(|((index, _), value)| Record { page: page.clone(), index, value }));
        records
    }
}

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
    handle: FetcherHandle,
    pages: Mutex<mpsc::UnboundedReceiver<Prepared<T>>>,
}

impl<T: Send + Sync + 'static> Fetcher<T> {
    pub(super) fn new(handle: FetcherHandle, pages: mpsc::UnboundedReceiver<Prepared<T>>) -> Self {
        Self { handle, pages: Mutex::new(pages) }
    }

    fn shared(&self) -> &Shared {
        &self.handle.shared
    }

    /// A handle that outlives the fetcher.
    pub fn handle(&self) -> FetcherHandle {
        self.handle.clone()
    }

    /// Waits for records or an event. It is safe to cancel.
    ///
    /// After a shutdown or an error, the next call stores the last snapshot: acknowledge what is done before it.
    /// The last events follow, and then none, or the first error.
    pub async fn next(&self) -> Result<Option<Fetched<T>>> {
        let control = &self.shared().control;
        let records = async {
            control.until(|control| (!control.is_held).then_some(())).await;
            self.next_page().await.into_records()
        };
        tokio::select! {
            biased;
            () = control.until(|control| (control.phase > Phase::Running).then_some(())) => {}
            event = control.until(|control| control.events.pop_front()) => return Ok(Some(Fetched::Event(event))),
            records = records => match records.iter().find_map(Item::fault) {
                Some(fault) => self.shared().fail(Error::new(ErrorKind::Hook, fault)),
                None => return Ok(Some(Fetched::Records(records))),
            },
        }
        self.shared().advance_to(Phase::Closing);
        match self.next_event().await {
            Some(event) => Ok(Some(Fetched::Event(event))),
            None => self.handle.join().await.map(|()| None),
        }
    }

    /// Settles records, in any order. Only this moves positions and watermarks, and frees the byte budget.
    pub fn acknowledge(&self, records: &[Record<T>]) {
        for of_page in records.chunk_by(|left, right| Arc::ptr_eq(&left.page, &right.page)) {
            self.shared().settle(&of_page[0].page, of_page.iter().map(|record| record.index));
        }
    }

    async fn next_page(&self) -> Prepared<T> {
        match self.pages.lock().await.recv().await {
            Some(page) => page,
            None => std::future::pending().await,
        }
    }
}

impl<T> Drop for Fetcher<T> {
    fn drop(&mut self) {
        self.handle.shared.advance_to(Phase::Closing);
    }
}

impl<T> fmt::Debug for Fetcher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").field("subtask", &self.handle.shared.subtask).finish_non_exhaustive()
    }
}

fn flow_of(control: &Control) -> Result<Flow> {
    match (&control.first_error, control.phase, control.is_held) {
        (Some(error), ..) => Err(error.clone()),
        (None, Phase::Running, false) => Ok(Flow::Run),
        (None, Phase::Running, true) => Ok(Flow::Hold),
        (None, ..) => Ok(Flow::Stop),
    }
}

impl<T: Send + Sync + 'static> Source for Fetcher<T> {
    type Item = Record<T>;

    async fn emit_batch(&self, _id: BatchId) -> Result<Option<Vec<Record<T>>>> {
        Ok(Some(self.next_page().await.into_records()))
    }

    fn settled(&self, records: &[Record<T>]) {
        self.acknowledge(records);
    }

    fn stalled(&self, record: &Record<T>, failure: &Failure) {
        self.shared().stall(&record.page, record.raw().offset(), failure.on(record));
    }

    fn paused(&self, is_paused: bool) {
        self.shared().control.update(|control| control.is_paused = is_paused);
    }

    /// The byte budget is the limit.
    fn max_pending(&self) -> usize {
        usize::MAX
    }

    async fn next_event(&self) -> Option<Event> {
        let next = |control: &mut Control| {
            control.events.pop_front().map(Some).or((control.phase == Phase::Closed).then_some(None))
        };
        self.shared().control.until(next).await
    }

    async fn next_flow(&self, current: Flow) -> Result<Flow> {
        self.shared()
            .control
            .until(|control| Some(flow_of(control)).filter(|flow| !matches!(flow, Ok(same) if *same == current)))
            .await
    }

    async fn close(&self) -> Result<()> {
        self.shared().advance_to(Phase::Closing);
        self.handle.join().await
    }
}

/// The fetcher for sinks that write a shard's records in order, which need no gate for each key.
pub(crate) struct Runs {
    pub fetcher: Fetcher,
    /// About how many bytes of lines a run makes. A stop waits for the runs in flight.
    pub run_bytes: usize,
    pub workers: usize,
}

impl Source for Runs {
    type Item = Run;

    async fn emit_batch(&self, _id: BatchId) -> Result<Option<Vec<Run>>> {
        let Prepared { page, .. } = self.fetcher.next_page().await;
        let mut runs = Vec::new();
        let mut start = 0;
        let mut bytes = 0;
        for (index, entry) in page.records.entries.iter().enumerate() {
            bytes += LINE_BYTES + page.records.data(entry).len();
            if bytes >= self.run_bytes || index + 1 == page.records.len() {
                runs.push(Run { page: page.clone(), range: start..index + 1 });
                start = index + 1;
                bytes = 0;
            }
        }
        Ok(Some(runs))
    }

    fn settled(&self, runs: &[Run]) {
        runs.iter().for_each(|run| self.fetcher.shared().settle(&run.page, run.range.clone()));
    }

    fn paused(&self, is_paused: bool) {
        self.fetcher.paused(is_paused);
    }

    fn max_pending(&self) -> usize {
        self.workers + 1
    }

    async fn next_event(&self) -> Option<Event> {
        self.fetcher.next_event().await
    }

    async fn next_flow(&self, current: Flow) -> Result<Flow> {
        self.fetcher.next_flow(current).await
    }

    async fn close(&self) -> Result<()> {
        self.fetcher.close().await
    }
}
