//! The real pipeline on the embedded endpoint.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::cli::signals;
use crate::cli::tables::table;
use crate::cli::terminal::say;
use crate::dmux::{Dmux, DmuxHandle, DmuxSettings, Failure, Sink};
use crate::emulator::Emulator;
use crate::fetcher::{Fetcher, SnapshotSettings, SourceSettings};
use crate::job::page;
use crate::job::server::Token;
use crate::job::settings::Settings;
use crate::job::status::JobView;
use crate::record::{Record, Subtask};
use crate::state::StateStore;
use crate::util::{Watched, time};

const STREAM: &str = "orders";
const CUSTOMERS: u64 = 50;
const WORKERS: usize = 8;
const TIME_LIMIT: Duration = Duration::from_secs(19);
const MOST_SERVED_ORDERS: u64 = 100_000;

#[derive(Serialize, Deserialize)]
struct Order {
    customer: String,
    /// Counts the customer's orders from 0.
    n: u64,
    cents: u32,
    time: i64,
}

struct Producer<'a> {
    kinesis: &'a Emulator,
    written: u64,
}

impl Producer<'_> {
    fn write(&mut self, count: u64) {
        for serial in self.written..self.written + count {
            let customer = format!("customer-{}", serial % CUSTOMERS);
            let order =
                Order { customer, n: serial / CUSTOMERS, cents: fastrand::u32(100..20_000), time: time::local_now() };
            self.kinesis.put(
                STREAM,
                &order.customer,
                &serde_json::to_vec(&order).expect("an order holds only text and numbers"),
            );
        }
        self.written += count;
    }
}

#[derive(Default)]
struct Tally {
    times_delivered: BTreeMap<(String, u64), u64>,
    by_shard: BTreeMap<(String, u32), u64>,
    out_of_order: u64,
    failures: u64,
}

/// Takes a few milliseconds for each order, and fails now and then.
#[derive(Clone)]
struct Shop {
    subtask: u32,
    tally: Arc<Watched<Tally>>,
}

impl Sink<Record> for Shop {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        let order: Order = serde_json::from_slice(record.data()).map_err(Failure::fatal)?;
        sleep(Duration::from_millis(fastrand::u64(2..12))).await;
        self.tally.update(|tally| {
            if fastrand::u8(..100) == 0 {
                tally.failures += 1;
                return Err(Failure::retry("the demo's own made-up error"));
            }
            let is_in_order =
                order.n == 0 || tally.times_delivered.contains_key(&(order.customer.clone(), order.n - 1));
            tally.out_of_order += u64::from(!is_in_order);
            *tally.times_delivered.entry((order.customer, order.n)).or_default() += 1;
            *tally.by_shard.entry((record.raw().shard().id().into(), self.subtask)).or_default() += 1;
            Ok(())
        })
    }
}

struct Job<'a> {
    kinesis: &'a Emulator,
    store: StateStore,
    tally: Arc<Watched<Tally>>,
}

impl Job<'_> {
    async fn start(&self, parallelism: u32, until_caught_up: bool) -> crate::util::Result<Vec<DmuxHandle>> {
        let mut stages = Vec::new();
        for index in 0..parallelism {
            let brisk = Duration::from_millis(200);
            let fetcher = Fetcher::builder(self.store.clone())
                .aws(&self.kinesis.sdk_config())
                .subtask(Subtask::new(index, parallelism)?)
                .source(SourceSettings { discovery_interval: brisk, ..SourceSettings::for_stream(STREAM) })
                .snapshots(SnapshotSettings { interval: brisk, ..SnapshotSettings::default() })
                .until_caught_up(until_caught_up);
            let shop = Shop { subtask: index, tally: self.tally.clone() };
            stages.push(Dmux::new(DmuxSettings::with_size(WORKERS)).connect(fetcher.start().await?, shop)?);
        }
        Ok(stages)
    }

    async fn until_delivered(&self, count: usize) {
        self.tally.until(|tally| (tally.times_delivered.len() >= count).then_some(())).await;
    }

    fn show_deliveries(&self) -> std::io::Result<()> {
        let deliveries = self.tally.update(|tally| std::mem::take(&mut tally.by_shard));
        deliveries.iter().try_for_each(|((shard, subtask), count)| {
            say(format_args!("     subtask {subtask} delivered {count:>4} orders from {shard}"))
        })
    }
}

pub(crate) async fn tour() -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let outcome = stop.run_until_cancelled(timeout(TIME_LIMIT, scenes())).await.context("the demo was interrupted")?;
    outcome.context("the demo did not finish in time")?
}

