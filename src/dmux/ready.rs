//! Items whose key is free, waiting for a worker: oldest first, by route and by batch group.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use super::key_queues::SlotId;
use super::retry::Delivery;

/// Who may take an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    AnyWorker,
    Worker(usize),
}

/// Ordered by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Waiting {
    pub age: u64,
    pub slot_id: SlotId,
}

/// The items of one batch group on one route. Most come in order of age, and skip the heap.
#[derive(Default)]
pub(super) struct Queue {
    group: u64,
    in_order: VecDeque<Waiting>,
    out_of_order: BinaryHeap<Reverse<Waiting>>,
}

impl Queue {
    fn push(&mut self, waiting: Waiting) {
        match self.in_order.back() {
            Some(last) if *last > waiting => self.out_of_order.push(Reverse(waiting)),
            _ => self.in_order.push_back(waiting),
        }
    }

    pub fn oldest(&self) -> Option<Waiting> {
        self.in_order.front().into_iter().chain(self.out_of_order.peek().map(|Reverse(oldest)| oldest)).min().copied()
    }

    fn pop(&mut self) {
        match (self.in_order.front(), self.out_of_order.peek()) {
            (Some(first), Some(Reverse(other))) if first < other => {
                self.in_order.pop_front();
            }
            (_, Some(_)) => {
                self.out_of_order.pop();
            }
            (_, None) => {
                self.in_order.pop_front();
            }
        }
    }

    pub fn len(&self) -> usize {
        self.in_order.len() + self.out_of_order.len()
    }

    /// In any order.
    pub fn slot_ids(&self) -> impl Iterator<Item = SlotId> {
        self.in_order
            .iter()
            .chain(self.out_of_order.iter().map(|Reverse(waiting)| waiting))
            .map(|waiting| waiting.slot_id)
    }
}

#[derive(Default)]
struct Backlog {
    queues: Vec<Queue>,
    retries: VecDeque<Delivery>,
    retried_last: bool,
}

pub(super) struct Ready {
    for_any_worker: Backlog,
    by_worker: Vec<Backlog>,
    /// The workers whose own route may have something for them.
    pub awake: BTreeSet<usize>,
    /// The items in all queues, without the retries.
    pub len: usize,
}

/// All that was ready.
#[derive(Default)]
pub(super) struct Contents {
    /// Oldest first.
    pub untried: Vec<Waiting>,
    pub retries: Vec<Delivery>,
}

impl Ready {
    pub fn new(size: usize) -> Self {
        let by_worker = (0..size).map(|_| Backlog::default()).collect();
        Self { for_any_worker: Backlog::default(), by_worker, awake: BTreeSet::new(), len: 0 }
    }

    /// How many batch groups wait for any worker.
    pub fn groups(&self) -> usize {
        self.for_any_worker.queues.len()
    }

    fn backlog(&mut self, route: Route) -> &mut Backlog {
        match route {
            Route::AnyWorker => &mut self.for_any_worker,
            Route::Worker(worker) => &mut self.by_worker[worker],
        }
    }

    fn wake(&mut self, route: Route) {
        if let Route::Worker(worker) = route {
            self.awake.insert(worker);
        }
    }

    pub fn push(&mut self, route: Route, group: u64, waiting: Waiting) {
        let queues = &mut self.backlog(route).queues;
        let queue = match queues.iter().position(|queue| queue.group == group) {
            Some(index) => &mut queues[index],
            None => queues.push_mut(Queue { group, ..Queue::default() }),
        };
        queue.push(waiting);
        self.len += 1;
        self.wake(route);
    }

    pub fn push_retry(&mut self, route: Route, delivery: Delivery) {
        self.backlog(route).retries.push_back(delivery);
        self.wake(route);
    }

    /// The oldest item of each queue of a route.
    pub fn firsts(&mut self, route: Route) -> impl Iterator<Item = SlotId> {
        self.backlog(route).queues.iter().filter_map(Queue::oldest).map(|oldest| oldest.slot_id)
    }

    /// The next delivery of a route: a retry, or the oldest items of the oldest queue that `is_due`, while `add` takes them.
    pub fn take(
        &mut self,
        route: Route,
        is_due: impl Fn(&Queue) -> bool,
        mut add: impl FnMut(SlotId, &mut Vec<SlotId>) -> bool,
    ) -> Option<Delivery> {
        let Backlog { queues, retries, retried_last } = match route {
            Route::AnyWorker => &mut self.for_any_worker,
            Route::Worker(worker) => &mut self.by_worker[worker],
        };
        let oldest =
            (0..queues.len()).filter(|index| is_due(&queues[*index])).min_by_key(|index| queues[*index].oldest());
        // Retries take turns with new items, so that many stuck keys cannot starve the others.
        *retried_last = !retries.is_empty() && (oldest.is_none() || !*retried_last);
        if *retried_last {
            return retries.pop_front();
        }
        let queue = &mut queues[oldest?];
        let mut slot_ids = Vec::new();
        while queue.oldest().is_some_and(|next| add(next.slot_id, &mut slot_ids)) {
            queue.pop();
            self.len -= 1;
        }
        if queue.len() == 0 {
            queues.swap_remove(oldest?);
        }

        Some(Delivery::new(slot_ids))
    }

    /// One untried item of a route: its oldest, or one of its newest.
    pub fn take_untried(&mut self, route: Route, wants_newest: bool) -> Option<SlotId> {
        let queues = &mut self.backlog(route).queues;
        let index = (0..queues.len()).min_by_key(|index| queues[*index].oldest())?;
        let queue = &mut queues[index];
        let taken = queue.in_order.pop_back_if(|_| wants_newest).or_else(|| queue.oldest().inspect(|_| queue.pop()))?;
        if queue.len() == 0 {
            queues.swap_remove(index);
        }
        self.len -= 1;
        Some(taken.slot_id)
    }

    pub fn take_retry(&mut self, route: Route) -> Option<Delivery> {
        self.backlog(route).retries.pop_front()
    }

    pub fn into_contents(self) -> Contents {
        let mut contents = Contents::default();
        for backlog in [self.for_any_worker].into_iter().chain(self.by_worker) {
            contents.retries.extend(backlog.retries);
            for queue in backlog.queues {
                contents.untried.extend(queue.in_order);
                contents.untried.extend(queue.out_of_order.into_iter().map(|Reverse(waiting)| waiting));
            }
        }
        contents.untried.sort_unstable();
        contents
    }
}
