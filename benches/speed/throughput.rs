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
const LIVE: Data = Data { shards: 64, page: 25, ..LARGE };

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

const USUAL: [Consumer; 8] = [BARE, NULL, PIPE, HTTP_V2, HTTP_JSON, FAN_OUT, LIBRARY, FLOOR];

pub fn live() -> anyhow::Result<()> {
    table("Live", LIVE, &USUAL).map(drop)
}

pub fn live_over_tls() -> anyhow::Result<()> {
    table("Live, over TLS", LIVE, &[BARE, NULL, PIPE, HTTP_V2, HTTP_JSON, FAN_OUT].map(Consumer::over_tls)).map(drop)
}

pub fn backlog() -> anyhow::Result<()> {
    table("Backlog, 100 B", SMALL, &USUAL)?;
    table("Backlog, 1 KiB", LARGE, &USUAL).map(drop)
}

/// This build beside another, such as the last release's. Above 1, this one is faster.
pub fn against(binary: &'static str) -> anyhow::Result<()> {
    for (title, data) in [("Live", LIVE), ("Backlog, 100 B", SMALL), ("Backlog, 1 KiB", LARGE)] {
        for ours in [NULL, PIPE, HTTP_V2] {
            table(title, data, &[Consumer { name: "the other build", binary, ..ours }, ours])?;
        }
    }
    Ok(())
}

pub fn others() -> anyhow::Result<()> {
    table("100 B, in aggregates of 100", Data { parts: 100, page: 100, ..SMALL }, &[NULL, PIPE])?;
    let one_by_one = [
        Consumer::new("HTTP, a request for each record", Http),
        Consumer::new("library, a call for each record", Role("library")).with(&[("BATCH_SIZE", "1")]),
    ];
    table("100 B, one by one", Data { records: 200_000, ..SMALL }, &one_by_one).map(drop)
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
    Ok(())
}
