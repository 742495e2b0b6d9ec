//! The trait for sinks that take each shard in order.

use super::progress::JobProgress;
use super::slice::Slice;
use crate::dmux::Failure;
use crate::fetcher::ShardHandle;
use crate::record::Event;
use crate::util::Result;

/// Takes each shard's records in order, and settles them when it says so.
///
/// Each open shard has a task of its own, which calls `open`, any number of `write`s and `flush`es, and `close`, one at a
/// time. Up to `dmux.size` shards are in a call at once. A call that fails is made again, unless its failure is fatal.
///
/// ```
/// use shardmux::sink::{Failure, ShardHandle, ShardSink, Slice};
///
/// struct Print;
///
/// impl ShardSink for Print {
///     type Shard = ShardHandle;
///
///     async fn open(&self, shard: ShardHandle) -> Result<ShardHandle, Failure> {
///         Ok(shard)
///     }
///
///     async fn write(&self, shard: &mut ShardHandle, slice: &Slice) -> Result<(), Failure> {
///         for record in slice.records() {
///             println!("{shard}: {}", record.sequence());
///         }
///         shard.ack_through(&slice.end());
///         Ok(())
///     }
/// }
/// ```
pub trait ShardSink: Send + Sync + 'static {
    /// What the sink keeps for each open shard.
    type Shard: Send + 'static;

    /// It is asked once.
    fn options(&self) -> ShardSinkOptions {
        ShardSinkOptions::default()
    }

    /// Keep `shard`, since records are settled through it.
    fn open(&self, shard: ShardHandle) -> impl Future<Output = Result<Self::Shard, Failure>> + Send;

    /// `Ok` *accepts* the records, which frees their memory. They are settled only by [`ShardHandle::ack_through`], now or
    /// later.
    ///
    /// After a failure the same records come again. With [`Failure::at`], those before the named one do not. If that failure
    /// is a [rejection](Failure::reject) and the job has a sideline, the named record and its key are parked.
    fn write(&self, shard: &mut Self::Shard, slice: &Slice) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Acknowledges all that was accepted, since the job waits for it: at the goal of a bounded run, for the alignment
    /// of watermarks, and before a shard ends or stops. A sink that acknowledges within `write` needs none.
    fn flush(&self, _shard: &mut Self::Shard) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// The last chance to acknowledge. A shard's children start only once this is done and all of it is settled.
    ///
    /// At a stop it is tried once, and is dropped when `drain_timeout` has passed.
    fn close(
        &self,
        _shard: &mut Self::Shard,
        _reason: CloseReason,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Takes a watermark, idle or snapshot event, as [`Sink::event`](crate::dmux::Sink::event) does.
    fn event(&self, _event: &Event) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Makes all that was acknowledged outlast a power cut, as `fsync` does. It is called before positions are stored.
    fn sync(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs beside the shards, for a sink that acts on how far the whole job has got. It is dropped when the job stops.
    fn watch(&self, _job: JobProgress) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Comes after the last snapshot, and has the last word on the job's `outcome`.
    fn finish(&self, _job: JobProgress, outcome: Result<()>) -> impl Future<Output = Result<()>> + Send {
        async { outcome }
    }
}

/// How the driver treats a [`ShardSink`].
#[derive(Clone, Copy, Debug)]
pub struct ShardSinkOptions {
    /// About how much one `write` is given, counted as JSON lines. The default is 1 MiB.
    pub slice_bytes: usize,
    /// Whether `flush` acknowledges all that was accepted, which is the default. False is for a sink whose
    /// acknowledgements are up to another program. Then nothing waits for them but a shard's children.
    pub can_flush: bool,
    /// Whether dropping a shard's state ends all that the sink does with it, as killing a child does. Only then may a
    /// handover cut a call short. The default is no.
    pub ends_calls_on_drop: bool,
}

impl Default for ShardSinkOptions {
    fn default() -> Self {
        Self { slice_bytes: 1 << 20, can_flush: true, ends_calls_on_drop: false }
    }
}

/// Why a shard is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// The shard takes no more records, and the sink has accepted its last.
    Ended,
    /// The subtask stops or is handed over. What is settled by the end of the close goes into its last snapshot.
    Stopped,
    /// Another process has taken the shard over. Nothing that is settled now will be stored.
    Revoked,
}
