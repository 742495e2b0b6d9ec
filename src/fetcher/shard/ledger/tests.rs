use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use super::*;
use crate::record::{RecordBuffer, Shard, ShardSession};
use crate::testing::for_seeds;
use crate::util::time::LogicalTime;

const COST: MemoryCost = MemoryCost::BY_KEY;

/// Counts its bytes in `held` while it exists.
#[derive(Debug)]
struct Counted {
    bytes: usize,
    held: Rc<Cell<usize>>,
}

impl Memory for Counted {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn shrink(&mut self, bytes: usize) {
        self.held.update(|held| held - self.bytes + bytes);
        self.bytes = bytes;
    }

    fn split_off(&mut self, bytes: usize) -> Self {
        self.bytes -= bytes;
        Self { bytes, held: self.held.clone() }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

/// A ledger beside the plain set of offsets that are settled. The record at offset N has sequence and watermark N.
struct Books {
    ledger: Ledger<Counted>,
    session: Arc<ShardSession>,
    held: Rc<Cell<usize>>,
    settled: BTreeSet<u64>,
}

impl Books {
    fn new() -> Self {
        let session = Arc::new(ShardSession::new(Shard::new("orders", "one"), 0, LogicalTime::default()));
        let ledger = Ledger::new(Checkpoint::unread(&session.shard.key));
        Self { ledger, session, held: Rc::default(), settled: BTreeSet::new() }
    }

    fn fetch(&mut self, length: u64, mut is_dropped: impl FnMut() -> bool) -> Arc<Page> {
        let first_offset = self.ledger.next_offset();
        let mut records = RecordBuffer::default();
        for offset in first_offset..first_offset + length {
            let entry = records.push(&offset.to_string(), Some("key"), &[offset as u8; 300], offset as i64);
            entry.watermark = Some(offset as i64);
            entry.is_dropped = is_dropped();
            self.settled.extend(entry.is_dropped.then_some(offset));
        }
        let bytes = COST.page(&records);
        let page = Arc::new(Page { session: self.session.clone(), first_offset, records });
        self.held.update(|held| held + bytes);
        self.ledger.fetched(page.clone(), Counted { bytes, held: self.held.clone() });
        page
    }

    fn first_unsettled(&self) -> u64 {
        (0..).find(|offset| !self.settled.contains(offset)).unwrap()
    }

    fn stored_offsets(&self) -> BTreeSet<u64> {
        let checkpoint = self.ledger.checkpoint();
        let last = checkpoint.next_offset.checked_sub(1);
        assert_eq!(checkpoint.sequence.as_ref().map(ToString::to_string), last.map(|last| last.to_string()));
        assert_eq!(checkpoint.watermark, last.map(|last| last as i64));
        assert_eq!(checkpoint.watermark, self.ledger.watermark());
        assert!(checkpoint.through <= Some(self.first_unsettled() as i64));
        (0..checkpoint.next_offset).chain(checkpoint.settled.within(0..u64::MAX).flatten()).collect()
    }
}

#[test]
fn a_checkpoint_names_exactly_the_settled_records_through_any_acks_and_repacking() {
    let mut repacks = 0;
    for_seeds(200, |random| {
        let mut books = Books::new();
        let mut pages = Vec::new();
        for step in 0.. {
            pages.retain(|page: &Arc<Page>| page.offsets().any(|offset| !books.settled.contains(&offset)));
            if step < 60 && (pages.is_empty() || random.u8(..4) == 0) {
                pages.push(books.fetch(random.u64(1..30), || random.u8(..8) == 0));
            } else if pages.is_empty() {
                break;
            } else if random.bool() {
                let page = &pages[random.usize(..pages.len())];
                let indexes: Vec<_> = (0..page.records.len()).filter(|_| random.bool()).collect();
                books.settled.extend(indexes.iter().map(|index| page.record(*index).offset()));
                books.ledger.settle(page, indexes.into_iter(), None);
            } else {
                let page = pages.swap_remove(random.usize(..pages.len()));
                let unsettled: Vec<_> = page.offsets().filter(|offset| !books.settled.contains(offset)).collect();
                assert!(books.ledger.repack(&page, unsettled.len() - 1, COST).is_none());
                let held_before = books.held.get();
                match books.ledger.repack(&page, unsettled.len(), COST) {
                    None => pages.push(page),
                    Some(copies) => {
                        let records = copies.iter().flat_map(|copy| (0..copy.records.len()).map(|at| copy.record(at)));
                        assert!(records.clone().map(RawRecord::offset).eq(unsettled));
                        assert!(records.clone().all(|record| record.data() == [record.offset() as u8; 300]));
                        assert!(books.held.get() < held_before);
                        repacks += 1;
                        pages.extend(copies);
                    }
                }
            }
            assert_eq!(books.stored_offsets(), books.settled);
            assert_eq!(books.ledger.checkpoint().next_offset, books.first_unsettled());
        }
        assert!(books.ledger.is_empty() && books.held.get() == 0);
    });
    assert!(repacks > 200, "repacking was tried {repacks} times");
}

#[test]
fn taking_frees_memory_and_only_settling_moves_the_position() {
    for_seeds(300, |random| {
        let mut books = Books::new();
        let mut marks = Vec::new();
        let mut accepted = 0;
        for _ in 0..60 {
            match random.u8(..3) {
                0 => {
                    let page = books.fetch(random.u64(1..6), || random.u8(..5) == 0);
                    marks.extend((0..page.records.len()).map(|index| AckToken::after(page.record(index))));
                }
                1 => {
                    accepted = random.usize(accepted..=marks.len());
                    books.ledger.accept_until(accepted as u64, None);
                }
                _ if accepted > 0 => {
                    let last = random.usize(..accepted);
                    books.ledger.ack_through(&marks[last], None);
                    books.settled.extend(0..=last as u64);
                    assert!(books.ledger.checkpoint().next_offset > last as u64);
                }
                _ => {}
            }
            assert!(books.stored_offsets().is_subset(&books.settled));
            assert!(accepted < marks.len() || books.held.get() == 0);
        }
        books.ledger.is_fetched_to_end = true;
        books.ledger.accept_until(marks.len() as u64, None);
        assert_eq!(books.ledger.is_ended(), books.settled.len() == marks.len());
        if let Some(last) = marks.last() {
            books.ledger.ack_through(last, None);
        }
        assert!(books.ledger.is_ended());
    });
}
