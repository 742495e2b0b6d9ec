//! For how long a member may start deliveries.
//!
//! 1. A peer takes an index over only once it has seen the same beat for three heartbeats. That beat was begun before
//!    the peer saw it, so a lease of under three heartbeats from its beginning ends first.
//! 2. A beat that lands after the lease has ended is a *expiry*: any index may be gone.
//! 3. After a expiry, each subtask stores a snapshot or finds that it is replaced. Only then does delivery go on.

use std::time::{Duration, Instant};

use crate::state::MISSED_HEARTBEATS;
use crate::util::time::later;

/// Names a expiry, so that a confirmation that was overtaken by the next one does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaseExpiry(u64);

#[derive(Debug)]
pub(crate) struct Lease {
    length: Duration,
    /// None before the first beat.
    until: Option<Instant>,
    latest: LeaseExpiry,
    confirmed: LeaseExpiry,
}

impl Lease {
    pub fn new(heartbeat: Duration) -> Self {
        // The margin is for clocks that run at different rates.
        let length = heartbeat.saturating_mul(MISSED_HEARTBEATS) - heartbeat / 4;
        Self { length, until: None, latest: LeaseExpiry::default(), confirmed: LeaseExpiry::default() }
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

    pub fn unconfirmed(&self) -> Option<LeaseExpiry> {
        (self.confirmed < self.latest).then_some(self.latest)
    }

    pub fn confirm(&mut self, expiry: LeaseExpiry) {
        self.confirmed = self.confirmed.max(expiry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delivery_ends_before_a_takeover_and_goes_on_only_after_the_latest_expiry_is_confirmed() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut lease = Lease::new(Duration::from_secs(2));
        assert!(!lease.allows_delivery(at(0)));
        lease.renew(at(0), at(1));
        assert!(lease.allows_delivery(at(5)) && !lease.allows_delivery(at(6)));

        lease.renew(at(5), at(7));
        let first = lease.unconfirmed().unwrap();
        lease.renew(at(20), at(20));
        lease.confirm(first);
        assert!(!lease.allows_delivery(at(21)));
        lease.confirm(lease.unconfirmed().unwrap());
        assert!(lease.allows_delivery(at(21)));
    }
}
