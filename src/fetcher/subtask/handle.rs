//! What others see of one running subtask, and what they can ask of its coordinator.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::watermarks::Alignment;
use crate::fetcher::shard::state::{Milestone, ShardReport};
use crate::record::{ShardSession, Snapshot, Subtask};
use crate::util::{Error, ErrorKind, Result, Watched, time};

/// A shard takes 1,000 records or 1 MB a second, so a record weighs as much as this many bytes.
pub(crate) const RECORD_WEIGHT: u64 = 1000;

pub(crate) type SnapshotReply = oneshot::Sender<Result<Arc<Snapshot>>>;

#[derive(Debug)]
pub(crate) enum Message {
    Snapshot(SnapshotReply),
    Report(oneshot::Sender<Vec<ShardReport>>),
    Reached(Arc<ShardSession>, Milestone),
    /// The store has a newer generation.
    Reset,
    /// The sink has lost what it had accepted and not settled, for this reason.
    Rewind(Arc<ShardSession>, String),
}

#[derive(Debug)]
pub(crate) struct SubtaskHandle {
    pub subtask: Subtask,
    pub generation: u64,
    /// The name under which it writes its snapshots, and the id of the last that was stored.
    pub(crate) writer: String,
    pub(crate) stored_id: AtomicU64,
    /// The last one emitted.
    pub watermark: Mutex<Option<i64>>,
    /// When the last snapshot was stored.
    pub stored_at: Mutex<Instant>,
    /// The last snapshot that was begun, without its shards. It has the subtask's problems and deaths.
    pub summary: Mutex<Snapshot>,
    /// The weight of all that it has fetched.
    pub fetched: AtomicU64,
    pub(crate) alignment: Watched<Alignment>,
    messages: mpsc::UnboundedSender<Message>,
}

impl SubtaskHandle {
    pub(crate) fn new(claim: &Snapshot, messages: mpsc::UnboundedSender<Message>) -> Self {
        Self {
            subtask: claim.subtask,
            generation: claim.generation,
            writer: claim.writer.clone(),
            stored_id: AtomicU64::new(claim.id),
            watermark: Mutex::new(claim.watermark),
            stored_at: Mutex::new(time::now()),
            summary: Mutex::new(Snapshot { shards: Vec::new(), ..claim.clone() }),
            fetched: AtomicU64::new(0),
            alignment: Watched::default(),
            messages,
        }
    }

    pub(crate) fn send(&self, message: Message) {
        self.messages.send(message).ok();
    }

    async fn ask<R>(&self, message: impl FnOnce(oneshot::Sender<R>) -> Message) -> Result<R> {
        let (reply, answer) = oneshot::channel();
        self.send(message(reply));
        answer.await.map_err(|_| stopped())
    }

    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        self.ask(Message::Snapshot).await?
    }

    pub async fn reports(&self) -> Result<Vec<ShardReport>> {
        self.ask(Message::Report).await
    }
}

/// The subtasks of a process.
#[derive(Debug, Default)]
pub(crate) struct SubtaskRegistry {
    /// The process's id in a fleet. Unset with a fixed index.
    pub member: OnceLock<String>,
    /// By index.
    pub running: Mutex<BTreeMap<u32, Arc<SubtaskHandle>>>,
}

pub(crate) fn replaced_by_reset() -> Error {
    Error::new(ErrorKind::Replaced, "replaced: the state was reset or imported; start this subtask again")
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Stopped, "the fetcher has stopped")
}
