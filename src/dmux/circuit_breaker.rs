//! Tells a failing sink from failing keys, and paces the probes while the sink is at fault.
//!
//! 1. A delivery that keeps failing while others succeed is at fault itself.
//! 2. The keys of all other failures are counted, until the next success.
//! 3. From the eighth, the sink is at fault, whatever it answers. Only probes start, in rounds.
//! 4. Any success ends that.
//!
//! This only paces requests. `retry.rs` decides what is parked.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::util::time::later;

pub(super) const KEYS_THAT_BLAME_THE_SINK: usize = 8;
pub(super) const PROBES_PER_ROUND: usize = 4;

/// Invariant: while the sink is down, no round of probes starts within any wait that it has asked for since the last
/// success, nor sooner after the round before than a retry would.
#[derive(Debug, Default)]
pub(super) struct CircuitBreaker {
    failed_keys: BTreeSet<u64>,
    next_round: Option<Instant>,
    rounds: u32,
}

/// A failed delivery.
pub(super) struct Evidence<K> {
    /// A hash for each of its keys.
    pub keys: K,
    /// Step 1.
    pub is_at_fault: bool,
    /// The sink's `Retry-After`.
    pub asked_wait: Duration,
    /// The wait before a first retry.
    pub first_wait: Duration,
}

impl CircuitBreaker {
    pub fn is_down(&self) -> bool {
        self.failed_keys.len() >= KEYS_THAT_BLAME_THE_SINK
    }

    /// The rounds of probes so far.
    pub fn rounds(&self) -> u32 {
        self.rounds
    }

    pub fn note_success(&mut self) {
        if self.next_round.is_some() {
            *self = Self::default();
        }
    }

    pub fn note_failure(&mut self, evidence: Evidence<impl Iterator<Item = u64>>, now: Instant) {
        if !evidence.is_at_fault && !self.is_down() {
            for key in evidence.keys {
                self.failed_keys.insert(key);
                if self.is_down() {
                    break;
                }
            }
        }
        let wait = if self.rounds == 0 { evidence.asked_wait.max(evidence.first_wait) } else { evidence.asked_wait };
        self.next_round = self.next_round.max(Some(later(now, wait)));
    }

    /// When the next round of probes may start, unless it may now.
    pub fn closed_until(&self, now: Instant) -> Option<Instant> {
        self.next_round.filter(|next| *next > now)
    }

    /// `retry_delay` gives the wait after so many failures in a row.
    pub fn note_round(&mut self, now: Instant, retry_delay: impl FnOnce(u32) -> Duration) {
        self.rounds = self.rounds.saturating_add(1);
        self.next_round = Some(later(now, retry_delay(self.rounds.saturating_add(1))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn failure(keys: std::ops::Range<u64>) -> Evidence<std::ops::Range<u64>> {
        Evidence { keys, is_at_fault: false, asked_wait: Duration::ZERO, first_wait: SECOND }
    }

    #[test]
    fn the_sink_is_down_exactly_when_eight_blameless_keys_have_failed_since_a_success() {
        crate::testing::for_seeds(200, |random| {
            let now = Instant::now();
            let mut breaker = CircuitBreaker::default();
            let mut blameless = BTreeSet::new();
            for _ in 0..200 {
                if random.u8(..12) == 0 {
                    breaker.note_success();
                    blameless.clear();
                } else {
                    let first = random.u64(..12);
                    let keys = first..first + random.u64(1..4);
                    let is_at_fault = random.bool();
                    blameless.extend(keys.clone().filter(|_| !is_at_fault));
                    breaker.note_failure(Evidence { is_at_fault, ..failure(keys) }, now);
                }
                assert_eq!(breaker.is_down(), blameless.len() >= 8);
            }
        });
    }

    #[test]
    fn rounds_back_off_and_keep_a_wait_that_was_asked_for_before_the_eighth_key() {
        let start = Instant::now();
        let mut breaker = CircuitBreaker::default();
        breaker.note_failure(Evidence { asked_wait: 30 * SECOND, ..failure(0..1) }, start);
        breaker.note_failure(failure(1..8), start);
        assert_eq!(breaker.closed_until(start), Some(start + 30 * SECOND));

        let mut now = start + 30 * SECOND;
        for failures in 2..5 {
            assert_eq!(breaker.closed_until(now), None);
            breaker.note_round(now, |failures| failures * SECOND);
            breaker.note_failure(failure(0..1), now);
            assert_eq!(breaker.closed_until(now), Some(now + failures * SECOND));
            now += failures * SECOND;
        }
        breaker.note_success();
        assert!(!breaker.is_down() && breaker.closed_until(start).is_none());
    }
}
