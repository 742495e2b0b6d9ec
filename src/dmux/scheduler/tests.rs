//! Drives the scheduler by hand. The test is its source, sink, sideline and clock.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Job, Scheduler};
use crate::dmux::distributor::{Distributor, Fnv1a, Hash};
use crate::dmux::failure::Failure;
use crate::dmux::scheduler_host::{SchedulerEvent, SchedulerHost};
use crate::dmux::settings::{DmuxSettings, SidelineSettings};
use crate::dmux::source::BatchId;
use crate::record::{Shard, ShardSession};
use crate::testing::for_seeds;
use crate::util::time::LogicalTime;

const RETRY_DELAY: Duration = Duration::from_millis(50);

/// A key, and the item's number among all that were admitted.
type Numbered = (String, usize);

#[derive(Default)]
struct Host {
    settled: RefCell<Vec<usize>>,
    finished_batches: RefCell<Vec<BatchId>>,
    parked_keys: RefCell<BTreeSet<String>>,
}

impl SchedulerHost<Numbered> for Host {
    fn batch_group(&self, _item: &Numbered) -> u64 {
        0
    }

    fn batch_share(&self, _item: &Numbered) -> f32 {
        0.0
    }

    fn retry_delay(&self, _failures: u32) -> Duration {
        RETRY_DELAY
    }

    fn has_outages(&self) -> bool {
        true
    }

    fn is_parked(&self, item: &Numbered) -> bool {
        self.parked_keys.borrow().contains(&item.0)
    }

    fn parked_keys(&self) -> usize {
        self.parked_keys.borrow().len()
    }

    fn report(&self, event: SchedulerEvent<'_, Numbered>) {
        match event {
            SchedulerEvent::Settled(items) => self.settled.borrow_mut().extend(items.iter().map(|item| item.1)),
            SchedulerEvent::BatchDone(id) => self.finished_batches.borrow_mut().push(id),
            _ => {}
        }
    }
}

struct Admitted {
    key: String,
    session: Arc<ShardSession>,
}

struct Harness {
    scheduler: Scheduler<Numbered, Host>,
    now: Instant,
    in_flight: Vec<Job<Numbered>>,
    admitted: Vec<Admitted>,
    batches: BatchId,
    /// What the sink or the sideline has said that it has.
    stored: BTreeSet<usize>,
    session: Arc<ShardSession>,
}

fn new_session() -> Arc<ShardSession> {
    Arc::new(ShardSession::new(Shard::new("orders", "0"), 0, LogicalTime::now()))
}

fn numbers(job: &Job<Numbered>) -> Vec<usize> {
    let (Job::Deliver { items, .. } | Job::Park { items, .. }) = job;
    items.iter().map(|item| item.1).collect()
}

impl Harness {
    fn new(settings: DmuxSettings, distributor: Option<Box<dyn Distributor>>) -> Self {
        Self {
            scheduler: Scheduler::new(settings, distributor, Host::default()),
            now: Instant::now(),
            in_flight: Vec::new(),
            admitted: Vec::new(),
            batches: 0,
            stored: BTreeSet::new(),
            session: new_session(),
        }
    }

    fn admit(&mut self, keys: impl IntoIterator<Item = impl ToString>) {
        let mut items = Vec::new();
        for key in keys {
            items.push((key.to_string(), self.admitted.len()));
            self.admitted.push(Admitted { key: key.to_string(), session: self.session.clone() });
        }
        self.scheduler.admit(self.batches, items, Some(self.session.clone()), self.now);
        self.batches += 1;
    }

    /// Lets `time` pass, and gives the numbers in each job that starts.
    fn dispatch_after(&mut self, time: Duration) -> Vec<Vec<usize>> {
        self.now += time;
        let mut jobs = Vec::new();
        self.scheduler.route_freed(self.now).unwrap();
        self.scheduler.dispatch(self.now, &mut jobs);
        for job in &jobs {
            self.check_start(job);
        }
        let started = jobs.iter().map(numbers).collect();
        self.in_flight.extend(jobs);
        started
    }

    fn check_start(&self, job: &Job<Numbered>) {
        let batch = numbers(job);
        for (place, number) in batch.iter().enumerate() {
            let Admitted { key, session } = &self.admitted[*number];
            assert!(!session.is_cancelled() && !self.stored.contains(number), "{number} must not start");
            for (earlier, other) in self.admitted[..*number].iter().enumerate() {
                let is_done = self.stored.contains(&earlier) || other.session.is_cancelled();
                let is_in_flight = self.in_flight.iter().any(|job| numbers(job).contains(&earlier));
                let is_out_of_the_way = (is_done && !is_in_flight) || batch[..place].contains(&earlier);
                assert!(other.key != *key || is_out_of_the_way, "{number} overtakes {earlier}");
            }
            if let Job::Deliver { worker, items, .. } = job {
                assert!(!self.scheduler.host.is_parked(&items[place]), "{number} overtakes a parked item");
                let has_worker = |job: &Job<_>| matches!(job, Job::Deliver { worker: busy, .. } if busy == worker);
                assert!(!self.in_flight.iter().any(has_worker), "worker {worker} has two calls");
            }
        }
    }

    /// The sideline never fails here, so `outcome` counts only for a delivery.
    fn finish(&mut self, place: usize, outcome: Result<(), Failure>) {
        let job = self.in_flight.remove(place);
        let batch = numbers(&job);
        match job {
            Job::Deliver { worker, delivery, items } => {
                let done = match &outcome {
                    Ok(()) => batch.len(),
                    Err(failure) => failure.suspects.as_ref().map_or(0, |suspects| suspects.start),
                };
                self.stored.extend(&batch[..done]);
                self.scheduler.delivered(worker, delivery, items, outcome, self.now).unwrap();
            }
            Job::Park { parking, items } => {
                self.stored.extend(&batch);
                self.scheduler.host.parked_keys.borrow_mut().insert(items[0].0.clone());
                self.scheduler.parked(&parking, items, batch.len());
            }
        }
        let settled = self.scheduler.host.settled.borrow();
        assert!(settled.len() == self.stored.len() && settled.iter().all(|number| self.stored.contains(number)));
    }

