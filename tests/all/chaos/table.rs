//! A transactional sink as one process sees it, with commits that are lost, land late, or are undone by a restore.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardmux::sink::{Commit, Failure, Move, Slice, Staged, Transaction, TransactionalOptions, TransactionalSink};
use tokio::time::sleep;

use super::faults::{Wiring, World};
use super::job::Bug;
use crate::support::ms;
use crate::support::table::{Row, TableContents, rows_of};

pub struct Table {
    options: TransactionalOptions,
    contents: Mutex<TableContents>,
    backup: Mutex<Option<TableContents>>,
}

impl Table {
    pub fn at_random(stages: bool) -> Self {
        let options = TransactionalOptions {
            commit_interval: ms([0, 200, 3000][fastrand::usize(..3)]),
            max_records: [3, 10_000][fastrand::usize(..2)],
            stages,
            ..TransactionalOptions::default()
        };
        Self { options, contents: Mutex::default(), backup: Mutex::default() }
    }

    pub fn back_up(&self) {
        *self.backup.lock() = Some(self.contents.lock().clone());
    }

    /// A reset skips the records that the table has, so a backup from before it would lose them for good.
    pub fn discard_backup(&self) {
        *self.backup.lock() = None;
    }

    pub fn restore(&self, world: &World) {
        let Some(mut backup) = self.backup.lock().take() else { return };
        let mut contents = self.contents.lock();
        if world.bug == Some(Bug::HidesARestore) {
            backup.positions = contents.positions.clone();
        }
        tracing::debug!("{} the table is restored to {:?}", world.stream.now(), backup.positions);
        world.checker.lock().restored(&backup.rows);
        *contents = backup;
    }
}

fn land(world: &World, moves: &[Move], rows: Vec<Row>) -> Commit {
    let mut contents = world.table().contents.lock();
    let is_compared = |step: &&Move| match world.bug {
        Some(Bug::ComparesNoPosition) => false,
        Some(Bug::ComparesNoParent) => step.from.as_ref() != Some(&step.to),
        _ => true,
    };
    if !moves.iter().filter(is_compared).all(|step| contents.allows(step)) {
        return Commit::Conflict;
    }
    tracing::debug!("{} commits {rows:?} with {moves:?}", world.stream.now());
    contents.apply(moves);
    for row in rows {
        world.checker.lock().committed(&row, world.stream.now());
        contents.rows.push(row);
    }
    Commit::Done
}

/// The second field has the rows that are staged.
pub struct Connection(pub Wiring, pub Mutex<Vec<Row>>);

impl TransactionalSink for Connection {
    fn options(&self) -> TransactionalOptions {
        self.0.world.table().options
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>, Failure> {
        let read = || self.0.world.table().contents.lock().positions.clone();
        self.0.request_to_sink(read).await.map_err(Failure::outage)
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Commit, Failure> {
        let Wiring { world, power, .. } = &self.0;
        let moves = transaction.moves().to_vec();
        let mut rows = rows_of(transaction.records());
        power.pass(50).await;
        if rows.iter().any(|row| world.poison.lock().contains(&row.pair)) {
            return Err(Failure::reject("poison"));
        }
        rows.extend(self.1.lock().iter().cloned());
        if world.chance(4) {
            let world = world.clone();
            let delay = ms(fastrand::u64(..8000));
            tokio::spawn(async move {
                sleep(delay).await;
                land(&world, &moves, rows);
            });
            return Err(Failure::timeout("the commit timed out, and will land later"));
        }
        if world.bug == Some(Bug::CommitsRowsApart) {
            let early = std::mem::take(&mut rows);
            self.0.request_to_sink(|| land(world, &[], early)).await.map_err(Failure::outage)?;
        }
        let outcome = self.0.request_to_sink(|| land(world, &moves, rows)).await.map_err(Failure::outage)?;
        if world.chance(4) {
            return Err(Failure::outage("the connection broke before the answer"));
        }
        if outcome == Commit::Done {
            self.1.lock().clear();
        }
        Ok(outcome)
    }

    async fn stage(&self, slices: Vec<Slice>) -> Result<Staged, Failure> {
        let rows = rows_of(slices.iter().flat_map(Slice::records));
        self.0.request_to_sink(|| self.1.lock().extend(rows)).await.map_err(Failure::outage)?;
        Ok(if self.1.lock().len() > 40 { Staged::Full } else { Staged::HasRoom })
    }

    async fn prepare(&self) -> Result<(), Failure> {
        self.0.power.pass(100).await;
        self.0.request_to_sink(|| ()).await.map_err(Failure::outage)
    }

    async fn discard(&self) {
        self.0.power.pass(20).await;
        if self.0.world.bug != Some(Bug::KeepsDiscardedRows) {
            self.1.lock().clear();
        }
    }
}
