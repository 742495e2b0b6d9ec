//! The queue of writes to the sideline.

use std::collections::VecDeque;

use super::Cause;
use super::item::Item;
use super::key_queues::{KeyQueues, SlotId};

const LARGEST_GROUP: usize = 10_000;
const MOST_WRITES: usize = 8;

/// One write to the sideline.
pub(super) struct Parking {
    /// Items of one key, oldest first.
    pub slot_ids: Vec<SlotId>,
    /// Why the key is parked now. None where the items follow a key that is parked already.
    pub cause: Option<Cause>,
}

#[derive(Default)]
pub(super) struct ParkingQueue {
    waiting: VecDeque<Parking>,
    writes: usize,
    /// Keys on their way to the sideline, which count towards `max_keys`.
    pub new_keys: usize,
}

impl ParkingQueue {
    pub fn push(&mut self, first: SlotId, cause: Option<Cause>) {
        self.new_keys += usize::from(cause.is_some());
        self.waiting.push_back(Parking { slot_ids: vec![first], cause });
    }

    /// The next write, if one may start. Followers take along all that waits of their key.
    pub fn start<T: Item>(&mut self, queues: &mut KeyQueues<T>) -> Option<Parking> {
        if self.writes >= MOST_WRITES {
            return None;
        }
        let mut parking = self.waiting.pop_front()?;
        self.writes += 1;
        let mut last = parking.slot_ids[0];
        while parking.cause.is_none()
            && parking.slot_ids.len() < LARGEST_GROUP
            && let Some(follower) = queues.follower(last).filter(|follower| !queues.is_cancelled(*follower))
        {
            queues.join(follower);
            parking.slot_ids.push(follower);
            last = follower;
        }
        Some(parking)
    }

    pub fn finish(&mut self, parking: &Parking) {
        self.writes -= 1;
        self.new_keys -= usize::from(parking.cause.is_some());
    }

    /// Calls off the waiting writes whose first item `is_unwanted`, and gives those items.
    pub fn cancel(&mut self, is_unwanted: impl Fn(SlotId) -> bool) -> Vec<SlotId> {
        let mut cancelled = Vec::new();
        for parking in std::mem::take(&mut self.waiting) {
            if is_unwanted(parking.slot_ids[0]) {
                self.new_keys -= usize::from(parking.cause.is_some());
                cancelled.push(parking.slot_ids[0]);
            } else {
                self.waiting.push_back(parking);
            }
        }
        cancelled
    }
}
