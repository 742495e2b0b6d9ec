//! Under which `source.decode` a shard's parts and offsets were counted.
//!
//! Each change of the steps begins an *epoch*, which is stored before any record is read under it. Every epoch moves a
//! shard's offsets on by more than any run can have sent since its last snapshot. So no offset comes to name another
//! record, however often the steps change or the job crashes.

use super::checkpoint::{Checkpoint, Decoding, OffsetRanges};
use super::position::Position;

const OFFSETS_IN_AN_EPOCH: u64 = 1_000_000_000_000;

impl Checkpoint {
    /// Makes it a place to go on from under `current`. That may repeat records, and never passes over one.
    pub(crate) fn adapt_to(&mut self, current: &Decoding) {
        let has_same_steps = self.decoding.steps == current.steps;
        if has_same_steps && self.decoding.epoch >= current.epoch {
            return;
        }
        let is_first_reading = self.decoding.is_default() && self.next_offset == 0 && current.epoch == 0;
        let epoch = if is_first_reading { 0 } else { current.epoch.max(self.decoding.epoch.saturating_add(1)) };
        self.next_offset =
            self.next_offset.saturating_add((epoch - self.decoding.epoch).saturating_mul(OFFSETS_IN_AN_EPOCH));
        self.decoding = Decoding { epoch, steps: current.steps.clone() };
        self.settled = OffsetRanges::default();
        // The parts of a record are others now, so one that is only partly settled comes again from its beginning.
        if let Some(sequence) = self.sequence.take_if(|_| !self.whole && !has_same_steps) {
            self.subsequence = 0;
            self.first = Some(Position { sequence, subsequence: 0 });
        }
        self.is_first_required = self.sequence.is_none() && self.first.is_some();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::shard::ShardKey;

    #[test]
    fn each_epoch_has_its_own_offsets_and_a_part_is_not_trusted_under_other_steps() {
        let under = |checkpoint: &Checkpoint, epoch, steps: &str| {
            let mut adapted = checkpoint.clone();
            adapted.adapt_to(&Decoding { epoch, steps: steps.into() });
            adapted
        };
        let mut stored = under(&Checkpoint::unread(&ShardKey::new("s", "0")), 0, "gzip");
        assert_eq!(stored.next_offset, 0);
        stored.move_to(Position { sequence: "7".parse().unwrap(), subsequence: 3 }, false);
        stored.next_offset = 40;
        stored.settled.push(42..45);
        assert_eq!(under(&stored, 0, "gzip"), stored);

        let plain = under(&stored, 1, "");
        assert_eq!((plain.position(), plain.settled.count(), plain.next_offset), (None, 0, OFFSETS_IN_AN_EPOCH + 40));
        assert!(plain.is_first_required && plain.compare(&stored).is_gt());
        let back = under(&stored, 2, "gzip");
        assert_eq!((back.position(), back.next_offset), (stored.position(), 2 * OFFSETS_IN_AN_EPOCH + 40));
    }
}