    fn finish_all(&mut self, outcome: &Result<(), Failure>) {
        while !self.in_flight.is_empty() {
            self.finish(0, outcome.clone());
        }
    }

    fn take_random_step(&mut self, random: &mut Rng) {
        match random.u8(..20) {
            0 => self.admit((0..random.usize(..12)).map(|_| random.u8(..24).saturating_sub(12)).collect::<Vec<_>>()),
            1..4 => self.admit((0..random.usize(..6)).map(|_| random.u8(..12)).collect::<Vec<_>>()),
            4 => self.scheduler.resize(random.usize(1..6)),
            5 if random.u8(..8) == 0 => {
                std::mem::replace(&mut self.session, new_session()).cancel();
                self.scheduler.purge();
            }
            _ if self.in_flight.is_empty() => {}
            _ => {
                let place = random.usize(..self.in_flight.len());
                let outcome = match random.u8(..12) {
                    0 => Err(Failure::outage("down")),
                    1 => Err(Failure::timeout("slow")),
                    2 => Err(Failure::retry("flaky")),
                    3 => Err(Failure::retry("flaky").at(random.usize(..numbers(&self.in_flight[place]).len()))),
                    4 if random.u8(..4) == 0 => Err(Failure::reject("poison")),
                    _ => Ok(()),
                };
                self.finish(place, outcome);
            }
        }
        self.dispatch_after(Duration::from_millis(random.u64(..30)));
    }
}

#[test]
fn whatever_the_sink_answers_keys_keep_their_order_and_each_item_settles_once() {
    for_seeds(150, |random| {
        let settings = DmuxSettings {
            batch_size: [1, 4][random.usize(..2)],
            batch_per_key: [0, 1, 2][random.usize(..3)],
            sink_queue_size: [1, 100][random.usize(..2)],
            rate_limit: random.bool().then_some(200.0),
            sideline: random.bool().then(|| SidelineSettings { retries: 2, max_keys: 3, ..Default::default() }),
            ..DmuxSettings::with_size(random.usize(1..6))
        };
        let distributor = random.bool().then(|| Box::new(Hash(Fnv1a)) as Box<dyn Distributor>);
        let mut harness = Harness::new(settings, distributor);
        for _ in 0..200 {
            harness.take_random_step(random);
        }
        for _ in 0..harness.admitted.len() * 2 {
            harness.finish_all(&Ok(()));
            harness.dispatch_after(Duration::from_secs(1));
        }

        for (number, item) in harness.admitted.iter().enumerate() {
            assert!(harness.stored.contains(&number) || item.session.is_cancelled(), "{number} never came");
        }
        let mut finished = harness.scheduler.host.finished_batches.take();
        finished.sort_unstable();
        assert_eq!(finished, Vec::from_iter(0..harness.batches));
    });
}

#[test]
fn a_retry_holds_up_its_own_key_and_no_worker() {
    let mut harness = Harness::new(DmuxSettings::with_size(1), None);
    harness.admit(["a", "a", "b"]);
    assert_eq!(harness.dispatch_after(Duration::ZERO), [[0]]);
    harness.finish_all(&Err(Failure::retry("flaky")));
    assert_eq!(harness.dispatch_after(Duration::ZERO), [[2]]);
    harness.finish_all(&Ok(()));
    assert!(harness.dispatch_after(RETRY_DELAY / 2).is_empty());
    assert_eq!(harness.dispatch_after(RETRY_DELAY / 2), [[0]]);
    harness.finish_all(&Ok(()));
    assert_eq!(harness.dispatch_after(Duration::ZERO), [[1]]);
}

#[test]
fn a_hot_key_at_the_start_of_a_page_leaves_no_worker_idle() {
    let mut harness = Harness::new(DmuxSettings { sink_queue_size: 1, ..DmuxSettings::with_size(2) }, None);
    harness.admit(["hot"; 50].into_iter().chain(["a", "b"]));
    assert_eq!(harness.dispatch_after(Duration::ZERO), [[0], [50]]);
    assert!(!harness.scheduler.has_room());
    harness.finish(1, Ok(()));
    assert_eq!(harness.dispatch_after(Duration::ZERO), [[51]]);
}

#[test]
fn a_batch_starts_once_it_is_full_or_has_lingered() {
    let settings = DmuxSettings { batch_size: 3, ..DmuxSettings::with_size(2) };
    let linger = settings.batch_linger;
    let mut harness = Harness::new(settings, None);
    harness.admit(["a", "b", "c", "d"]);
    assert_eq!(harness.dispatch_after(Duration::ZERO), [[0, 1, 2]]);
    assert!(harness.dispatch_after(linger / 2).is_empty());
    assert_eq!(harness.dispatch_after(linger / 2), [[3]]);
}

#[test]
fn after_eight_failed_keys_only_probes_start_until_one_succeeds() {
    let mut harness = Harness::new(DmuxSettings::with_size(8), None);
    harness.admit(0..40);
    assert_eq!(harness.dispatch_after(Duration::ZERO).len(), 8);
    harness.finish_all(&Err(Failure::outage("down")));
    assert!(harness.dispatch_after(Duration::ZERO).is_empty());
    assert_eq!(harness.dispatch_after(RETRY_DELAY).len(), 4);
    harness.finish_all(&Ok(()));
    assert_eq!(harness.dispatch_after(Duration::ZERO).len(), 8);
}
