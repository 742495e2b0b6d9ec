//! A sink's way back to the ledger of one shard.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ledger::AckToken;
use super::state::{ShardState, SinkError};
use super::table::ShardTable;
use crate::fetcher::control::Control;
use crate::record::{Position, Shard, ShardSession};
use crate::state::StateStore;
use crate::util::time::LogicalTime;
use crate::util::{Error, Result};

/// Tells the sessions of a process apart. A shard that is opened again gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(LogicalTime);

impl SessionId {
    pub(crate) fn of(session: &ShardSession) -> Self {
        Self(session.opened)
    }
}

/// One open shard, as a [`ShardSink`](crate::sink::ShardSink) sees it. Once the shard is closed, its methods do nothing.
#[derive(Clone, Debug)]
pub struct ShardHandle {
    pub(crate) session: Arc<ShardSession>,
    pub(crate) table: Arc<ShardTable>,
    pub(crate) control: Control,
    pub(crate) stream_arn: Option<Arc<str>>,
    pub(crate) stream_created: Option<i64>,
}

impl ShardHandle {
    /// The shard, with its stream and parents.
    pub fn shard(&self) -> &Shard {
        &self.session.shard
    }

    /// None for a stream of your own that gives none.
    pub fn stream_arn(&self) -> Option<&str> {
        self.stream_arn.as_deref()
    }

    /// When the stream was created, in epoch milliseconds.
    pub fn stream_created(&self) -> Option<i64> {
        self.stream_created
    }

    /// The generation of the shard's stream. A reset or an import begins a new one.
    pub fn generation(&self) -> u64 {
        self.session.generation
    }

    /// Names this period of reading the shard.
    pub fn session_id(&self) -> SessionId {
        SessionId::of(&self.session)
    }

    /// Settles all records up to `token`, so that the position passes them. Call it only once they are safe.
    pub fn ack_through(&self, token: &AckToken) {
        self.table.settle(&self.session, |ledger, watermark| ledger.ack_through(token, watermark));
    }

    /// The last record up to which all are settled.
    pub fn position(&self) -> Option<Position> {
        self.read(|state| state.ledger.checkpoint().position()).flatten()
    }

    /// How far the last read was behind the shard's newest record.
    pub fn read_lag(&self) -> Duration {
        self.read(|state| state.read_lag).flatten().unwrap_or_default()
    }

    /// False once another process is known to have the shard. Nothing that is acknowledged then is stored.
    pub fn is_owned(&self) -> bool {
        self.read(|state| !state.is_revoked) == Some(true)
    }

    /// Asks the job's store whether the shard is still ours. If so, all that was fetched arrived before any takeover.
    pub async fn confirm_ownership(&self, store: &StateStore) -> Result<bool> {
        let Some(owner) = self.table.owner(&self.session) else { return Ok(false) };
        store.is_held_by(owner.subtask.index, &owner.writer, owner.stored_id.load(Relaxed)).await
    }

    /// Whether records may be sent now. The driver asks before each call, so only a sink that waits long needs it.
    pub fn may_deliver(&self) -> bool {
        self.control.may_deliver(&self.session)
    }

    /// Tells `status` why the sink cannot settle what it has accepted. None says that it can again.
    pub fn set_error(&self, error: Option<&Error>) {
        self.update(|state| match error {
            Some(error) => {
                state.sink_error = Some(SinkError { message: format!("sink failing: {error}"), ends_at: None });
            }
            None => {
                state.sink_error.take_if(|sink_error| sink_error.ends_at.is_none());
            }
        });
    }

    /// For a sink that has lost what it accepted. Its state for the shard is dropped without a close, and after a wait
    /// that grows the shard is opened again at its position.
    pub fn rewind(&self, cause: &str) {
        tracing::warn!("{}: {cause}; it starts again from its position", self.session.shard.key);
        self.table.rewind(&self.session, format!("sink failing: {cause}"));
    }

    /// Stops the job with this error, from outside a call of the sink.
    pub fn stop_job(&self, error: Error) {
        self.control.fail(error);
    }

    pub(crate) fn read<R>(&self, look: impl FnOnce(&ShardState) -> R) -> Option<R> {
        self.table.read(&self.session, look)
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut ShardState)) {
        self.table.update(&self.session, change);
    }

    /// Frees the memory of the records before `next_offset`, which the sink now has.
    pub(crate) fn accept_until(&self, next_offset: u64) {
        self.table.settle(&self.session, |ledger, watermark| ledger.accept_until(next_offset, watermark));
        self.update(|state| state.note_accepted_until(next_offset));
    }

    /// Settles what a commit has stored. No snapshot can see the one change without the other.
    pub(crate) fn note_committed(&self, end: Option<&AckToken>, digest: Arc<str>) {
        self.table.settle(&self.session, |ledger, watermark| {
            ledger.note_committed(digest);
            end.map_or(0, |end| ledger.ack_through(end, watermark))
        });
        self.clear_failure();
    }

    /// Tells `status` of a failed call, until [`clear_failure`](Self::clear_failure) or the next accepted record.
    pub(crate) fn note_failure(&self, message: String) {
        self.update(|state| state.sink_error = Some(SinkError { message, ends_at: Some(0) }));
    }

    pub(crate) fn clear_failure(&self) {
        self.update(|state| state.note_accepted_until(state.ledger.checkpoint().next_offset));
    }
}

impl fmt::Display for ShardHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.session.shard.key.fmt(f)
    }
}
