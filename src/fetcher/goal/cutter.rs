//! Where a shard's reading stops for `source.until`.
//!
//! Arrival times are only roughly in order, so a record from before that time can lie behind one from after it. Reading
//! therefore *looks ahead* past the first record that is too late, without delivering. If it finds an earlier record,
//! it goes back and delivers all up to that one, since a position cannot leave a record out.

use crate::record::{RecordBuffer, SequenceNumber, compare_sequences};
use crate::source::ReadFrom;

/// No record lies behind one that arrived this much later than itself.
pub(crate) const ARRIVAL_DISORDER_MS: i64 = 5000;

/// What is left of a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// All of it is to be delivered.
    Nothing,
    /// Some records are held back, and reading goes on to see what lies behind them.
    LookingAhead,
    /// Some records are held back, and the shard has nothing more from before the time.
    Final,
}

#[derive(Debug)]
pub(crate) struct UntilCutter {
    until: i64,
    /// The last record that was looked at, while those after the last delivered one are held back.
    looked_through: Option<SequenceNumber>,
    /// A record from before the time that was found by looking ahead.
    deliver_through: Option<SequenceNumber>,
}

impl UntilCutter {
    pub fn new(until: i64) -> Self {
        Self { until, looked_through: None, deliver_through: None }
    }

    /// Where the next read must start, if not after the last delivered record.
    pub fn look_ahead_from(&self) -> Option<ReadFrom> {
        self.looked_through.clone().map(ReadFrom::After)
    }

    /// The next read starts after the last delivered record.
    pub fn rewind(&mut self) {
        self.looked_through = None;
    }

    /// Leaves in `read` what is to be delivered. With `is_exhausted`, no record from before the time can follow it.
    pub fn cut(&mut self, read: &mut RecordBuffer, is_exhausted: bool) -> Cut {
        let proves_end = |arrival: i64| arrival >= self.until.saturating_add(ARRIVAL_DISORDER_MS);
        let proof = read.entries.iter().position(|entry| proves_end(entry.arrival));
        let sequence_at = |index: usize| SequenceNumber::from_checked(read.sequence(&read.entries[index]));
        let is_due = |index: &usize| {
            let entry = &read.entries[*index];
            let is_before_a_find =
                |found: &SequenceNumber| compare_sequences(read.sequence(entry), found.as_str()).is_le();
            entry.arrival < self.until || self.deliver_through.as_ref().is_some_and(is_before_a_find)
        };
        let last_due = (0..proof.unwrap_or(read.len())).rfind(is_due);
        let kept = match (self.looked_through.is_some(), last_due) {
            (true, Some(found)) => {
                self.deliver_through = Some(sequence_at(found));
                self.looked_through = None;
                read.entries.clear();
                return Cut::LookingAhead;
            }
            (_, Some(last)) => last + 1,
            (_, None) => 0,
        };
        if kept < read.len() {
            self.looked_through = Some(sequence_at(read.len() - 1));
            read.entries.truncate(kept);
        }
        match self.looked_through {
            None => Cut::Nothing,
            Some(_) if proof.is_some() || is_exhausted => Cut::Final,
            Some(_) => Cut::LookingAhead,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    #[test]
    fn reading_delivers_exactly_up_to_the_last_record_from_before_the_time() {
        for_seeds(500, |random| {
            let until = random.i64(0..20_000);
            let arrivals: Vec<_> = (0..random.i64(0..60)).map(|n| n * 500 + random.i64(0..4000)).collect();
            let mut cutter = UntilCutter::new(until);
            let mut delivered = 0;
            loop {
                let start = match cutter.look_ahead_from() {
                    Some(ReadFrom::After(last)) => last.as_str().parse::<usize>().unwrap() + 1,
                    _ => delivered,
                };
                let end = arrivals.len().min(start + random.usize(1..6));
                let mut read = RecordBuffer::default();
                for (index, arrival) in arrivals.iter().enumerate().take(end).skip(start) {
                    read.push(&index.to_string(), None, b"", *arrival);
                }
                let cut = cutter.cut(&mut read, start == end);
                assert!(read.is_empty() || start == delivered, "a record was passed over");
                delivered += read.len();
                if cut == Cut::Final || (cut == Cut::Nothing && start == end) {
                    break;
                }
            }
            assert_eq!(delivered, arrivals.iter().rposition(|arrival| *arrival < until).map_or(0, |last| last + 1));
        });
    }
}
