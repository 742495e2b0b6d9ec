//! shardmux beside what users would run instead: KCL, `amazon_kclpy`, boto3 and `async-kinesis`.
//!
//! Each program prints how many records it has seen at its first, its middle and its last. The CPU of all its processes
//! is counted between the last two marks, when a JVM is warm. A JVM also prints `started` and `ready`, at its first and
//! its last processor, and reads only after a line on stdin. So all of KCL's slow starts can be waited for at once.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tempfile::TempDir;

use crate::common::{Running, command, shardmux};
use crate::contest::table;
use crate::feeder::{Data, Feeder};
use crate::percentile;
use crate::throughput::{HTTP_JSON, LARGE, NULL, SMALL};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const ROUNDS: usize = 3;
const LONGEST_WAIT: Duration = Duration::from_mins(10);
const LIVE: Data = Data { shards: 100, records: 400_000, page: 25, ..LARGE };

#[derive(Clone, Copy, PartialEq)]
enum Peer {
    Kcl,
    Kclpy,
    JavaHost,
    Python(&'static str),
}

impl Peer {
    fn name(self) -> String {
        match self {
            Self::Kcl => "KCL 3.1.3".into(),
            Self::Kclpy => "amazon_kclpy".into(),
            Self::JavaHost => "shardmux, Java".into(),
            Self::Python(library) => format!("{library}, Python"),
        }
    }

