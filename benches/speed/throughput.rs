//! Records for each second of a consumer's own CPU time.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use nix::libc;
use shardmux::StateStore;

use crate::common::{Running, command, shardmux};
use crate::feeder::Data;
use crate::percentile;

const ROUNDS: usize = 5;
const SMALL: Data = Data { shards: 4, records: 2_000_000, bytes: 100, keys: 100_000, page: 10_000, parts: 1 };
const LARGE: Data = Data { records: 600_000, bytes: 1024, page: 5000, ..SMALL };

#[derive(Clone, Copy, PartialEq)]
enum Consumer {
    Bare { mimalloc: bool },
    Floor,
    Null,
    FanOut,
    Lines(Outlet),
    Http { batch_size: usize },
    Library { mimalloc: bool, batch_size: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outlet {
    DevNull,
    Pipe,
    File,
}

use Consumer::{Bare, FanOut, Floor, Http, Library, Lines, Null};

const BASELINE: Consumer = Bare { mimalloc: false };
const LIBRARY: Consumer = Library { mimalloc: true, batch_size: 256 };

impl Consumer {
    fn name(self) -> String {
        let allocator = |mimalloc| if mimalloc { "mimalloc" } else { "system allocator" };
        match self {
            Bare { mimalloc } => format!("bare SDK loop, {}", allocator(mimalloc)),
            Floor => "floor: drop the body".into(),
            Null => "binary, null sink".into(),
            FanOut => "binary, null sink, fan-out".into(),
            Lines(outlet) => format!("binary, JSON lines, stdout to {outlet:?}"),
            Http { batch_size } => format!("binary, HTTP, batches of {batch_size}"),
            Library { mimalloc, batch_size } => format!("64 workers, batches of {batch_size}, {}", allocator(mimalloc)),
        }
    }

    fn command(self, url: &str, state: &Path) -> anyhow::Result<Command> {
        let is_binary = matches!(self, Null | FanOut | Lines(_) | Http { .. });
        let mut command = if is_binary { shardmux(url, state) } else { command(std::env::current_exe()?, url) };
        command.args(is_binary.then_some("--until-caught-up")).env("SHARDMUX_SOURCE__POLL_INTERVAL", "0");
        command.envs(
            matches!(self, Floor | Bare { mimalloc: true } | Library { mimalloc: true, .. })
                .then_some(("MIMALLOC", "1")),
        );
        match self {
            Bare { .. } => command.args(["as", "bare"]),
            Floor => command.args(["as", "floor"]),
            Library { batch_size, .. } => {
                command.args(["as", "library"]).arg(state).env("BATCH_SIZE", batch_size.to_string())
            }
            Null => command.args(["--sink", "null"]),
            FanOut => command.args(["--sink", "null", "--consumer", "bench"]),
            Lines(_) => command.args(["--sink", "stdout"]),
            Http { batch_size } => {
                command.args(["--sink", &format!("{url}/in")]).env("SHARDMUX_DMUX__BATCH_SIZE", batch_size.to_string())
            }
        };
        Ok(command)
    }

    /// CPU seconds and peak mebibytes of one run, which must deliver every record.
    fn measure(self, url: &str, data: Data) -> anyhow::Result<(f64, f64)> {
        let folder = tempfile::tempdir()?;
        let (state, output) = (folder.path().join("state"), folder.path().join("output"));
        let stdout = match self {
            Lines(Outlet::DevNull) => Stdio::null(),
            Lines(Outlet::Pipe) => Stdio::piped(),
            _ => File::create(&output)?.into(),
        };
        let mut child = self.command(url, &state)?.stdout(stdout).spawn()?;
        let (id, piped) = (child.id(), child.stdout.take().map(count_record_lines));
        // SAFETY: `rusage` is plain numbers, and both pointers are to live locals.
        let (status, usage) = unsafe {
            let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
            libc::wait4(id as i32, &mut status, 0, &mut usage);
            (status, usage)
        };
        ensure!(status == 0, "{} failed", self.name());
        let delivered = match self {
            Floor => data.records,
            Bare { .. } | Library { .. } => std::fs::read_to_string(output)?.trim().parse()?,
            Lines(Outlet::Pipe) => piped.context("no pipe")?,
            Lines(Outlet::File) => count_record_lines(File::open(output)?),
            Null | FanOut | Http { .. } | Lines(Outlet::DevNull) => {
                let state = tokio::task::block_in_place(|| {
                    tokio::runtime::Handle::current().block_on(async { StateStore::folder(state)?.load().await })
                })?;
                state.shards().filter_map(|shard| serde_json::json!(shard)["next_offset"].as_u64()).sum::<u64>()
                    as usize
            }
        };
        ensure!(delivered == data.records, "{} delivered {delivered} of {}", self.name(), data.records);
        let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
        Ok((seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss as f64 / 1024.0))
    }
}

fn count_record_lines(output: impl std::io::Read) -> usize {
    let lines = BufReader::with_capacity(1 << 16, output).split(b'\n').map_while(Result::ok);
    lines.filter(|line| line.starts_with(br#"{"type":"record""#)).count()
}

/// Runs the consumers in turn, round after round, and prints each beside the first. Gives their median rates.
fn table(title: &str, data: Data, consumers: &[Consumer]) -> anyhow::Result<Vec<f64>> {
    let mut feeder = Command::new(std::env::current_exe()?);
    let mut feeder = Running(
        feeder
            .args(["as", "feeder", &serde_json::to_string(&data)?])
            .env("MIMALLOC", "1")
            .stdout(Stdio::piped())
            .spawn()?,
    );
    let url = BufReader::new(feeder.0.stdout.take().context("no pipe")?)
        .lines()
        .next()
        .context("the feeder did not start")??;
    let mut samples = vec![(Vec::new(), 0.0f64); consumers.len()];
    for _ in 0..ROUNDS {
        for (consumer, (rates, peak)) in consumers.iter().zip(&mut samples) {
            let (seconds, mebibytes) = consumer.measure(&url, data)?;
            rates.push(data.records as f64 / seconds / 1e6);
            *peak = peak.max(mebibytes);
        }
    }
    println!(
        "\n{title}: million records per CPU second (median, lowest, highest), ratio to the first row, peak memory"
    );
    let medians: Vec<_> = samples.iter().map(|(rates, _)| percentile(rates, 0.5)).collect();
    for ((consumer, (rates, peak)), median) in consumers.iter().zip(&samples).zip(&medians) {
        let (lowest, highest, ratio) = (percentile(rates, 0.0), percentile(rates, 1.0), median / medians[0]);
        println!("  {:<46}{median:7.3}{lowest:7.3}{highest:7.3}{ratio:7.2}x{peak:6.0} MiB", consumer.name());
    }
    Ok(medians)
}

pub fn compare() -> anyhow::Result<()> {
    let on_system = Library { mimalloc: false, batch_size: 256 };
    let consumers = [
        BASELINE,
        Bare { mimalloc: true },
        Floor,
        Null,
        Lines(Outlet::DevNull),
        Lines(Outlet::Pipe),
        Lines(Outlet::File),
        LIBRARY,
        on_system,
        FanOut,
    ];
    table("100 B", SMALL, &consumers)?;
    table("1 KiB", LARGE, &consumers)?;
    table("100 B, in aggregates of 100", Data { parts: 100, page: 100, ..SMALL }, &[Null, Lines(Outlet::DevNull)])?;
    let one_by_one = [Http { batch_size: 1 }, Http { batch_size: 100 }, Library { mimalloc: true, batch_size: 1 }];
    table("100 B, with a request or call for each record or batch", Data { records: 200_000, ..SMALL }, &one_by_one)
        .map(drop)
}

pub fn scale() -> anyhow::Result<()> {
    let usual = table("4 shards, 100,000 keys", SMALL, &[Null, LIBRARY])?;
    for (title, data) in
        [("40 shards", Data { shards: 40, ..SMALL }), ("1,000,000 keys", Data { keys: 1_000_000, ..SMALL })]
    {
        let rates = table(title, data, &[Null, LIBRARY])?;
        println!(
            "  CPU per record: {:.2}x with the null sink, {:.2}x with 64 workers",
            usual[0] / rates[0],
            usual[1] / rates[1]
        );
    }
    Ok(())
}
