//! The binary and the library against a bare SDK loop with the same allocator and build profile.

use crate::contest::Program::{Binary, Http, Pipe, Role};
use crate::contest::{Consumer, table};
use crate::feeder::Data;

pub const SMALL: Data = Data {
    shards: 4,
    records: 2_000_000,
    bytes: 100,
    keys: 100_000,
    page: 10_000,
    parts: 1,
    is_logs: false,
    stays_open: false,
};
pub const LARGE: Data = Data { records: 600_000, bytes: 1024, page: 5000, ..SMALL };
/// What shards that take 100 records a second give at the default `poll_interval`.
const LIVE: Data = Data { shards: 64, page: 25, records: 256_000, ..LARGE };
const FEW_LIVE: Data = Data { records: 64_000, ..LIVE };

const BARE: Consumer = Consumer::new("bare SDK loop", Role("bare"));
pub const NULL: Consumer = Consumer::new("null sink", Binary("null"));
const PIPE: Consumer = Consumer::new("lines into a pipe", Pipe);
const HTTP_V2: Consumer = Consumer::new("HTTP, version 2, batches of 100", Http)
    .with(&[("SHARDMUX_DMUX__VERSION", "2"), ("SHARDMUX_DMUX__BATCH_SIZE", "100")]);
pub const HTTP_JSON: Consumer = Consumer::new("HTTP, json, batches of 100", Http)
    .with(&[("SHARDMUX_SINK__FORMAT", "json"), ("SHARDMUX_DMUX__BATCH_SIZE", "100")]);
const FAN_OUT: Consumer =
    Consumer::new("null sink, by fan-out", Binary("null")).with(&[("SHARDMUX_SOURCE__CONSUMER", "bench")]);
const LIBRARY: Consumer =
    Consumer::new("library, 64 workers, batches of 256", Role("library")).with(&[("BATCH_SIZE", "256")]);
const FLOOR: Consumer = Consumer::new("floor: drop the body", Role("floor"));

const HTTP_DEFAULT: Consumer = Consumer::new("HTTP, a request for each record", Http);
const SINKS: [Consumer; 4] = [NULL, PIPE, HTTP_V2, HTTP_JSON];

/// `AGAINST` names another build, such as the last release's. It then runs after each of ours.
fn with_other_build(consumers: impl IntoIterator<Item = Consumer>) -> Vec<Consumer> {
    let other = std::env::var("AGAINST").ok().map(|binary| &*binary.leak());
    let mut all = Vec::new();
    for ours in consumers {
        all.push(ours);
        if let Some(binary) = other.filter(|_| !matches!(ours.program, Role(_))) {
            all.push(Consumer { name: "  the other build", binary, ..ours });
        }
    }
    all
}

fn bare_and_sinks() -> Vec<Consumer> {
    with_other_build([BARE].into_iter().chain(SINKS))
}

pub fn live() -> anyhow::Result<()> {
    table("Live", LIVE, &bare_and_sinks())?;
    table("Live, one by one", FEW_LIVE, &with_other_build([BARE, HTTP_DEFAULT])).map(drop)
}

pub fn live_over_tls() -> anyhow::Result<()> {
    let over_tls = |consumers: Vec<Consumer>| Vec::from_iter(consumers.into_iter().map(Consumer::over_tls));
    table("Live, over TLS", LIVE, &over_tls(bare_and_sinks()))?;
    table("Live, over TLS, one by one", FEW_LIVE, &over_tls(with_other_build([BARE, HTTP_DEFAULT]))).map(drop)
}

pub fn backlog() -> anyhow::Result<()> {
    table("Backlog, 100 B", SMALL, &bare_and_sinks())?;
    table("Backlog, 1 KiB", LARGE, &bare_and_sinks()).map(drop)
}

pub fn others() -> anyhow::Result<()> {
    for (title, data) in [("Live", LIVE), ("Backlog, 100 B", SMALL), ("Backlog, 1 KiB", LARGE)] {
        table(title, data, &[BARE, FAN_OUT, LIBRARY, FLOOR])?;
    }
    table("100 B, in aggregates of 100", Data { parts: 100, page: 100, ..SMALL }, &[NULL, PIPE]).map(drop)
}

pub fn scale() -> anyhow::Result<()> {
    let usual = table("4 shards, 100,000 keys", SMALL, &[NULL, LIBRARY])?;
    for (title, data) in
        [("40 shards", Data { shards: 40, ..SMALL }), ("1,000,000 keys", Data { keys: 1_000_000, ..SMALL })]
    {
        let seconds = table(title, data, &[NULL, LIBRARY])?;
        let [null, library] = [0, 1].map(|row| seconds[row] / usual[row]);
        println!("  CPU per record: {null:.2}x with the null sink, {library:.2}x with 64 workers");
    }
    const TEN_TIMES: &[(&str, &str)] = &[("BATCH_SIZE", "256"), ("WORKERS", "640")];
    table(
        "64 and 640 workers",
        SMALL,
        &[LIBRARY, Consumer::new("library, 640 workers", Role("library")).with(TEN_TIMES)],
    )
    .map(drop)
}
