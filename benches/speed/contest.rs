//! Runs consumers in turn on the same pages, and compares their records for each second of their own CPU time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use nix::libc;
use shardmux::StateStore;

use crate::common::{command, run_with};
use crate::feeder::{Addresses, Data, Feeder};
use crate::percentile;

const ROUNDS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// The binary, with this `--sink`.
    Binary(&'static str),
    /// The binary, with the feeder as its HTTP sink.
    Http,
    /// The binary, with its stdout in a pipe that is read.
    Pipe,
    /// This program in a role that prints how many records it took.
    Role(&'static str),
}

#[derive(Clone, Copy)]
pub struct Consumer {
    pub name: &'static str,
    pub program: Program,
    pub variables: &'static [(&'static str, &'static str)],
    pub uses_tls: bool,
    pub binary: &'static str,
}

pub struct Usage {
    pub cpu_seconds: f64,
    pub peak_mebibytes: f64,
}

impl Consumer {
    pub const fn new(name: &'static str, program: Program) -> Self {
        Self { name, program, variables: &[], uses_tls: false, binary: env!("CARGO_BIN_EXE_shardmux") }
    }

    pub const fn with(self, variables: &'static [(&'static str, &'static str)]) -> Self {
        Self { variables, ..self }
    }

    pub const fn over_tls(self) -> Self {
        Self { uses_tls: true, ..self }
    }

    /// It runs in `folder`, and keeps its state there.
    pub fn command(self, feeder: &Addresses, folder: &Path) -> anyhow::Result<Command> {
        let url = if self.uses_tls { &feeder.https } else { &feeder.http };
        let binary = |sink: &str| {
            let mut command = run_with(self.binary, url, "state".as_ref());
            command.args(["--until-caught-up", "--sink", sink]).env("SHARDMUX_SOURCE__POLL_INTERVAL", "0");
            command
        };
        let mut command = match self.program {
            Program::Binary(sink) => binary(sink),
            Program::Http => binary(&format!("{url}/in")),
            Program::Pipe => binary("stdout"),
            Program::Role(role) => {
                let mut command = command(std::env::current_exe()?, url);
                command.args(["as", role]);
                command
            }
        };
        // With one root to load, no consumer pays for the system's hundreds.
        std::fs::write(folder.join("root.pem"), &feeder.certificate)?;
        command.current_dir(folder).env("SSL_CERT_FILE", "root.pem").envs(self.variables.iter().copied());
        Ok(command)
    }

    /// One run, which must deliver every record.
    fn measure(self, feeder: &Addresses, data: Data) -> anyhow::Result<Usage> {
        let folder = tempfile::tempdir()?;
        let output = folder.path().join("output");
        let stdout = match self.program {
            Program::Pipe => Stdio::piped(),
            Program::Role(_) => File::create(&output)?.into(),
            Program::Binary(_) | Program::Http => Stdio::null(),
        };
        let mut child = self.command(feeder, folder.path())?.stdout(stdout).spawn()?;
        let piped = child.stdout.take().map(count_record_lines);
        let usage = wait_for(&child).context(self.name)?;
        let delivered = match self.program {
            Program::Role("floor") => data.records,
            Program::Role(_) => std::fs::read_to_string(output)?.trim().parse()?,
            Program::Pipe => piped.context("no pipe")?,
            Program::Binary(_) | Program::Http => settled_records(&folder.path().join("state"))?,
        };
        ensure!(delivered == data.records, "{} delivered {delivered} of {}", self.name, data.records);
        Ok(usage)
    }
}

pub fn wait_for(child: &Child) -> anyhow::Result<Usage> {
    let mut status = -1;
    // SAFETY: `rusage` is plain numbers, and both pointers are to live locals.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        usage
    };
    ensure!(status == 0, "the run failed");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok(Usage {
        cpu_seconds: seconds(usage.ru_utime) + seconds(usage.ru_stime),
        peak_mebibytes: usage.ru_maxrss as f64 / 1024.0,
    })
}

pub fn settled_records(state: &Path) -> anyhow::Result<usize> {
    let load = async { StateStore::folder(state)?.load().await };
    let state = tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(load))?;
    Ok(state.shards().filter_map(|shard| serde_json::json!(shard)["next_offset"].as_u64()).sum::<u64>() as usize)
}

fn count_record_lines(output: impl Read) -> usize {
    let mut output = BufReader::with_capacity(1 << 20, output);
    let mut line = Vec::new();
    let mut count = 0;
    while output.read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        count += usize::from(line.starts_with(br#"{"type":"record""#));
        line.clear();
    }
    count
}

/// Prints each consumer beside the first, and gives their median CPU seconds.
pub fn table(title: &str, data: Data, consumers: &[Consumer]) -> anyhow::Result<Vec<f64>> {
    table_with(title, data, consumers, || Ok(()))
}

/// As [`table`], with `each_round` taking a turn beside the consumers.
pub fn table_with(
    title: &str,
    data: Data,
    consumers: &[Consumer],
    mut each_round: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Vec<f64>> {
    let feeder = Feeder::start(data)?;
    let mut runs: Vec<Vec<Usage>> = consumers.iter().map(|_| Vec::new()).collect();
    for _ in 0..ROUNDS {
        for (consumer, runs) in consumers.iter().zip(&mut runs) {
            runs.push(consumer.measure(&feeder.addresses, data)?);
        }
        each_round()?;
    }

    println!(
        "\n{title}: million records per CPU second (median, lowest, highest), ratio to the first row, peak memory"
    );
    let mut medians = Vec::new();
    for (consumer, runs) in consumers.iter().zip(&runs) {
        let seconds: Vec<_> = runs.iter().map(|usage| usage.cpu_seconds).collect();
        let [median, lowest, highest] =
            [0.5, 1.0, 0.0].map(|share| data.records as f64 / percentile(&seconds, share) / 1e6);
        medians.push(percentile(&seconds, 0.5));
        let ratio = medians[0] / percentile(&seconds, 0.5);
        let peak = runs.iter().map(|usage| usage.peak_mebibytes).fold(0.0, f64::max);
        println!("  {:<40}{median:7.3}{lowest:7.3}{highest:7.3}{ratio:7.2}x{peak:6.0} MiB", consumer.name);
    }
    Ok(medians)
}
