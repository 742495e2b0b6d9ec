//! The binary at default settings on the embedded endpoint: its start, its delay, and its cost at rest.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use shardmux::emulator::Emulator;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::common::{Running, shardmux};
use crate::percentile;

const PATIENCE: Duration = Duration::from_secs(30);

async fn stream(shards: usize) -> anyhow::Result<(Emulator, tempfile::TempDir)> {
    let kinesis = Emulator::start().await?;
    kinesis.create_stream("orders", shards);
    Ok((kinesis, tempfile::tempdir()?))
}

/// The process, and when each record line came.
fn watch(command: &mut Command) -> anyhow::Result<(Running, mpsc::UnboundedReceiver<Instant>)> {
    let (mut running, (sender, arrivals)) =
        (Running(command.stdout(Stdio::piped()).spawn()?), mpsc::unbounded_channel());
    let lines = BufReader::new(running.0.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
    std::thread::spawn(move || {
        lines.filter(|line| line.starts_with(r#"{"type":"record""#)).try_for_each(|_| sender.send(Instant::now()))
    });
    Ok((running, arrivals))
}

async fn milliseconds_to_next(arrivals: &mut mpsc::UnboundedReceiver<Instant>, since: Instant) -> anyhow::Result<f64> {
    Ok((timeout(PATIENCE, arrivals.recv()).await?.context("the process ended")? - since).as_secs_f64() * 1000.0)
}

pub async fn start_to_first_record() -> anyhow::Result<()> {
    let mut times = Vec::new();
    for _ in 0..21 {
        let (kinesis, state) = stream(4).await?;
        for key in 0..40 {
            kinesis.put("orders", &key.to_string(), b"order");
        }
        let (began, (_running, mut arrivals)) = (Instant::now(), watch(&mut shardmux(kinesis.url(), state.path()))?);
        times.push(milliseconds_to_next(&mut arrivals, began).await?);
    }
    println!(
        "\nstart to first record: median {:.0} ms, highest {:.0} ms",
        percentile(&times, 0.5),
        percentile(&times, 1.0)
    );
    Ok(())
}

pub async fn put_to_sink() -> anyhow::Result<()> {
    for (name, flags) in [("polling every 250 ms", &[][..]), ("fan-out", &["--consumer", "bench"])] {
        let ((kinesis, state), mut puts, mut delays) = (stream(1).await?, Vec::new(), Vec::new());
        let (_running, mut arrivals) = watch(shardmux(kinesis.url(), state.path()).args(flags))?;
        kinesis.put("orders", "warm-up", b"order");
        milliseconds_to_next(&mut arrivals, Instant::now()).await?;
        for _ in 0..500 {
            sleep(Duration::from_millis(fastrand::u64(1..80))).await;
            puts.push(Instant::now());
            kinesis.put("orders", "customer", b"order");
        }
        for put in puts {
            delays.push(milliseconds_to_next(&mut arrivals, put).await?);
        }
        println!(
            "put to sink, {name}: median {:.1} ms, 99th percentile {:.1} ms",
            percentile(&delays, 0.5),
            percentile(&delays, 0.99)
        );
    }
    Ok(())
}

pub async fn idle_shards() -> anyhow::Result<()> {
    const WINDOW: Duration = Duration::from_secs(30);

    let ((kinesis, state), (sender, mut polls)) = (stream(1000).await?, mpsc::unbounded_channel());
    let running = Running(shardmux(kinesis.url(), state.path()).stdout(Stdio::null()).spawn()?);
    sleep(Duration::from_secs(5)).await;
    let before = running.cpu_seconds()?;
    kinesis.on_call(move |call| (call.operation == "GetRecords").then(|| sender.send(())).and(None));
    sleep(WINDOW).await;
    polls.close();
    let (cores, rate) =
        ((running.cpu_seconds()? - before) / WINDOW.as_secs_f64(), polls.len() as f64 / WINDOW.as_secs_f64());
    println!(
        "\n1,000 idle shards: peak {:.0} MiB, {cores:.2} cores, {rate:.0} polls a second",
        running.mebibytes("VmHWM")?
    );
    Ok(())
}