async fn scenes() -> anyhow::Result<()> {
    let kinesis = Emulator::start().await?;
    let folder = tempfile::tempdir()?;
    let job = Job { kinesis: &kinesis, store: StateStore::folder(folder.path())?, tally: Arc::default() };
    let mut producer = Producer { kinesis: &kinesis, written: 0 };
    kinesis.create_stream(STREAM, 2);
    producer.write(2000);
    say(format_args!(
        "1. An embedded Kinesis endpoint has stream {STREAM:?}: 2 shards, {} orders of {CUSTOMERS} customers.",
        producer.written
    ))?;

    say(format_args!("2. Two subtasks read it, each with {WORKERS} workers. The sink fails on 1 try in 100."))?;
    let stages = job.start(2, false).await?;
    job.until_delivered(1000).await;
    job.show_deliveries()?;

    kinesis.split(STREAM, 0);
    producer.write(4000);
    say("3. Shard 0 splits into 2 and 3, and 4000 more orders arrive. The children wait for their parent.")?;
    job.until_delivered(4000).await;
    futures_util::future::try_join_all(stages.iter().map(DmuxHandle::stop)).await?;
    job.show_deliveries()?;

    let undelivered = producer.written - job.tally.read(|tally| tally.times_delivered.len() as u64);
    say(format_args!(
        "4. Both stop with {undelivered} orders still to deliver. Three subtasks restore from their snapshots."
    ))?;
    let stages = job.start(3, true).await?;
    futures_util::future::try_join_all(stages.iter().map(DmuxHandle::join)).await?;
    job.show_deliveries()?;

    let Tally { times_delivered, out_of_order, failures, .. } = job.tally.update(std::mem::take);
    let distinct = times_delivered.len() as u64;
    let delivered = times_delivered.values().sum::<u64>();
    let counts = [producer.written, delivered, producer.written.abs_diff(distinct), delivered - distinct, out_of_order];
    say(format_args!("\nAfter {failures} failed tries, the sink counted:\n"))?;
    say(table(["written", "delivered", "lost", "repeated", "out of order"], [counts.map(|count| count.to_string())]))?;
    ensure!(counts[2..] == [0, 0, 0], "the counts are wrong");
    Ok(say("\nFor a job's page, and an endpoint to try commands on: shardmux demo --serve")?)
}

/// Takes every order at once.
#[derive(Clone)]
struct Checkout;

impl Sink<Record> for Checkout {
    async fn consume(&mut self, _record: &Record) -> Result<(), Failure> {
        Ok(())
    }
}

/// A job for the page to show.
async fn start_shown_job(kinesis: &Emulator) -> crate::util::Result<(DmuxHandle, JobView)> {
    let brisk = Duration::from_secs(1);
    let fetcher = Fetcher::builder(StateStore::memory())
        .aws(&kinesis.sdk_config())
        .source(SourceSettings { discovery_interval: brisk, ..SourceSettings::for_stream(STREAM) })
        .snapshots(SnapshotSettings { interval: brisk, ..SnapshotSettings::default() })
        .start()
        .await?;
    let view = JobView::of_running(fetcher.handle(), &Settings::default());
    Ok((Dmux::new(DmuxSettings::default()).connect(fetcher, Checkout)?, view))
}

pub(crate) async fn serve(port: u16) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let kinesis =
        Emulator::start_on(port).await.with_context(|| format!("--port: cannot listen on 127.0.0.1:{port}"))?;
    kinesis.create_stream(STREAM, 4);
    let mut producer = Producer { kinesis: &kinesis, written: 0 };
    producer.write(200);
    let (_job, view) = start_shown_job(&kinesis).await?;
    let page = page::serve("the demo's page", (Ipv4Addr::LOCALHOST, 0).into(), view, Token::default()).await?;
    say(format_args!(
        "Stream {STREAM:?} has 4 shards and gets 10 orders a second, up to {MOST_SERVED_ORDERS}.\n\
         Ctrl-C ends it. In another terminal:\n\n  \
         export AWS_ENDPOINT_URL={} AWS_EC2_METADATA_DISABLED=true\n  \
         export AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1\n  \
         export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test\n  \
         shardmux tail {STREAM}\n  \
         shardmux run --stream {STREAM} --state \"$(mktemp -d)\"\n  \
         aws kinesis list-shards --stream-name {STREAM}\n\n\
         A job reads it already. Its page is at http://{}/",
        kinesis.url(),
        page.address
    ))?;
    while stop.run_until_cancelled(sleep(Duration::from_millis(100))).await.is_some() {
        // A visitor may have deleted the stream.
        if producer.written < MOST_SERVED_ORDERS && kinesis.has_stream(STREAM) {
            producer.write(1);
        }
    }
    Ok(())
}
