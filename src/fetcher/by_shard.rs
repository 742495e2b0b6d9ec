//! Runs a [`ShardSink`] on the Dmux stage. Each shard is one key there, so its steps keep their order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::control::Control;
use super::diversion::Diversion;
use super::shard_sink::{OpenShard, ShardOutlet, ShardSink, Slice};
use super::source::Fetcher;
use crate::dmux::{
    BatchId, Dmux, DmuxHandle, Failure, Flow, Item, PurgeRequest, Sink, Source, SourceControl, SourceControlHandle,
    Stats,
};
use crate::fetcher::shard::feed::{FetchedPage, Queued, ShardNews};
use crate::fetcher::shard::state::SinkError;
use crate::fetcher::shard::table::ShardTable;
use crate::record::{CloseReason, Event, ShardSession};
use crate::sideline::StoreSideline;
use crate::util::time::LogicalTime;
use crate::util::{Error, ErrorKind, Result, duration};

/// What a record's line takes beside its data.
const LINE_BYTES: usize = 200;

/// One call of the sink.
struct Step {
    session: Arc<ShardSession>,
    call: Call,
    /// With the last slice of a page, where that holds the shard's next reads back.
    _queued: Option<Queued>,
}

impl Step {
    fn new(session: Arc<ShardSession>, call: Call) -> Self {
        Self { session, call, _queued: None }
    }
}

enum Call {
    Open,
    Take(Slice),
    End,
}

impl Item for Step {
    fn key(&self) -> Option<&str> {
        Some(self.session.shard.id())
    }

    fn scope(&self) -> &str {
        self.session.shard.stream()
    }
}

impl Fetcher {
    /// Starts a stage that gives each shard to `sink`. Call it before a subtask starts.
    ///
    /// A shard sink refuses no single record, so `sideline` only gets the records of keys that are parked already.
    pub(crate) fn connect_by_shard<K: ShardSink>(
        self,
        dmux: Dmux,
        sink: K,
        sideline: Option<StoreSideline>,
    ) -> Result<DmuxHandle> {
        let shards = Arc::new(OpenShards {
            sink: sink.clone(),
            open: Mutex::default(),
            table: self.process().shards.clone(),
            control: self.process().control.clone(),
            drain_timeout: dmux.drain_limit(),
        });
        self.process().shard_sink.get_or_init(|| shards.clone());
        let diversion = sideline.map(|sideline| Arc::new(Diversion::new(sideline, dmux.stats())));
        let steps = Steps {
            fetcher: self,
            slice_bytes: sink.slice_bytes(),
            slice_records: dmux.settings().largest_call(),
            stats: dmux.stats(),
            has_independent_shards: K::HAS_INDEPENDENT_SHARDS,
        };
        dmux.one_by_one().connect(steps, Worker { sink, shards, diversion })
    }
}

/// The fetcher as a source of steps.
struct Steps {
    fetcher: Fetcher,
    slice_bytes: usize,
    slice_records: usize,
    stats: Arc<Stats>,
    has_independent_shards: bool,
}

impl Steps {
    fn slices(&self, FetchedPage { page, _queued: queued, .. }: FetchedPage<()>) -> Vec<Step> {
        let mut steps = Vec::new();
        let mut start = 0;
        let mut bytes = 0;
        for (index, entry) in page.records.entries.iter().enumerate() {
            bytes += LINE_BYTES + page.records.data(entry).len();
            if bytes >= self.slice_bytes || index + 1 - start >= self.slice_records || index + 1 == page.records.len() {
                let slice = Slice { page: page.clone(), indexes: start..index + 1, parked: Vec::new() };
                steps.push(Step::new(page.session.clone(), Call::Take(slice)));
                start = index + 1;
                bytes = 0;
            }
        }
        if let Some(last) = steps.last_mut().filter(|_| self.has_independent_shards) {
            last._queued = Some(queued);
        }
        steps
    }
}

impl Source for Steps {
    type Item = Step;

