//! For how long a member may start deliveries.
//!
//! 1. A peer takes an index over only once it has seen the same beat for three heartbeats. That beat was begun before
//!    the peer saw it, so a tenure of under three heartbeats from its beginning ends first.
//! 2. A beat that lands after the tenure has ended is a *lapse*: any index may be gone.
//! 3. After a lapse, each subtask stores a snapshot or finds that it is replaced. Only then does delivery go on.

use std::time::{Duration, Instant};

use crate::state::MISSED_BEATS;
use crate::util::time::later;

/// Names a lapse, so that a confirmation that was overtaken by the next one does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lapse(u64);

#[derive(Debug)]
pub(crate) struct Tenure {
    length: Duration,
    /// None before the first beat.
    until: Option<Instant>,
    latest: Lapse,
    confirmed: Lapse,
}

impl Tenure {
    pub fn new(heartbeat: Duration) -> Self {
        // The margin is for clocks that run at different rates.
        let length = heartbeat.saturating_mul(MISSED_BEATS) - heartbeat / 4;
        Self { length, until: None, latest: Lapse::default(), confirmed: Lapse::default() }
    }

    /// A beat that was begun at `begun` is stored.
    pub fn renew(&mut self, begun: Instant, now: Instant) {
        if self.until.is_some_and(|until| now >= until) {
            self.latest.0 += 1;
        }
        self.until = Some(later(begun, self.length));
    }

    pub fn allows_delivery(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until) && self.confirmed == self.latest
    }

    pub fn unconfirmed(&self) -> Option<Lapse> {
        (self.confirmed < self.latest).then_some(self.latest)
    }

    pub fn confirm(&mut self, lapse: Lapse) {
        self.confirmed = self.confirmed.max(lapse);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delivery_ends_before_a_takeover_and_goes_on_only_after_the_latest_lapse_is_confirmed() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut tenure = Tenure::new(Duration::from_secs(2));
        assert!(!tenure.allows_delivery(at(0)));
        tenure.renew(at(0), at(1));
        assert!(tenure.allows_delivery(at(5)) && !tenure.allows_delivery(at(6)));

        tenure.renew(at(5), at(7));
        let first = tenure.unconfirmed().unwrap();
        tenure.renew(at(20), at(20));
        tenure.confirm(first);
        assert!(!tenure.allows_delivery(at(21)));
        tenure.confirm(tenure.unconfirmed().unwrap());
        assert!(tenure.allows_delivery(at(21)));
    }
}
