//! Hot keys, outages and the rate limit.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shardmux::Record;
use shardmux::dmux::{DistributorType, Dmux, DmuxHandle, Failure, SidelineSettings, Sink};
use tokio::time::{Instant, sleep};

use super::Job;
use crate::support::orders::{Pair, pair};
use crate::support::{ms, seeded, until, until_async};

type Answer = Box<dyn FnMut(&[Pair]) -> Result<(), Failure> + Send>;

/// A service that answers whole batches after 20 ms.
#[derive(Clone)]
pub(super) struct Service(Arc<Mutex<Seen>>);

pub(super) struct Seen {
    answer: Answer,
    busy: BTreeSet<String>,
    requests: Vec<(Instant, Vec<Pair>)>,
    taken: Vec<Pair>,
}

impl Service {
    pub fn new(answer: impl FnMut(&[Pair]) -> Result<(), Failure> + Send + 'static) -> Self {
        let seen = Seen { answer: Box::new(answer), busy: BTreeSet::new(), requests: Vec::new(), taken: Vec::new() };
        Self(Arc::new(Mutex::new(seen)))
    }

    pub fn taken(&self) -> Vec<Pair> {
        self.0.lock().taken.clone()
    }

    pub fn requests(&self) -> Vec<(Instant, Vec<Pair>)> {
        self.0.lock().requests.clone()
    }

    async fn until_taken(&self, count: usize) {
        until("the records", || self.0.lock().taken.len() >= count).await;
    }
}

impl Sink<Record> for Service {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let pairs: Vec<_> = records.iter().map(pair).collect();
        let keys: BTreeSet<_> = pairs.iter().map(|(key, _)| key.clone()).collect();
        assert!(keys.iter().all(|key| self.0.lock().busy.insert(key.clone())), "a key is in two requests");
        self.0.lock().requests.push((Instant::now(), pairs.clone()));
        sleep(ms(20)).await;
        let seen = &mut *self.0.lock();
        seen.busy.retain(|key| !keys.contains(key));
        (seen.answer)(&pairs)?;
        // A sink may take the start of a batch, and name the first record that it has not taken.
        let taken = pairs.iter().take_while(|(key, n)| !(key == "k1" && n % 7 == 6 && pairs.len() > 1)).count();
        seen.taken.extend_from_slice(&pairs[..taken]);
        if taken < pairs.len() { Err(Failure::retry("partly").at(taken)) } else { Ok(()) }
    }
}

impl Job {
    pub(super) fn parking_after(retries: u32) -> Self {
        let mut job = Self::new(1);
        let mut sideline = SidelineSettings::default();
        sideline.retries = retries;
        job.dmux.sideline = Some(sideline);
        job
    }

    pub(super) async fn deliver_to(&self, service: &Service) -> DmuxHandle {
        let fetcher = self.fetcher(0, 1).start().await.unwrap();
        Dmux::new(self.dmux.clone()).connect_with_sideline(fetcher, service.clone(), self.sideline()).unwrap()
    }

    pub(super) async fn parked_pairs(&self) -> Vec<Pair> {
        let mut parked = Vec::new();
        self.sideline().list(&shardmux::Selection::all(), |one| parked.push(pair(&one.record))).await.unwrap();
        parked
    }
}