    async fn emit_batch(&self, _id: BatchId) -> Result<Option<Vec<Step>>> {
        Ok(Some(match self.fetcher.feed.next().await {
            ShardNews::Opened(session) => vec![Step::new(session, Call::Open)],
            ShardNews::Page(fetched) => self.slices(fetched),
            ShardNews::Ended(session) => vec![Step::new(session, Call::End)],
        }))
    }

    /// What the stage calls settled is only *taken* here. The sink settles through its [`OpenShard`].
    fn settled(&self, steps: &[Step]) {
        let table = &self.fetcher.process().shards;
        for Step { session, call, .. } in steps {
            match call {
                Call::Open => {
                    table.update(session, |state| state.note_accepted_until(state.ledger.checkpoint().next_offset));
                }
                Call::Take(slice) => {
                    let next_offset = slice.page.first_offset + slice.indexes.end as u64;
                    table.settle(session, |ledger, watermark| ledger.accept_until(next_offset, watermark));
                    table.update(session, |state| state.note_accepted_until(next_offset));
                }
                Call::End => drop(table.update(session, |state| state.is_open_in_sink = false)),
            }
        }
    }

    fn stalled(&self, step: &Step, failure: &Failure) {
        let sink_error = SinkError { message: format!("sink failing with {failure}"), ends_at: Some(0) };
        self.fetcher.process().shards.update(&step.session, |state| state.sink_error = Some(sink_error));
    }

    fn paused(&self, is_paused: bool) {
        self.fetcher.paused(is_paused);
    }

    /// Further pages wait in the feed, where they hold their shard's next read back.
    fn max_pending(&self) -> usize {
        if self.has_independent_shards { usize::MAX } else { self.stats.size.load(Relaxed) as usize + 1 }
    }

    async fn next_event(&self) -> Option<Event> {
        self.fetcher.next_event().await
    }

    async fn next_flow(&self, current: Flow) -> Result<Flow> {
        self.fetcher.next_flow(current).await
    }

    fn source_control(&self) -> Option<SourceControlHandle<Step>> {
        Some(SourceControlHandle(Arc::new(self.fetcher.process().control.clone())))
    }

    async fn close(&self) -> Result<()> {
        self.fetcher.close().await
    }
}

#[async_trait]
impl SourceControl<Step> for Control {
    fn session_of(&self, step: &Step) -> Arc<ShardSession> {
        step.session.clone()
    }

    fn records_in(&self, step: &Step) -> usize {
        match &step.call {
            Call::Take(slice) => slice.records().count(),
            Call::Open | Call::End => 0,
        }
    }

    fn emits_slices(&self) -> bool {
        true
    }

    fn begin_stop(&self, deadline: Instant) {
        Control::begin_stop(self, deadline);
    }

    fn is_lease_expired(&self) -> bool {
        Control::is_lease_expired(self)
    }

    async fn next_purge(&self) -> PurgeRequest {
        Control::next_purge(self).await
    }
}

/// What the sink keeps for each open shard, by its session.
struct OpenShards<K: ShardSink> {
    sink: K,
    open: Mutex<BTreeMap<LogicalTime, Arc<Opened<K::Shard>>>>,
    table: Arc<ShardTable>,
    control: Control,
    drain_timeout: Duration,
}

struct Opened<S> {
    /// None once it is closed.
    state: tokio::sync::Mutex<Option<S>>,
    broken_off: CancellationToken,
}

impl<K: ShardSink> OpenShards<K> {
    async fn close(&self, shard: &Opened<K::Shard>, why: CloseReason) -> Result<()> {
        let Some(mut state) = shard.state.lock().await.take() else { return Ok(()) };
        let closed = self.sink.clone().close(&mut state, why).await;
        closed.map_err(|failure| Error::new(ErrorKind::Sink, failure))
    }

