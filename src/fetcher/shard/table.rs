//! The shards that the process is reading. Their tasks, the consumer and the coordinators all meet here.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;

use super::feed::ShardMessage;
use super::ledger::Ledger;
use super::state::{ShardState, SinkWait};
use crate::fetcher::subtask::handle::{Message, SubtaskHandle};
use crate::memory::{MemoryCost, Reservation};
use crate::record::{Record, ShardSession};
use crate::util::time::LogicalTime;

#[derive(Debug)]
struct Row {
    session: Arc<ShardSession>,
    state: ShardState,
    owner: Arc<SubtaskHandle>,
}

/// Invariant: rows are found by session, not by shard. So a late acknowledgement from a session that is over finds no row, and
/// cannot move the position of the next.
#[derive(Debug, Default)]
pub(crate) struct ShardTable {
    rows: DashMap<LogicalTime, Row, foldhash::fast::RandomState>,
    /// The records that were settled at or before their subtask's watermark.
    pub late_records: AtomicU64,
}

impl ShardTable {
    pub(crate) fn insert(&self, session: &Arc<ShardSession>, state: ShardState, owner: Arc<SubtaskHandle>) {
        self.rows.insert(session.opened, Row { session: session.clone(), state, owner });
    }

    pub(crate) fn remove(&self, session: &ShardSession) -> Option<ShardState> {
        self.rows.remove(&session.opened).map(|(_, row)| row.state)
    }

    pub(crate) fn read<R>(&self, session: &ShardSession, look: impl FnOnce(&ShardState) -> R) -> Option<R> {
        self.rows.get(&session.opened).map(|row| look(&row.state))
    }

    pub(crate) fn owner(&self, session: &ShardSession) -> Option<Arc<SubtaskHandle>> {
        self.rows.get(&session.opened).map(|row| row.owner.clone())
    }

    pub(crate) fn update<R>(&self, session: &ShardSession, change: impl FnOnce(&mut ShardState) -> R) -> Option<R> {
        self.update_row(session, |row| change(&mut row.state))
    }

    /// Tells the shard's coordinator if the change reaches a milestone, and its sink if reading now waits for it.
    fn update_row<R>(&self, session: &ShardSession, change: impl FnOnce(&mut Row) -> R) -> Option<R> {
        let mut row = self.rows.get_mut(&session.opened)?;
        let milestone_before = row.state.milestone();
        let wait_before = row.state.wait_for_sink();
        let result = change(&mut row);
        row.state.watch_position();
        if let Some(milestone) = row.state.milestone()
            && Some(milestone) != milestone_before
        {
            row.owner.send(Message::Reached(row.session.clone(), milestone));
        }
        match row.state.wait_for_sink() {
            wait if wait == wait_before => {}
            Some(SinkWait::Acknowledgement) => row.state.send(ShardMessage::Flush),
            Some(SinkWait::Memory) => row.state.send(ShardMessage::MemoryFull),
            None => {}
        }
        Some(result)
    }

    pub(crate) fn rewind(&self, session: &Arc<ShardSession>, message: String) {
        session.cancel();
        self.update_row(session, |row| {
            row.state.is_fetched_to_goal = false;
            row.owner.send(Message::Rewind(session.clone(), message));
        });
    }

    /// Runs one of the ledger's ways to settle, which takes the subtask's watermark and counts the late records.
    pub(crate) fn settle(
        &self,
        session: &ShardSession,
        settle: impl FnOnce(&mut Ledger<Reservation>, Option<i64>) -> u64,
    ) {
        let late = self.update_row(session, |row| {
            let watermark = *row.owner.watermark.lock();
            settle(&mut row.state.ledger, watermark)
        });
        if let Some(late @ 1..) = late {
            self.late_records.fetch_add(late, Relaxed);
        }
    }

    pub(crate) fn settle_records<T>(&self, records: &[Record<T>]) {
        for of_page in records.chunk_by(shares_page) {
            let page = &of_page[0].page;
            let indexes = of_page.iter().map(|record| record.index);
            self.settle(&page.session, |ledger, watermark| ledger.settle(page, indexes, watermark));
        }
    }

    /// Swaps records that are all that is left of their page for copies, so that a few stuck ones hold little memory.
    pub(crate) fn repack<T>(&self, records: &mut [Record<T>], memory_cost: MemoryCost) {
        for of_page in records.chunk_by_mut(shares_page) {
            let page = of_page[0].page.clone();
            let copies = self.update(&page.session, |state| state.ledger.repack(&page, of_page.len(), memory_cost));
            let places = copies
                .iter()
                .flatten()
                .flatten()
                .flat_map(|copy| (0..copy.records.len()).map(move |index| (copy, index)));
            for (record, (copy, index)) in of_page.iter_mut().zip(places) {
                record.page = copy.clone();
                record.index = index;
            }
        }
    }
}

fn shares_page<T>(left: &Record<T>, right: &Record<T>) -> bool {
    Arc::ptr_eq(&left.page, &right.page)
}
