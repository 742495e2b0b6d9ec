//! A transactional sink as one process sees it, with commits that are lost, land late, or are undone by a restore.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardmux::sink::{Commit, Failure, Move, Transaction, TransactionalOptions, TransactionalSink};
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
    pub fn at_random() -> Self {
        let options = TransactionalOptions {
            commit_interval: ms([0, 200, 3000][fastrand::usize(..3)]),
            max_records: [3, 10_000][fastrand::usize(..2)],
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

pub struct Connection(pub Wiring);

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
        let mut rows = rows_of(transaction);
        power.pass(50).await;
        if rows.iter().any(|row| world.poison.lock().contains(&row.pair)) {
            return Err(Failure::reject("poison"));
        }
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
        if world.chance(4) { Err(Failure::outage("the connection broke before the answer")) } else { Ok(outcome) }
    }
}
