//! When the reader of a table's shard has caught up. The service reports no lag, and empty pages can precede records.

use std::time::Duration;

use crate::util::time;

pub(super) const RETENTION: Duration = Duration::from_hours(24);
/// A record this young lies next to the shard's tip.
const NEAR_TIP: Duration = Duration::from_mins(1);
/// The empty pages in a row that count as caught up, next to the tip and anywhere else.
const EMPTY_PAGES_NEAR_TIP: u32 = 10;
const EMPTY_PAGES_ELSEWHERE: u32 = 150;

#[derive(Clone, Debug, Default)]
pub(super) struct TipFinder {
    /// A closed shard has an end, and no tip.
    is_closed: bool,
    empty_pages: u32,
    last_arrival: Option<i64>,
    is_near: bool,
    was_reached: bool,
}

impl TipFinder {
    pub fn new(is_closed: bool) -> Self {
        Self { is_closed, ..Self::default() }
    }

    /// A new iterator has to cross the same empty pages again.
    pub fn rewind(&mut self) {
        self.empty_pages = 0;
        self.is_near = false;
    }

    /// Takes a page with the arrival of its last record, and gives the lag. Zero means caught up.
    pub fn note_page(&mut self, newest: Option<i64>, now: i64) -> Duration {
        match newest {
            Some(arrival) => {
                self.empty_pages = 0;
                self.last_arrival = newest;
                self.is_near = time::between(arrival, now) < NEAR_TIP;
            }
            None => self.empty_pages = self.empty_pages.saturating_add(1),
        }
        self.is_near |= self.empty_pages >= EMPTY_PAGES_ELSEWHERE;
        if self.is_near && self.empty_pages >= EMPTY_PAGES_NEAR_TIP && !self.is_closed {
            self.was_reached = true;
            return Duration::ZERO;
        }
        self.last_arrival.map_or(RETENTION, |last| time::between(last, now)).clamp(Duration::from_millis(1), RETENTION)
    }

    pub fn is_crossing_gap(&self) -> bool {
        self.empty_pages > 0 && !self.is_near
    }

    pub fn was_reached(&self) -> bool {
        self.was_reached
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_many_empty_pages_to_be_caught_up_unless_a_fresh_record_came() {
        let now = 1_800_000_000_000;
        let pages_needed = |tip: &mut TipFinder| (1..1000).find(|_| tip.note_page(None, now).is_zero());
        let mut tip = TipFinder::new(false);
        assert_eq!(pages_needed(&mut tip), Some(150));
        tip.note_page(Some(now - 1000), now);
        assert_eq!(pages_needed(&mut tip), Some(10));
        tip.note_page(Some(now - 3_600_000), now);
        assert_eq!(pages_needed(&mut tip), Some(150));
        tip.rewind();
        assert_eq!(pages_needed(&mut tip), Some(150));
        assert_eq!(pages_needed(&mut TipFinder::new(true)), None);
    }
}