    /// The slow ones stop early.
    fn records(self, data: Data) -> usize {
        match self {
            Self::Python("shardmux") => data.records,
            Self::Kcl | Self::JavaHost if data.page > LIVE.page => data.records,
            Self::Kcl | Self::JavaHost => data.records / 2,
            Self::Kclpy | Self::Python(_) => data.records / 5,
        }
    }
}

struct Tools {
    class_path: String,
    dynamodb_url: String,
    _dynamodb: Running,
    _classes: TempDir,
}

fn python() -> PathBuf {
    Path::new(ROOT).join("target/clients/peers/bin/python")
}

impl Tools {
    fn start() -> anyhow::Result<Self> {
        let classes = tempfile::tempdir()?;
        let built = format!("{ROOT}/target/java/shardmux-kcl.jar:{ROOT}/target/java/kcl/*");
        let class_path = format!("{}:{ROOT}/java/tests:{built}", classes.path().display());
        let mut javac = Command::new("javac");
        javac.args(["-proc:none", "-cp", &class_path, "-d"]).arg(classes.path()).current_dir(ROOT);
        ensure!(
            javac.args(["benches/speed/Peer.java", "java/tests/KclRunner.java"]).status()?.success(),
            "run java/build.sh first"
        );
        let mut server = Command::new(python());
        server.arg(format!("{ROOT}/tests/support/ministack_server.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut dynamodb = Running(server.spawn()?);
        let dynamodb_url =
            BufReader::new(dynamodb.0.stdout.take().context("no pipe")?).lines().next().context("no MiniStack")??;
        Ok(Self { class_path, dynamodb_url, _dynamodb: dynamodb, _classes: classes })
    }
}

impl Drop for Tools {
    /// It must end its own child.
    fn drop(&mut self) {
        self._dynamodb.0.stdin = None;
        self._dynamodb.0.wait().ok();
    }
}

struct Mark {
    word: String,
    seconds: f64,
    cpu_seconds: f64,
    mebibytes: f64,
}

struct Run {
    process: Running,
    marks: mpsc::Receiver<Mark>,
    _folder: TempDir,
}

struct Figures {
    records_per_cpu_second: f64,
    mebibytes: f64,
    first_seconds: f64,
}

fn family_of(id: u32) -> Vec<u32> {
    let tasks = std::fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()).collect();
    let children = lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|child| child.parse().ok());
    children.flat_map(family_of).chain([id]).collect()
}

impl Run {
    fn start(peer: Peer, data: Data, feeder: &Feeder, tools: &Tools) -> anyhow::Result<Self> {
        let url = &feeder.addresses.http;
        let records = peer.records(data).to_string();
        let mut run = command(if matches!(peer, Peer::Python(_)) { python() } else { "java".into() }, url);
        let java = ["-cp", &tools.class_path, "Peer", &data.shards.to_string(), &records];
        match peer {
            Peer::Python(library) => run.args([&format!("{ROOT}/benches/speed/python_peer.py"), library, &records]),
            Peer::Kcl => run.args(java).arg("kcl"),
            Peer::Kclpy => {
                run.args(java).args(["kclpy", &format!("{} {ROOT}/benches/speed/idle_children.py", python().display())])
            }
            // It polls about as often as KCL. From 200 ms on it would also keep to AWS's 2 MiB a second, which KCL does not.
            Peer::JavaHost => {
                run.args(java).args(["shardmux", "--stream", "orders"]).env("SHARDMUX_SOURCE__POLL_INTERVAL", "199ms")
            }
        };
        let binaries = Path::new(env!("CARGO_BIN_EXE_shardmux")).parent().context("no folder")?;
        run.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH")?))
            .env("PYTHONPATH", format!("{ROOT}/python"));
        let folder = tempfile::tempdir()?;
        run.env("DYNAMODB_URL", &tools.dynamodb_url).env("AWS_DEFAULT_REGION", "us-east-1").current_dir(&folder);

        let began = Instant::now();
        let mut process = Running(run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let (id, output) = (process.0.id(), process.0.stdout.take().context("no pipe")?);
        let (sender, marks) = mpsc::channel();
        std::thread::spawn(move || {
            for word in BufReader::new(output).lines().map_while(Result::ok) {
                let seconds = began.elapsed().as_secs_f64();
                let family = family_of(id);
                let cpu_seconds = family.iter().filter_map(|id| crate::common::cpu_seconds_of(*id).ok()).sum();
                let mebibytes = family.iter().filter_map(|id| crate::common::mebibytes_of(*id, "VmRSS").ok()).sum();
                sender.send(Mark { word, seconds, cpu_seconds, mebibytes }).ok();
            }
        });
        Ok(Self { process, marks, _folder: folder })
    }

    fn next_mark(&self) -> anyhow::Result<Mark> {
        self.marks.recv_timeout(LONGEST_WAIT).context("a peer has ended or stalled")
    }

    /// Gives when the first processor started.
    fn wait_until_ready(&self) -> anyhow::Result<f64> {
        let started = self.wait_for("started")?.seconds;
        self.wait_for("ready")?;
        Ok(started)
    }

    /// KCL's logger prints lines of its own.
    fn wait_for(&self, word: &str) -> anyhow::Result<Mark> {
        loop {
            let mark = self.next_mark()?;
            if mark.word == word {
                return Ok(mark);
            }
        }
    }

    fn measure(mut self) -> anyhow::Result<Figures> {
        self.process.0.stdin.as_mut().context("no pipe")?.write_all(b"\n")?;
        let mut marks = Vec::new();
        while marks.len() < 3 {
            let mark = self.next_mark()?;
            marks.extend(mark.word.parse::<f64>().map(|records| (records, mark)));
        }
        let [(_, first), (before, middle), (after, last)] = &marks[..] else { unreachable!() };
        Ok(Figures {
            records_per_cpu_second: (after - before) / (last.cpu_seconds - middle.cpu_seconds),
            mebibytes: last.mebibytes,
            first_seconds: first.seconds,
        })
    }
}

fn print_row(peer: Peer, runs: &[Figures]) {
    let median = |figure: fn(&Figures) -> f64| percentile(&runs.iter().map(figure).collect::<Vec<_>>(), 0.5);
    let (rate, mebibytes) = (median(|run| run.records_per_cpu_second), median(|run| run.mebibytes));
    println!("  {:<24}{rate:10.0}{mebibytes:8.0} MiB{:8.2} s", peer.name(), median(|run| run.first_seconds));
}

fn open_feeder(data: Data) -> anyhow::Result<Feeder> {
    Feeder::start(Data { stays_open: true, ..data })
}

pub fn side_by_side() -> anyhow::Result<()> {
    let tools = Tools::start()?;
    let mut cases = Vec::new();
    for (title, data) in [("Live, 100 shards", LIVE), ("Backlog, 100 B", SMALL), ("Backlog, 1 KiB", LARGE)] {
        let feeder = open_feeder(data)?;
        let on_kcl = [Run::start(Peer::Kcl, data, &feeder, &tools)?, Run::start(Peer::Kclpy, data, &feeder, &tools)?];
        cases.push((title, data, feeder, on_kcl));
    }
    let all_on_kcl = cases.iter().flat_map(|(.., on_kcl)| on_kcl);
    let mut starts = all_on_kcl.map(Run::wait_until_ready).collect::<anyhow::Result<Vec<_>>>()?.into_iter();

    for (title, data, feeder, on_kcl) in cases {
        println!(
            "\n{title}: records per CPU second, memory, and the time to the first record (for KCL, the first processor)"
        );
        for ((peer, run), first_seconds) in [Peer::Kcl, Peer::Kclpy].into_iter().zip(on_kcl).zip(&mut starts) {
            print_row(peer, &[Figures { first_seconds, ..run.measure()? }]);
        }
        print_row(Peer::JavaHost, &[Run::start(Peer::JavaHost, data, &feeder, &tools)?.measure()?]);
        let in_python = ["boto3", "async-kinesis", "shardmux"].map(Peer::Python);
        let mut runs = in_python.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for (peer, runs) in in_python.into_iter().zip(&mut runs) {
                runs.push(Run::start(peer, data, &feeder, &tools)?.measure()?);
            }
        }
        for (peer, runs) in in_python.into_iter().zip(&runs) {
            print_row(peer, runs);
        }
        table("The binary", data, &[NULL, HTTP_JSON])?;
    }
    Ok(())
}

/// Each shard gives ten records of 1 KiB in each poll.
pub fn memory() -> anyhow::Result<()> {
    let tools = Tools::start()?;
    for shards in [100, 1000] {
        let data = Data { shards, records: shards * 400, page: 10, ..LARGE };
        let feeder = open_feeder(data)?;
        println!("\n{shards} shards: records per CPU second, memory, and the time to the first record");
        for peer in [Peer::Kcl, Peer::JavaHost, Peer::Python("boto3"), Peer::Python("shardmux")] {
            print_row(peer, &[Run::start(peer, data, &feeder, &tools)?.measure()?]);
        }
        let state = tempfile::tempdir()?;
        let binary = Running(shardmux(&feeder.addresses.http, state.path()).args(["--sink", "null"]).spawn()?);
        std::thread::sleep(Duration::from_secs(8));
        println!("  the binary peaks at {:.0} MiB", binary.mebibytes("VmHWM")?);
    }
    Ok(())
}
