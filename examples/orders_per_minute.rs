//! Counts orders per minute of event time, and closes each minute when the watermark has passed it.
//!
//! The open minutes live in memory. A service would store them before it acknowledges their records.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardmux::emulator::Emulator;
use shardmux::{Event, Fetched, Fetcher, RawRecord, SourceSettings, StateStore, WatermarkSettings};

const MINUTE: i64 = 60_000;
const DISORDER: i64 = 5000;

#[derive(Serialize, Deserialize)]
struct Order {
    placed_at: i64,
}

/// Three shards whose times lie minutes apart, and one of which splits. Gives the time of each order.
fn fill(kinesis: &Emulator) -> serde_json::Result<Vec<i64>> {
    let (mut times, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    kinesis.create_stream("orders", 3);
    kinesis.limit(|limits| limits.page_records = 50);
    for (shard, minutes, step) in [(0, 0..4, 400), (1, 3..10, 2000), (2, 0..10, 700), (3, 4..10, 1500), (4, 4..10, 900)]
    {
        if shard == 3 {
            kinesis.split("orders", 0);
        }
        for time in (minutes.start * MINUTE..minutes.end * MINUTE).step_by(step) {
            let order = Order { placed_at: *times.push_mut(time + random.i64(0..=DISORDER)) };
            kinesis.put_in_shard("orders", shard, Some("shop"), &serde_json::to_vec(&order)?, None);
        }
    }
    Ok(times)
}

/// Each minute that closed, with its count, in the order of closing.
async fn count(kinesis: &Emulator) -> anyhow::Result<Vec<(i64, usize)>> {
    let (mut source, mut watermarks) = (SourceSettings::for_stream("orders"), WatermarkSettings::default());
    source.poll_interval = Duration::from_millis(20);
    (watermarks.interval, watermarks.out_of_orderness) =
        (Duration::from_millis(20), Duration::from_millis(DISORDER as u64));
    let fetcher =
        Fetcher::typed(StateStore::memory(), |record: RawRecord<'_>| Ok(Some(serde_json::from_slice(record.data())?)))
            .watermark_assigner(|_shard| |_: RawRecord<'_>, order: &Order| Some(order.placed_at))
            .aws(&kinesis.sdk_config())
            .source(source)
            .watermarks(watermarks)
            .until_caught_up(true)
            .start()
            .await?;

    let (mut open, mut closed) = (BTreeMap::<i64, usize>::new(), Vec::new());
    while let Some(fetched) = fetcher.next().await? {
        match fetched {
            Fetched::Records(orders) => {
                for order in &orders {
                    *open.entry(order.timestamp() / MINUTE).or_default() += 1;
                }
                fetcher.acknowledge(&orders);
            }
            Fetched::Event(Event::Watermark { timestamp, .. }) => {
                closed.extend(open.extract_if(..(timestamp + 1).div_euclid(MINUTE), |_, _| true))
            }
            _ => {}
        }
    }
    Ok(closed)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let kinesis = Emulator::start().await?;
    println!("{} orders over 10 minutes; the last minute stays open", fill(&kinesis)?.len());
    count(&kinesis).await?.iter().for_each(|(minute, orders)| println!("minute {minute}: {orders} orders"));
    Ok(())
}

#[tokio::test]
async fn the_counts_equal_those_computed_from_the_input() {
    let kinesis = Emulator::start().await.unwrap();
    let times = fill(&kinesis).unwrap();
    let direct: Vec<_> =
        (0..9).map(|minute| (minute, times.iter().filter(|time| *time / MINUTE == minute).count())).collect();
    assert_eq!(count(&kinesis).await.unwrap(), direct);
}
