//! Decides how much of a pipe's or socket's content its reader has worked through.
//!
//! A reader takes many lines into a buffer at once, and they are lost if it crashes. It reads again only when that buffer
//! is used up. So bytes count as *processed* once a read is seen that began after they were taken.

/// One look at a pipe, in bytes that this process has written to it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Look {
    /// So many have surely left the pipe.
    pub taken: u64,
    /// `taken` passes this only by a read that comes after this look. It is higher while a write is in flight.
    pub ceiling: u64,
}

/// Bytes that were taken, and count once the reader comes back.
#[derive(Clone, Copy, Debug, Default)]
struct Candidate {
    taken: u64,
    /// That of a later look, since the read that took them may have gone on for a moment.
    ceiling: u64,
}

#[derive(Debug, Default)]
pub(super) struct ReaderProgress {
    pub processed: u64,
    /// As of the last look.
    pub taken: u64,
    pub is_reader_gone: bool,
    candidate: Candidate,
}

impl ReaderProgress {
    /// Looks must be some milliseconds apart.
    pub fn observe(&mut self, look: Look) {
        let has_come_back = look.taken > self.candidate.ceiling;
        if has_come_back {
            self.processed = self.processed.max(self.candidate.taken);
        }
        if has_come_back || look.ceiling <= self.candidate.ceiling {
            self.candidate = Candidate { taken: self.taken, ceiling: look.ceiling };
        }
        self.taken = self.taken.max(look.taken);
    }

    /// Whether any further read would show that all up to `end` is processed.
    pub fn awaits_one_read(&self, end: u64) -> bool {
        end <= self.candidate.taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_seeds;

    #[test]
    fn only_what_lies_before_the_readers_last_read_is_processed_and_a_further_line_confirms_the_rest() {
        for_seeds(500, |random| {
            let mut progress = ReaderProgress::default();
            // A write is begun, reaches the pipe bit by bit, and is counted as written only at its end.
            let (mut begun, mut in_pipe, mut written) = (0u64, 0, 0);
            let (mut taken, mut before_last_read) = (0, 0);
            for _ in 0..100 {
                match random.u8(..5) {
                    0 if begun == written => begun += random.u64(1..100),
                    1 => in_pipe = random.u64(in_pipe..=begun),
                    2 if in_pipe == begun => written = begun,
                    3 if taken < in_pipe => (before_last_read, taken) = (taken, random.u64(taken + 1..=in_pipe)),
                    _ => {
                        let unread = in_pipe - taken;
                        progress.observe(Look { taken: written.saturating_sub(unread), ceiling: begun - unread });
                    }
                }
                assert!(progress.processed <= before_last_read);
            }
            let mut end = begun;
            for _ in 0..8 {
                progress.observe(Look { taken: end, ceiling: end });
                end += u64::from(progress.processed < begun && progress.awaits_one_read(begun));
            }
            assert!(progress.processed >= begun && end <= begun + 3);
        });
    }
}
