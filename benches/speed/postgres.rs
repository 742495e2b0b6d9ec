//! Rows a second into PostgreSQL, beside `COPY` and two consumers in Python. `tests/clients/install.sh` installs Python's packages.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::ensure;
use shardmux::emulator::Emulator;
use tokio::time::sleep;

use crate::common::{Running, command, shardmux};
use crate::contest::wait_for;
use crate::feeder::{Data, Feeder};
use crate::percentile;
use crate::postgres_server::Postgres;
use crate::throughput::SMALL;

const ROUNDS: usize = 3;
const BACKLOG: Data = Data { records: 600_000, ..SMALL };
const FRESH_TABLES: &str = r#"
    DROP TABLE IF EXISTS orders, positions, shardmux_positions;
    CREATE TABLE orders (
        _sequence text, _shard text, "order" bigint, status text, cents integer, PRIMARY KEY (_shard, _sequence));
    CREATE TABLE positions (shard text PRIMARY KEY, sequence text)"#;

/// The CPU time of the server's sessions that have ended.
fn server_seconds(database: &Postgres) -> anyhow::Result<f64> {
    let others = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'writer'";
    while database.as_admin(others) != "0" {}
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", database.process_id()))?;
    Ok(stat.split(' ').skip(15).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

/// Gives the rows a second of `load`, which must store `rows` into fresh tables.
fn rate(database: &Postgres, rows: usize, load: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<f64> {
    database.sql(FRESH_TABLES);
    database.as_admin("CHECKPOINT");
    let began = Instant::now();
    load()?;
    let seconds = began.elapsed().as_secs_f64();
    ensure!(database.sql("SELECT count(*) FROM orders") == rows.to_string(), "rows are missing");
    Ok(rows as f64 / seconds)
}

pub fn backlog() -> anyhow::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (database, feeder, folder) = (Postgres::start(), Feeder::start(BACKLOG)?, tempfile::tempdir()?);
    let file = folder.path().join("rows").display().to_string();
    let python = |unit: &str, rows: usize| {
        let mut python: Command = command(root.join("target/clients/python/bin/python"), &feeder.addresses.http);
        python.arg(root.join("benches/speed/postgres_consumer.py")).args([&database.url(), unit, &rows.to_string()]);
        rate(&database, rows, || wait_for(&python.spawn()?).map(drop))
    };
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let mut run = shardmux(&feeder.addresses.http, &folder.path().join(round.to_string()));
        run.args(["--until-caught-up", "--sink", &database.url(), "--table", "orders"]);
        run.env("SHARDMUX_SOURCE__POLL_INTERVAL", "0");
        let server_before = server_seconds(&database)?;
        let mut own_seconds = 0.0;
        let ours = rate(&database, BACKLOG.records, || {
            own_seconds = wait_for(&run.spawn()?)?.cpu_seconds;
            Ok(())
        })?;
        let cpu_share = own_seconds / (server_seconds(&database)? - server_before);
        database.sql(&format!("\\copy orders to '{file}'"));
        let copy = rate(&database, BACKLOG.records, || {
            database.sql(&format!("\\copy orders from '{file}'"));
            Ok(())
        })?;
        rounds.push([ours, copy, python("page", 100_000)?, python("record", 5000)?, cpu_share]);
    }
    let median = |column: usize| percentile(&rounds.iter().map(|round| round[column]).collect::<Vec<_>>(), 0.5);
    println!("\nPostgreSQL: rows a second, and shardmux's ratio to each");
    for (column, name) in ["shardmux", "psql's COPY", "Python, by page", "Python, by record"].iter().enumerate() {
        println!("  {name:<20}{:9.0}{:8.2}x", median(column), median(0) / median(column));
    }
    println!("  shardmux takes {:.2} times the server's CPU", median(4));
    Ok(())
}

/// From the put of a record until a reader sees its row. The reader asks every 2 ms.
pub async fn visibility() -> anyhow::Result<()> {
    const RECORDS: usize = 1000;
    const SHARDS: usize = 4;

    let (database, kinesis, state) = (Postgres::start(), Emulator::start().await?, tempfile::tempdir()?);
    database.sql("CREATE TABLE orders (n integer PRIMARY KEY)");
    kinesis.create_stream("orders", SHARDS);
    let _run =
        Running(shardmux(kinesis.url(), state.path()).args(["--sink", &database.url(), "--table", "orders"]).spawn()?);
    let (client, connection) = tokio_postgres::connect(&database.url(), tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    sleep(Duration::from_secs(2)).await;
    let mut unseen = std::collections::BTreeMap::new();
    let mut delays = Vec::new();
    let mut written = 0;
    while delays.len() < RECORDS {
        if written < RECORDS as i32 && fastrand::u8(..5) == 0 {
            kinesis.put("orders", &written.to_string(), format!(r#"{{"n": {written}}}"#).as_bytes());
            unseen.insert(written, Instant::now());
            written += 1;
        }
        for row in client.query("SELECT n FROM orders WHERE n = ANY($1)", &[&Vec::from_iter(unseen.keys())]).await? {
            delays.extend(unseen.remove(&row.get(0)).map(|put| put.elapsed().as_secs_f64() * 1000.0));
        }
        sleep(Duration::from_millis(2)).await;
    }
    let [median, high] = [0.5, 0.99].map(|share| percentile(&delays, share));
    println!("put to visible row, with the wait for a poll: median {median:.0} ms, 99th percentile {high:.0} ms");
    Ok(())
}