#[test]
fn batched_keys_keep_their_order_through_retries_halving_parking_and_resizes() {
    for seed in 0..30 {
        seeded(seed, async {
            let mut job = Job::parking_after(0);
            job.dmux.batch_size = fastrand::usize(2..30);
            job.dmux.batch_per_key = [0, 2, 5][fastrand::usize(..3)];
            job.dmux.distributor_type = [DistributorType::KeyOrdered, DistributorType::Hash][fastrand::usize(..2)];
            job.stream.write(300, 3);
            let service = Service::new(|pairs| match fastrand::u8(..12) {
                _ if pairs.contains(&("k0".into(), 60)) => Err(Failure::reject("bad")),
                0 => Err(Failure::retry("500")),
                1 => Err(Failure::outage("503")),
                _ => Ok(()),
            });
            let stage = job.deliver_to(&service).await;
            until_async("all to be settled", async || {
                stage.resize(fastrand::usize(1..6)).await.unwrap();
                service.taken().len() == 260 && job.parked_pairs().await.len() == 40
            })
            .await;
            job.stream.written().assert_once_in_order(&[service.taken(), job.parked_pairs().await].concat());
            let most_of_a_key =
                |(_, pairs): &(_, Vec<Pair>)| pairs.iter().filter(|(key, _)| *key == pairs[0].0).count();
            let most = service.requests().iter().map(most_of_a_key).max().unwrap();
            let limit = if job.dmux.batch_per_key == 0 { usize::MAX } else { job.dmux.batch_per_key };
            assert_eq!(most, limit.min(job.dmux.batch_size), "seed {seed}");
        });
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_parks_nothing_is_probed_gently_and_ends_unaided() {
    for (batch_size, distributor) in
        [(1, DistributorType::KeyOrdered), (10, DistributorType::KeyOrdered), (1, DistributorType::Hash)]
    {
        let mut job = Job::parking_after(1);
        job.dmux.batch_size = batch_size;
        job.dmux.distributor_type = distributor;
        job.stream.write(200, 100);
        let start = Instant::now();
        let service = Service::new(move |_| match start.elapsed().as_secs() {
            0 => Err(Failure::outage("429").after(Duration::from_secs(10))),
            1..300 => Err(Failure::retry("401")),
            _ => Ok(()),
        });
        let _stage = job.deliver_to(&service).await;
        sleep(Duration::from_secs(299)).await;
        let seconds: Vec<_> = service.requests().iter().map(|(at, _)| (*at - start).as_secs()).collect();
        assert!(seconds.iter().all(|second| !(1..10).contains(second)), "Retry-After was not kept");
        assert!((100..500).contains(&seconds.len()), "{} requests", seconds.len());
        assert_eq!(job.parked_pairs().await, []);
        service.until_taken(200).await;
        job.stream.written().assert_once_in_order(&service.taken());
    }
}

#[tokio::test(start_paused = true)]
async fn bad_keys_among_healthy_ones_are_parked_however_many_and_however_small_the_budget() {
    fastrand::seed(1);
    for (max_buffer, batch_size, bad_in_a_row) in
        [(4 << 10, 1, 40), (4 << 10, 10, 1), (1 << 20, 50, 1), (1 << 20, 1, 100)]
    {
        let mut job = Job::parking_after(2);
        job.source.max_buffer = max_buffer;
        job.dmux.batch_size = batch_size;
        let is_bad = |n: &usize| *n < 200 && (n / bad_in_a_row).is_multiple_of(2);
        for n in 0..500 {
            job.stream.put(&format!("{}{n}", if is_bad(&n) { "bad" } else { "good" }));
        }
        let has_bad = |pairs: &[Pair]| pairs.iter().any(|(key, _)| key.starts_with("bad"));
        let service = Service::new(move |pairs| if has_bad(pairs) { Err(Failure::retry("500")) } else { Ok(()) });
        let _stage = job.deliver_to(&service).await;
        // Among eight or more failing keys, only healthy traffic shows that the keys are at fault.
        let bad = (0..500).filter(is_bad).count();
        let mut written = 500;
        while job.parked_pairs().await.len() < bad {
            assert!(written < 620, "{max_buffer} {batch_size}: bad keys are left after two minutes");
            job.stream.put(&format!("good{written}"));
            written += 1;
            sleep(ms(1000)).await;
        }
        service.until_taken(written - bad).await;
        assert!(job.parked_pairs().await.iter().all(|(key, _)| key.starts_with("bad")));
    }
}

#[tokio::test(start_paused = true)]
async fn the_rate_limit_counts_retries_and_shrinks_batches() {
    fastrand::seed(1);
    for distributor in [DistributorType::KeyOrdered, DistributorType::Hash] {
        let mut job = Job::parking_after(0);
        job.dmux.batch_size = 100;
        job.dmux.rate_limit = Some(50.0);
        job.dmux.distributor_type = distributor;
        job.stream.write(600, 600);
        let mut requests = 0;
        let service = Service::new(move |_| {
            requests += 1;
            if requests % 4 == 0 { Err(Failure::outage("503")) } else { Ok(()) }
        });
        let start = Instant::now();
        let _stage = job.deliver_to(&service).await;
        service.until_taken(600).await;
        let mut sent = 0;
        for (at, pairs) in service.requests() {
            sent += pairs.len();
            assert!(sent as f64 <= 50.0 * ((at - start).as_secs_f64() + 1.0), "{sent} after {:?}", at - start);
        }
        let took = start.elapsed();
        assert!(sent > 650 && took.as_secs_f64() < sent as f64 / 50.0 + 3.0, "{sent} in {took:?}");
    }
}
