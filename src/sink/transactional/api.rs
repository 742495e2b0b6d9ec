//! What a transactional sink implements and is given.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::dmux::Failure;
use crate::record::RawRecord;
use crate::sink::slice::Slice;

/// Stores records and positions in one atomic commit, which makes delivery exactly once.
///
/// To the sink a position is only text under a key. The driver does the rest: timers, flushes, skipping what is stored,
/// lost answers, conflicts, a destination that was restored, and finding a bad row. Calls come one at a time, and each
/// needs a time limit of its own. Two jobs must not share their positions.
///
/// `examples/exact_sums.rs` is a whole sink.
pub trait TransactionalSink: Send + Sync + 'static {
    /// It is asked once.
    fn options(&self) -> TransactionalOptions {
        TransactionalOptions::default()
    }

    /// The sink's settings that decide what becomes of a record, such as a statement. Positions keep a digest of these
    /// and of the job's filter. A job whose state does not know that digest is refused.
    fn definition(&self) -> String {
        String::new()
    }

    /// For the job's metrics, from a sink that [parks](TransactionalOptions::can_park).
    fn parked(&self) -> ParkedCounts {
        ParkedCounts::default()
    }

    /// Every position that is stored, by its key. It must show every commit that has returned.
    fn positions(&self) -> impl Future<Output = Result<BTreeMap<String, String>, Failure>> + Send;

    /// Stores all records and makes all moves, or does nothing. If any key is not at its move's `from`, it does nothing
    /// and says [`Commit::Conflict`].
    ///
    /// [`Failure::reject`] says that some record is refused, and the driver then finds out which. That record holds up
    /// its own shard. Any other failure may have committed or not. After a [`Failure::timeout`] the next commits are smaller.
    fn commit(&self, transaction: &Transaction) -> impl Future<Output = Result<Commit, Failure>> + Send;

    /// For a sink that [stages](TransactionalOptions::stages): writes records where only the next commit makes them count.
    ///
    /// After a failure all that is staged is discarded and read again, so try what may heal for a while first.
    fn stage(&self, _slices: Vec<Slice>) -> impl Future<Output = Result<Staged, Failure>> + Send {
        async { Ok(Staged::HasRoom) }
    }

    /// Makes all that is staged durable. Only `commit` and `discard` follow, and a failure counts as in `stage`.
    fn prepare(&self) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Forgets what is staged. A commit without a clear answer may have landed, or may yet, so its files must stay.
    fn discard(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// Whether a sink can stage more before the next commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staged {
    /// It can.
    HasRoom,
    /// The commit should come now.
    Full,
}

/// What a sink has in its own sideline.
#[derive(Clone, Copy, Debug, Default)]
pub struct ParkedCounts {
    /// The keys that are parked now, in the whole job.
    pub keys: u64,
    /// The records that this process has parked so far.
    pub records: u64,
}

/// When the driver commits.
#[derive(Clone, Copy, Debug)]
pub struct TransactionalOptions {
    /// The longest that a record waits for others to join it. The default is 200 ms.
    pub commit_interval: Duration,
    /// The most records in one transaction. The default is 10,000.
    pub max_records: usize,
    /// A transaction takes no more records once their data has this size. The default is 16 MiB.
    pub max_bytes: usize,
    /// Whether the sink heeds [`Transaction::refusal`], which `dmux.sideline` needs. It must then also park each later record of a
    /// parked key. The default is no.
    pub can_park: bool,
    /// For commits that are too large to wait in memory. Records then go to [`stage`](TransactionalSink::stage) as they
    /// come, at most `max_records` and `max_bytes` at a time, and a transaction has only moves. The default is no.
    pub stages: bool,
}

impl Default for TransactionalOptions {
    fn default() -> Self {
        Self {
            commit_interval: Duration::from_millis(200),
            max_records: 10_000,
            max_bytes: 16 << 20,
            can_park: false,
            stages: false,
        }
    }
}

/// The records and moves of one commit.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    pub(super) slices: Vec<Slice>,
    pub(super) moves: Vec<Move>,
    pub(super) refusal: Option<String>,
    pub(super) obsolete_keys: Vec<String>,
}

impl Transaction {
    /// Those of one shard are in their order. There may be none, as when only a shard's end is stored.
    pub fn records(&self) -> impl Iterator<Item = RawRecord<'_>> {
        self.slices.iter().flat_map(Slice::records)
    }

    /// If it is set, the sink has refused the transaction's one record with these words, and is now to park it.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// In the order of their keys, so that two writers that lock them cannot deadlock. No key comes twice.
    pub fn moves(&self) -> &[Move] {
        &self.moves
    }

    /// The positions of ended shards that have expired from their stream. The sink may delete them with this commit.
    pub fn obsolete_keys(&self) -> &[String] {
        &self.obsolete_keys
    }
}

/// A compare-and-set of one shard's position. One whose `to` equals its `from` only compares.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Move {
    /// The stream's ARN, or else its name, then `/` and the shard's id.
    pub key: String,
    /// What must be stored under the key. None if nothing must be.
    pub from: Option<String>,
    /// What is stored in its place.
    pub to: String,
}

/// What a commit has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Commit {
    /// The records and the positions are stored.
    Done,
    /// Nothing is stored, since a position was not where its move begins.
    Conflict,
}
