//! The life of a shard in this process: from when a subtask opens it until it ends, is revoked or stops.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::shard::Shard;
use crate::util::time::Moment;

/// One spell of reading a shard. A shard that is given up and taken again has a new one.
#[derive(Debug)]
pub(crate) struct Life {
    pub shard: Shard,
    /// The generation of the shard's stream.
    pub generation: u64,
    /// The epoch of its [`Decoding`](super::Decoding). Subsequences compare only within one.
    pub epoch: u64,
    /// When reading began. No two lives have the same, so it also names this one.
    pub opened: Moment,
    is_withdrawn: AtomicBool,
}

impl Life {
    pub fn new(shard: Shard, generation: u64, opened: Moment) -> Self {
        Self { shard, generation, epoch: 0, opened, is_withdrawn: AtomicBool::new(false) }
    }

    pub fn in_epoch(self, epoch: u64) -> Self {
        Self { epoch, ..self }
    }

    /// From now on none of its records may start on the way to the sink.
    pub fn withdraw(&self) {
        self.is_withdrawn.store(true, SeqCst);
    }

    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(SeqCst)
    }
}

/// Why a shard's life is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Closing {
    /// The shard is closed, and the sink has taken its last record.
    Ended,
    /// Another process has taken the shard over. Nothing that is settled now will be stored.
    Revoked,
    /// The subtask stops. What is settled by the end of the close goes into its last snapshot.
    Stopped,
}