    /// A handover has no deadline of its own, since the next member would run beside a call that is still in flight.
    async fn deadline(&self, is_handover: bool) {
        tokio::select! {
            biased;
            () = self.control.stop_deadline_passed() => {}
            () = sleep(self.drain_timeout), if !is_handover || K::ENDS_CALLS_ON_DROP => {}
        }
    }
}

#[async_trait]
impl<K: ShardSink> ShardOutlet for OpenShards<K> {
    async fn make_durable(&self) -> Result<()> {
        self.sink.make_durable().await
    }

    async fn stop(&self, session: &ShardSession, is_handover: bool) -> Result<()> {
        let Some(shard) = self.open.lock().remove(&session.opened) else { return Ok(()) };
        tokio::select! {
            biased;
            closed = self.close(&shard, CloseReason::Stopped) => return closed,
            () = self.deadline(is_handover) => shard.broken_off.cancel(),
        }
        drop(shard.state.lock().await.take());
        let waited = duration::format(self.drain_timeout);
        let problem = format!("drain_timeout ({waited}) passed before the sink had finished {}", session.shard.key);
        if self.table.read(session, |state| state.ledger.is_empty()) == Some(false) {
            let problem = format!("{problem}; its unsettled records are sent again");
            return Err(Error::new(ErrorKind::DrainTimeout, problem));
        }
        tracing::warn!("{problem}; all its records are settled");
        Ok(())
    }

    async fn revoke(&self, session: &ShardSession) -> Result<()> {
        let Some(shard) = self.open.lock().remove(&session.opened) else { return Ok(()) };
        shard.broken_off.cancel();
        self.close(&shard, CloseReason::Revoked).await
    }

    fn forget(&self, session: &ShardSession) {
        self.open.lock().remove(&session.opened);
    }
}

/// The shard sink as a sink of steps.
#[derive(Clone)]
struct Worker<K: ShardSink> {
    sink: K,
    shards: Arc<OpenShards<K>>,
    diversion: Option<Arc<Diversion>>,
}

impl<K: ShardSink> Sink<Step> for Worker<K> {
    async fn consume(&mut self, Step { session, call, .. }: &Step) -> Result<(), Failure> {
        let shard = self.shards.open.lock().get(&session.opened).cloned();
        match (call, shard) {
            (Call::Open, _) => {
                let OpenShards { table, control, .. } = &*self.shards;
                let shard = OpenShard { session: session.clone(), table: table.clone(), control: control.clone() };
                let shard = self.sink.open(shard).await?;
                let mut open = self.shards.open.lock();
                if !session.is_cancelled() {
                    open.insert(
                        session.opened,
                        Arc::new(Opened { state: Some(shard).into(), broken_off: CancellationToken::new() }),
                    );
                }
            }
            (Call::Take(slice), Some(shard)) => {
                let mut slice = slice.clone();
                if let Some(diversion) = &self.diversion {
                    slice.parked = diversion.park_followers(&slice).await.map_err(Failure::fatal)?;
                }
                let take = async {
                    let mut state = shard.state.lock().await;
                    self.sink.take(state.as_mut().ok_or_else(session_is_over)?, &slice).await
                };
                shard.broken_off.run_until_cancelled(take).await.ok_or_else(session_is_over)??;
            }
            (Call::End, Some(shard)) => {
                let close = async {
                    let mut state = shard.state.lock().await;
                    self.sink.close(state.as_mut().ok_or_else(session_is_over)?, CloseReason::Ended).await?;
                    *state = None;
                    Ok(())
                };
                shard.broken_off.run_until_cancelled(close).await.ok_or_else(session_is_over)??;
                self.shards.open.lock().remove(&session.opened);
            }
            // The session ended while this step was on its way. The stage drops the step of a cancelled session when it fails.
            (_, None) if session.is_cancelled() => return Err(session_is_over()),
            (_, None) => {}
        }
        Ok(())
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        self.sink.event(event).await
    }
}

fn session_is_over() -> Failure {
    Failure::retry("a shard that is no longer read here")
}
