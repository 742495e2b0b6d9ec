//! What decoding, a filter and the archive cost, against the work that nobody could do without.

use std::hint::black_box;
use std::io::{Read, Write};

use anyhow::ensure;
use nix::sys::resource::{UsageWho, getrusage};
use serde::Deserialize;

use crate::contest::Program::{Binary, Pipe};
use crate::contest::{Consumer, table, table_with};
use crate::feeder::{Data, Feeder, envelope};
use crate::percentile;
use crate::throughput::{LARGE, NULL, SMALL};

pub const LINES: Consumer = Consumer::new("archive, zstd lines", Binary("archive:lake"));
pub const PARQUET: Consumer = Consumer::new("archive, Parquet, 2 typed columns", Binary("archive:lake")).with(&[
    ("SHARDMUX_SINK__FORMAT", "parquet"),
    (
        "SHARDMUX_SINK__COLUMNS",
        r#"[{"name": "status", "pointer": "/status", "type": "string"}, {"name": "cents", "pointer": "/cents", "type": "int64"}]"#,
    ),
]);

/// The CPU seconds that `work` takes on this thread.
fn timed(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<f64> {
    let seconds = || {
        let time = getrusage(UsageWho::RUSAGE_THREAD).map(|usage| usage.user_time() + usage.system_time())?;
        anyhow::Ok(time.tv_sec() as f64 + time.tv_usec() as f64 / 1e6)
    };
    let before = seconds()?;
    work()?;
    Ok(seconds()? - before)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope {
    log_events: Vec<LogEvent>,
}

#[derive(Deserialize)]
struct LogEvent {
    id: String,
    timestamp: i64,
    message: String,
}

fn gunzip_and_parse(envelopes: &[Vec<u8>]) -> anyhow::Result<()> {
    let mut text = Vec::new();
    for packed in envelopes {
        text.clear();
        flate2::bufread::MultiGzDecoder::new(&packed[..]).read_to_end(&mut text)?;
        for event in serde_json::from_slice::<Envelope>(&text)?.log_events {
            black_box((event.id, event.timestamp, event.message));
        }
    }
    Ok(())
}

pub fn decoding() -> anyhow::Result<()> {
    let data = Data { records: 1_000_000, parts: 100, page: 100, is_logs: true, ..SMALL };
    let mut random = fastrand::Rng::with_seed(1);
    let envelopes =
        (0..data.records / data.parts).map(|_| envelope(&mut random, data)).collect::<Result<Vec<_>, _>>()?;
    let mut alone = Vec::new();
    let logs =
        Consumer { name: "null sink, cloudwatch-logs", ..NULL }.with(&[("SHARDMUX_SOURCE__DECODE", "cloudwatch-logs")]);
    let each_round = || timed(|| gunzip_and_parse(&envelopes)).map(|seconds| alone.push(seconds));
    let seconds = table_with("Log events of 100 B, in envelopes of 100", data, &[logs], each_round)?;
    println!("  that is {:.2} times the CPU of only gunzipping and parsing", seconds[0] / percentile(&alone, 0.5));

    let filter = Consumer { name: "null sink, a filter on one field", ..NULL }
        .with(&[("SHARDMUX_SOURCE__FILTER", r#"{"data": {"status": ["paid"]}}"#)]);
    table("A filter, 100 B", SMALL, &[NULL, filter])?;
    table("A filter, 1 KiB", LARGE, &[NULL, filter]).map(drop)
}

pub fn archiving() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let lines = folder.path().join("lines");
    let feeder = Feeder::start(LARGE)?;
    let mut print = Consumer::new("lines", Pipe).command(&feeder.addresses, folder.path())?;
    ensure!(print.stdout(std::fs::File::create(&lines)?).status()?.success(), "the lines could not be printed");
    drop(feeder);

    // A child's peak memory starts at this process's, so the lines are not kept here.
    let mut alone = Vec::new();
    let each_round = || {
        let mut file = std::fs::File::open(&lines)?;
        let mut zstd = zstd::Encoder::new(std::io::sink(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
        let mut piece = Vec::new();
        let seconds = alone.push_mut(0.0);
        while Read::by_ref(&mut file).take(1 << 20).read_to_end(&mut piece)? > 0 {
            *seconds += timed(|| Ok(zstd.write_all(&piece)?))?;
            piece.clear();
        }
        Ok(())
    };
    let seconds = table_with("An archive in a folder, 1 KiB", LARGE, &[NULL, LINES, PARQUET], each_round)?;
    let [lines, parquet] = [1, 2].map(|row| seconds[row] / (seconds[0] + percentile(&alone, 0.5)));
    println!("  lines take {lines:.2} times the CPU of the null sink plus zstd alone, and Parquet {parquet:.2} times");
    Ok(())
}
