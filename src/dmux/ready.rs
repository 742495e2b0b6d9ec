//! Items whose key is free, waiting for a worker: oldest first, by route and by batch group.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use super::gate::Ticket;
use super::retry::Delivery;

/// Most items come in order of age, and skip the heap.
#[derive(Default)]
pub(super) struct Queue {
    group: u64,
    in_order: VecDeque<(u64, Ticket)>,
    stragglers: BinaryHeap<Reverse<(u64, Ticket)>>,
}

impl Queue {
    fn push(&mut self, age: u64, ticket: Ticket) {
        match self.in_order.back() {
            Some(&(last, _)) if last > age => self.stragglers.push(Reverse((age, ticket))),
            _ => self.in_order.push_back((age, ticket)),
        }
    }

    pub fn oldest(&self) -> Option<(u64, Ticket)> {
        self.in_order.front().copied().into_iter().chain(self.stragglers.peek().map(|straggler| straggler.0)).min()
    }

    fn pop(&mut self) {
        match (self.in_order.front(), self.stragglers.peek()) {
            (Some(first), Some(straggler)) if *first < straggler.0 => drop(self.in_order.pop_front()),
            (_, Some(_)) => drop(self.stragglers.pop()),
            (_, None) => drop(self.in_order.pop_front()),
        }
    }

    pub fn len(&self) -> usize {
        self.in_order.len() + self.stragglers.len()
    }
}

#[derive(Default)]
struct Route {
    queues: Vec<Queue>,
    retries: VecDeque<Delivery>,
    retried_last: bool,
}

/// Route 0 is open to every worker; route `n + 1` belongs to worker `n`.
pub(super) struct Ready {
    routes: Vec<Route>,
    /// Routes that may have something for a free worker.
    pub awake: BTreeSet<usize>,
    pub len: usize,
}

impl Ready {
    pub fn new(size: usize) -> Self {
        Self { routes: (0..=size).map(|_| Route::default()).collect(), awake: BTreeSet::new(), len: 0 }
    }

    pub fn push(&mut self, route: usize, group: u64, age: u64, ticket: Ticket) {
        let queues = &mut self.routes[route].queues;
        let queue = match queues.iter().position(|queue| queue.group == group) {
            Some(index) => &mut queues[index],
            None => queues.push_mut(Queue { group, ..Queue::default() }),
        };
        queue.push(age, ticket);
        self.len += 1;
        if route > 0 {
            self.awake.insert(route);
        }
    }

    pub fn push_retry(&mut self, route: usize, delivery: Delivery) {
        self.routes[route].retries.push_back(delivery);
        if route > 0 {
            self.awake.insert(route);
        }
    }

    pub fn queues(&self, route: usize) -> impl Iterator<Item = &Queue> {
        self.routes[route].queues.iter()
    }

    /// The next delivery of a route: a retry, or the oldest items of the oldest queue that `is_due`, while they `fit`.
    pub fn take(
        &mut self,
        route: usize,
        is_due: impl Fn(&Queue) -> bool,
        mut fits: impl FnMut(Ticket) -> bool,
    ) -> Option<Delivery> {
        let Route { queues, retries, retried_last } = &mut self.routes[route];
        let oldest =
            (0..queues.len()).filter(|index| is_due(&queues[*index])).min_by_key(|index| queues[*index].oldest());
        // Retries take turns with new items, so that many stuck keys cannot starve the others.
        *retried_last = !retries.is_empty() && (oldest.is_none() || !*retried_last);
        if *retried_last {
            return retries.pop_front();
        }
        let queue = &mut queues[oldest?];
        let mut tickets = Vec::new();
        while let Some((_, ticket)) = queue.oldest().filter(|(_, ticket)| fits(*ticket)) {
            queue.pop();
            tickets.push(ticket);
        }
        self.len -= tickets.len();
        if queue.len() == 0 {
            queues.swap_remove(oldest?);
        }
        Some(Delivery::new(tickets))
    }

    /// Empties all routes, for routing anew.
    pub fn into_parts(self) -> (Vec<(u64, Ticket)>, Vec<Delivery>) {
        let mut tickets = Vec::new();
        let mut deliveries = Vec::new();
        for route in self.routes {
            deliveries.extend(route.retries);
            for queue in route.queues {
                tickets.extend(
                    queue.in_order.into_iter().chain(queue.stragglers.into_iter().map(|straggler| straggler.0)),
                );
            }
        }
        tickets.sort_unstable();
        (tickets, deliveries)
    }
}
