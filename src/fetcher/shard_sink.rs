//! Sinks that take one shard's records in order, see the shard open and close, and settle when they are ready.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;

use super::control::Control;
use crate::dmux::Failure;
use crate::fetcher::shard::ledger::AckToken;
use crate::fetcher::shard::state::{ShardState, SinkError};
use crate::fetcher::shard::table::ShardTable;
use crate::record::{CloseReason, Event, Page, Position, RawRecord, Shard, ShardSession};
use crate::state::StateStore;
use crate::util::{Error, Result};

/// Each worker has its own clone. The calls for one shard come one at a time: `open`, any `take`s, then `close`.
///
/// A call that fails is made again, unless the failure is fatal.
pub(crate) trait ShardSink: Clone + Send + Sync + 'static {
    /// What the sink keeps for each open shard.
    type Shard: Send + 'static;

    /// Whether one shard can be stuck while the others go on. Then each reads only a little ahead of its own sink.
    const HAS_INDEPENDENT_SHARDS: bool = false;

    /// Whether dropping a shard ends all that the sink does with it, as killing a child does. Only then may a handover
    /// cut a call short.
    const ENDS_CALLS_ON_DROP: bool = false;

    /// About how much one `take` is given, counted as lines. A stop waits for the calls in flight.
    fn slice_bytes(&self) -> usize;

    fn open(&mut self, shard: OpenShard) -> impl Future<Output = Result<Self::Shard, Failure>> + Send;

    /// `Ok` frees the records' memory. They are settled only by [`OpenShard::ack_through`], now or later.
    fn take(&mut self, shard: &mut Self::Shard, slice: &Slice) -> impl Future<Output = Result<(), Failure>> + Send;

    /// The last chance to settle. A shard ends, and its children start, only once all of it is settled and this is done.
    ///
    /// At a stop it is dropped once `drain_timeout` has passed, so it needs no time limit of its own.
    fn close(
        &mut self,
        _shard: &mut Self::Shard,
        _why: CloseReason,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// As [`Sink::event`](crate::dmux::Sink::event).
    fn event(&mut self, _event: &Event) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Makes all that is settled outlast a power cut. It is called before positions are stored.
    fn make_durable(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// A sink's way back to the ledger of one shard.
#[derive(Clone, Debug)]
pub(crate) struct OpenShard {
    pub session: Arc<ShardSession>,
    pub(super) table: Arc<ShardTable>,
    pub(super) control: Control,
}

impl OpenShard {
    /// Lets the position pass all up to `token`. After the shard's session it does nothing.
    pub fn ack_through(&self, token: &AckToken) {
        self.table.settle(&self.session, |ledger, watermark| ledger.ack_through(token, watermark));
    }

    /// False once nothing that is settled can be stored any more.
    pub fn is_owned(&self) -> bool {
        self.table.read(&self.session, |state| !state.is_revoked) == Some(true)
    }

    /// Asks the store whether the shard is still ours. If so, all that was fetched arrived before any takeover.
    pub async fn confirm_ownership(&self, store: &StateStore) -> Result<bool> {
        let Some(owner) = self.table.owner(&self.session) else { return Ok(false) };
        store.is_held_by(owner.subtask.index, &owner.writer, owner.stored_id.load(Relaxed)).await
    }

    /// As [`Control::may_deliver`].
    pub fn may_deliver(&self) -> bool {
        self.control.may_deliver(&self.session)
    }

    /// The last record up to which all are settled.
    pub fn position(&self) -> Option<Position> {
        self.table.read(&self.session, |state| state.ledger.checkpoint().position()).flatten()
    }

    /// How far the last read was behind the shard's newest record.
    pub fn read_lag(&self) -> Duration {
        self.table.read(&self.session, |state| state.read_lag).flatten().unwrap_or_default()
    }

    /// For a sink that can settle whenever it is asked to, by [`waits_for_settling`](Self::waits_for_settling).
    pub fn hold_to_settling(&self) {
        self.table.update(&self.session, |state| state.is_held_to_settling = true);
    }

    /// Whether no record will come until those that the sink has taken are settled.
    pub fn waits_for_settling(&self) -> bool {
        self.table.read(&self.session, ShardState::waits_for_settling) == Some(true)
    }

    /// Tells status why the sink cannot settle what it has taken, or that it can again.
    pub fn set_error(&self, error: Option<&Error>) {
        self.table.update(&self.session, |state| match error {
            Some(error) => {
                state.sink_error = Some(SinkError { message: format!("sink failing: {error}"), ends_at: None })
            }
            None => drop(state.sink_error.take_if(|sink_error| sink_error.ends_at.is_none())),
        });
    }

    /// Ends this session, since the sink has lost what it took. The next opens at the position, after a wait that grows.
    pub fn rewind(&self, cause: &str) {
        tracing::warn!("{}: {cause}; it starts again from its position", self.session.shard.key);
        self.table.rewind(&self.session, format!("sink failing: {cause}"));
    }
}

/// Neighbouring records of one page.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub(super) page: Arc<Page>,
    pub(super) indexes: Range<usize>,
    /// The records that the sideline has, in ascending order.
    pub(super) parked: Vec<usize>,
}

impl Slice {
    pub fn shard(&self) -> &Shard {
        &self.page.session.shard
    }

    pub fn page(&self) -> &Arc<Page> {
        &self.page
    }

    /// The records to deliver. There may be none.
    pub fn records(&self) -> impl Iterator<Item = RawRecord<'_>> {
        let records = self.indexes.clone().map(|index| self.page.record(index));
        records.filter(|record| !record.entry().is_dropped && self.parked.binary_search(&record.index).is_err())
    }

    /// Settling through it settles the whole slice.
    pub fn end(&self) -> AckToken {
        AckToken::after(self.page.record(self.indexes.end - 1))
    }
}

/// What a coordinator needs of a connected [`ShardSink`].
#[async_trait]
pub(super) trait ShardOutlet: Send + Sync {
    async fn make_durable(&self) -> Result<()>;

    /// Closes the shard of a cancelled session, once its call in flight has ended. It fails with `DrainTimeout` if that
    /// leaves records unsettled.
    async fn stop(&self, session: &ShardSession, is_handover: bool) -> Result<()>;

    /// Closes a shard that another process has. A call for it that still runs is cancelled.
    async fn revoke(&self, session: &ShardSession) -> Result<()>;

    /// Drops what the sink keeps for a session that the sink itself has ended.
    fn forget(&self, session: &ShardSession);
}
