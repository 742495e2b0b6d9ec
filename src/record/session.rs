//! The session of a shard in this process: from when a subtask opens it until it ends, is revoked or stops.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::shard::Shard;
use crate::util::time::LogicalTime;

/// One period of reading a shard. A shard that is given up and opened again has a new session.
#[derive(Debug)]
pub(crate) struct ShardSession {
    pub shard: Shard,
    /// The generation of the shard's stream.
    pub generation: u64,
    /// The epoch of its [`Decoding`](super::Decoding). Subsequences compare only within one.
    pub epoch: u64,
    /// When reading began. No two sessions have the same, so it also names this one.
    pub opened: LogicalTime,
    is_cancelled: AtomicBool,
}

impl ShardSession {
    pub fn new(shard: Shard, generation: u64, opened: LogicalTime) -> Self {
        Self { shard, generation, epoch: 0, opened, is_cancelled: AtomicBool::new(false) }
    }

    pub fn in_epoch(self, epoch: u64) -> Self {
        Self { epoch, ..self }
    }

    /// From now on none of its records may start on the way to the sink.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(SeqCst)
    }
}
