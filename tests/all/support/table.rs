//! A destination in memory that stores rows and positions in one commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shardmux::RawRecord;
use shardmux::sink::{Commit, Failure, Move, Transaction, TransactionalSink};

use super::orders::{Pair, number};

/// All that a backup of the table holds.
#[derive(Clone, Default)]
pub struct TableContents {
    pub rows: Vec<Row>,
    pub positions: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub generation: u64,
    pub pair: Pair,
}

pub fn rows_of<'a>(records: impl Iterator<Item = RawRecord<'a>>) -> Vec<Row> {
    let rows = records.map(|record| Row {
        generation: record.generation(),
        pair: (record.key().unwrap().into(), number(record.data())),
    });
    rows.collect()
}

impl TableContents {
    pub fn allows(&self, step: &Move) -> bool {
        self.positions.get(&step.key) == step.from.as_ref()
    }

    pub fn apply(&mut self, moves: &[Move]) {
        self.positions.extend(moves.iter().map(|step| (step.key.clone(), step.to.clone())));
    }
}

/// Sees each commit's rows before they are stored.
type Answer = Box<dyn FnMut(&[Row]) -> Result<(), Failure> + Send>;

#[derive(Default)]
pub struct TableState {
    pub contents: TableContents,
    pub is_down: bool,
    pub before_commit: Option<Answer>,
    /// So many commits land, and then report a failure.
    pub answers_to_lose: usize,
    pub commits: usize,
}

#[derive(Clone, Default)]
pub struct MemoryTable(pub Arc<Mutex<TableState>>);

impl MemoryTable {
    pub fn pairs(&self) -> Vec<Pair> {
        self.0.lock().contents.rows.iter().map(|row| row.pair.clone()).collect()
    }

    pub fn backup(&self) -> TableContents {
        self.0.lock().contents.clone()
    }

    pub fn restore(&self, backup: TableContents) {
        self.0.lock().contents = backup;
    }

    pub async fn until_rows(&self, count: usize) {
        super::until(&format!("{count} rows"), || self.0.lock().contents.rows.len() >= count).await;
    }
}

impl TransactionalSink for MemoryTable {
    async fn positions(&self) -> Result<BTreeMap<String, String>, Failure> {
        let table = self.0.lock();
        if table.is_down { Err(Failure::outage("the table is down")) } else { Ok(table.contents.positions.clone()) }
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Commit, Failure> {
        let table = &mut *self.0.lock();
        if table.is_down {
            return Err(Failure::outage("the table is down"));
        }
        if !transaction.moves().iter().all(|step| table.contents.allows(step)) {
            return Ok(Commit::Conflict);
        }
        let rows = rows_of(transaction.records());
        if let Some(answer) = &mut table.before_commit {
            answer(&rows)?;
        }
        table.contents.apply(transaction.moves());
        table.contents.positions.retain(|key, _| !transaction.obsolete_keys().contains(key));
        table.contents.rows.extend(rows);
        table.commits += 1;
        if table.answers_to_lose > 0 {
            table.answers_to_lose -= 1;
            return Err(Failure::outage("the answer was lost"));
        }
        Ok(Commit::Done)
    }
}
