//! What a failure means for a delivery: try again, split it, or park it.
//!
//! While few keys are failing, each failure of a record is a *strike* towards `retries`. With many, the sink is the
//! likelier cause. A try is then a strike only if other requests succeeded both before and after it, so one request
//! that gets through an outage parks nothing.

use super::key_queues::SlotId;
use super::{Failure, FailureKind};

/// An outage that lasts may yet be one record's doing, so a few batches are split on trial after this many failures.
const FAILURES_BEFORE_TRIAL: u32 = 5;
const MOST_TRIALS: u32 = 4;

#[derive(Clone, Debug)]
pub(super) struct Delivery {
    pub slot_ids: Vec<SlotId>,
    /// The number of its latest start, among all starts of the stage.
    pub start: u64,
    /// In a row, of any kind; it sets the wait.
    pub failures: u32,
    pub attempts: u32,
    /// The failures that count towards parking.
    strikes: u32,
    /// Successes that started after this start show that the sink works.
    witness_after: Option<u64>,
    /// The last try becomes a strike if another request succeeds before the next.
    has_pending_strike: bool,
    /// The tries of these items that failed although another request had succeeded since the try before.
    failures_amid_successes: u32,
}

/// What a failure is judged by, beside the delivery's own past.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    /// The sideline's setting, if there is a sideline.
    pub retries: Option<u32>,
    pub are_many_keys_failing: bool,
    /// Only probes are sent.
    pub is_sink_down: bool,
}

pub(super) enum Next {
    Retry,
    Split,
    Park,
}

impl Delivery {
    pub fn new(slot_ids: Vec<SlotId>) -> Self {
        Self {
            slot_ids,
            start: 0,
            failures: 0,
            attempts: 0,
            strikes: 0,
            witness_after: None,
            has_pending_strike: false,
            failures_amid_successes: 0,
        }
    }

    /// The search for a record at fault starts over with short waits, but an outage keeps its backoff.
    pub fn bisect(mut self, failure: &Failure) -> [Self; 2] {
        let failures = if failure.kind == FailureKind::Outage { self.failures } else { 0 };
        let mut first = std::mem::take(&mut self.slot_ids);
        let second = first.split_off(first.len() / 2);
        [first, second].map(|slot_ids| Self { failures, ..self.part(slot_ids) })
    }

    /// A delivery of some of these items, which keeps what is known of them.
    pub fn part(&self, slot_ids: Vec<SlotId>) -> Self {
        let Self { attempts, failures, witness_after, failures_amid_successes, .. } = *self;
        Self { attempts, failures, witness_after, failures_amid_successes, ..Self::new(slot_ids) }
    }

    /// Whether another request has succeeded that began after the try before this one had failed.
    fn follows_a_success(&self, history: &History) -> bool {
        self.witness_after.is_some_and(|last_failed| history.latest_success > last_failed)
    }

    /// Whether this failure says more about the items than about the sink. One success excuses one failure, and a
    /// second all later ones.
    pub fn is_at_fault(&self, history: &History) -> bool {
        self.follows_a_success(history) || self.failures_amid_successes >= 2
    }

    pub fn judge(&mut self, failure: &Failure, situation: Situation, history: &mut History) -> Next {
        history.fresh_failures += usize::from(self.attempts == 0);
        let follows_a_success = self.follows_a_success(history);
        let others_succeed = history.latest_success > self.witness_after.unwrap_or(self.start);
        self.witness_after = Some(history.starts);
        self.failures = self.failures.saturating_add(1);
        self.attempts = self.attempts.saturating_add(1);
        self.failures_amid_successes = self.failures_amid_successes.saturating_add(follows_a_success.into());
        let may_be_own_fault = match failure.kind {
            FailureKind::Outage => false,
            FailureKind::Ambiguous => others_succeed,
            FailureKind::Retry | FailureKind::Reject | FailureKind::Fatal => true,
        };
        if self.slot_ids.len() > 1 {
            let is_suspect = may_be_own_fault || situation.is_sink_down || (others_succeed && self.failures > 1);
            let is_trial = !is_suspect && self.failures >= FAILURES_BEFORE_TRIAL && history.trials < MOST_TRIALS;
            history.trials += u32::from(is_trial);
            return if is_suspect || is_trial { Next::Split } else { Next::Retry };
        }
        let confirms_last_try = self.has_pending_strike && follows_a_success;
        let is_strike = may_be_own_fault && !situation.are_many_keys_failing;
        self.has_pending_strike = may_be_own_fault && !is_strike && follows_a_success;
        let new_strikes = u32::from(confirms_last_try) + u32::from(is_strike);
        self.strikes = self.strikes.saturating_add(new_strikes);
        match situation.retries {
            Some(_) if failure.kind == FailureKind::Reject => Next::Park,
            Some(retries) if new_strikes > 0 && retries > 0 && self.strikes > retries => Next::Park,
            _ => Next::Retry,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct History {
    starts: u64,
    /// The highest start that has succeeded.
    latest_success: u64,
    /// Batches split on trial since then.
    trials: u32,
    /// Deliveries that have failed for the first time since the last success.
    fresh_failures: usize,
}

impl History {
    /// Gives the number of the delivery that starts now.
    pub fn note_start(&mut self) -> u64 {
        self.starts += 1;
        self.starts
    }

    /// A sink that tells a bad record from others is not down.
    pub fn note_parking(&mut self) {
        self.fresh_failures = 0;
    }

    pub fn note_success(&mut self, start: u64) {
        self.latest_success = self.latest_success.max(start);
        self.trials = 0;
        self.fresh_failures = 0;
    }

    /// Retries wait without a worker, so a sink that is down would be tried with every key at full speed.
    pub fn sink_seems_down(&self, size: usize) -> bool {
        self.fresh_failures > 2 * size + 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays `tries`, where `x` is a failure of one record and `+` another request's success. Gives whether it is parked.
    fn is_parked(tries: &str, failure: &Failure, are_many_keys_failing: bool) -> bool {
        let situation = Situation { retries: Some(2), are_many_keys_failing, is_sink_down: false };
        let (mut history, mut delivery) = (History::default(), Delivery::new(vec![0]));
        tries.chars().any(|step| {
            let start = history.note_start();
            if step == '+' {
                history.note_success(start);
                return false;
            }
            delivery.start = start;
            matches!(delivery.judge(failure, situation, &mut history), Next::Park)
        })
    }

    #[test]
    fn among_few_failing_keys_every_failure_counts() {
        assert!(!is_parked("xx", &Failure::retry("500"), false));
        assert!(is_parked("xxx", &Failure::retry("500"), false));
    }

    #[test]
    fn among_many_failing_keys_a_try_counts_only_between_two_successes() {
        let failure = Failure::retry("500");
        assert!(!is_parked("xxx+xxxxxx", &failure, true));
        assert!(!is_parked("x+xx+xx+xx+xx+xx", &failure, true));
        assert!(!is_parked("x+x+x+x", &failure, true));
        assert!(is_parked("x+x+x+x+x", &failure, true));
    }

    #[test]
    fn a_refusal_of_the_caller_counts_only_while_others_succeed() {
        let failure = Failure::ambiguous("401");
        assert!(!is_parked("xxxxxx+xxxxxx", &failure, false));
        assert!(is_parked("x+x+x+x", &failure, false));
        assert!(!is_parked("x+x+x+x+x+x", &Failure::outage("503"), false));
    }
}
