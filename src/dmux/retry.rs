//! What a failure means for a delivery: try again, split it, or park it.

use super::gate::Ticket;
use super::{Failure, Verdict};

/// An outage that lasts may yet be one record's doing, so a few batches are split on trial after this many failures.
const FAILURES_BEFORE_TRIAL: u32 = 5;
const MOST_TRIALS: u32 = 4;

#[derive(Clone, Debug)]
pub(super) struct Delivery {
    pub tickets: Vec<Ticket>,
    /// The number of its latest start, among all starts of the stage.
    pub start: u64,
    /// In a row, of any kind; it sets the wait.
    pub failures: u32,
    pub attempts: u32,
    /// The failures that count towards parking.
    strikes: u32,
    /// Successes that started after this start show that the sink works.
    witness_after: Option<u64>,
    /// The number of starts when these items first failed.
    first_failed: Option<u64>,
}

pub(super) enum Next {
    Retry,
    Split,
    Park,
}

impl Delivery {
    pub fn new(tickets: Vec<Ticket>) -> Self {
        Self { tickets, start: 0, failures: 0, attempts: 0, strikes: 0, witness_after: None, first_failed: None }
    }

    /// The search for a record at fault starts over with short waits, but an outage keeps its backoff.
    pub fn into_halves(mut self, failure: &Failure) -> [Self; 2] {
        let failures = if failure.verdict == Verdict::Outage { self.failures } else { 0 };
        let mut first = std::mem::take(&mut self.tickets);
        let second = first.split_off(first.len() / 2);
        [first, second].map(|tickets| Self { failures, ..self.part(tickets) })
    }

    /// A delivery of some of these items, which keeps what is known of them.
    pub fn part(&self, tickets: Vec<Ticket>) -> Self {
        Self { attempts: self.attempts, first_failed: self.first_failed, failures: self.failures, ..Self::new(tickets) }
    }

    /// Whether the sink has taken something else that was sent since these items first failed.
    pub fn is_at_fault(&self, history: &History) -> bool {
        self.first_failed.is_some_and(|first_failed| history.latest_success > first_failed)
    }

    /// `retries` is the sideline's setting, if there is a sideline.
    pub fn judge(
        &mut self,
        failure: &Failure,
        retries: Option<u32>,
        is_sink_down: bool,
        history: &mut History,
    ) -> Next {
        self.first_failed.get_or_insert(history.starts);
        history.fresh_failures += usize::from(self.attempts == 0);
        let others_succeed = history.latest_success > self.witness_after.unwrap_or(self.start);
        self.witness_after = Some(history.starts);
        self.failures = self.failures.saturating_add(1);
        self.attempts = self.attempts.saturating_add(1);
        let counts = match failure.verdict {
            _ if is_sink_down => false,
            Verdict::Outage => false,
            Verdict::Timeout => others_succeed,
            Verdict::Retry | Verdict::Reject | Verdict::Fatal => true,
        };
        if self.tickets.len() > 1 {
            let is_suspect = counts || is_sink_down || (others_succeed && self.failures > 1);
            let is_trial = !is_suspect && self.failures >= FAILURES_BEFORE_TRIAL && history.trials < MOST_TRIALS;
            history.trials += u32::from(is_trial);
            return if is_suspect || is_trial { Next::Split } else { Next::Retry };
        }
        self.strikes = self.strikes.saturating_add(counts.into());
        match retries {
            Some(_) if failure.verdict == Verdict::Reject => Next::Park,
            Some(retries) if counts && retries > 0 && self.strikes > retries => Next::Park,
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
