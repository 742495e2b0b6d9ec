//! Two fleets that write to one PostgreSQL, while it crashes: one inserts the records, and one keeps their sums.

use std::process::Command;

use anyhow::ensure;
use shardmux::emulator::Emulator;
use tokio::time::sleep;

use crate::common::shardmux;
use crate::fleet::Fleet;
use crate::postgres_server::Postgres;
use crate::stream::{KEYS, RECORDS_PER_TICK, Shards, TICK, TICKS_PER_DISTURBANCE};

const SUM: &str = "INSERT INTO totals SELECT _key, sum(n) FROM batch GROUP BY _key ORDER BY _key
                   ON CONFLICT (customer) DO UPDATE SET total = totals.total + excluded.total";

pub async fn soak(ticks: u64) -> anyhow::Result<()> {
    let (mut database, kinesis, folder) = (Postgres::start(), Emulator::start().await?, tempfile::tempdir()?);
    database.sql("CREATE TABLE orders (id bigserial, _key text, n bigint)");
    database.sql("CREATE TABLE totals (customer text PRIMARY KEY, total bigint)");
    let mut shards = Shards::create(&kinesis);
    let fleet = |table: &'static str, variables: &'static [(&str, &str)]| {
        let (endpoint, state, url) = (kinesis.url().to_owned(), folder.path().join(table), database.url());
        Fleet::new(move || {
            let mut command: Command = shardmux(&endpoint, &state);
            command.args(["--sink", &url, "--table", table]).envs(variables.iter().copied());
            command
        })
    };
    let summing =
        &[("SHARDMUX_SINK__STATEMENT", SUM), ("SHARDMUX_SINK__COLUMNS", r#"[{"name": "n", "type": "int64"}]"#)];
    let mut fleets = [fleet("orders", &[]), fleet("totals", summing)];
    let (mut restarts, mut sum) = (0, 0);
    for tick in 1..=ticks {
        fleets.iter_mut().try_for_each(Fleet::supervise)?;
        for serial in (tick - 1) * RECORDS_PER_TICK..tick * RECORDS_PER_TICK {
            kinesis.put("orders", &(serial % KEYS).to_string(), format!(r#"{{"n": {}}}"#, serial / KEYS).as_bytes());
            sum += serial / KEYS;
        }
        sleep(TICK).await;
        if tick % TICKS_PER_DISTURBANCE > 0 {
            continue;
        }
        fleets.iter_mut().try_for_each(Fleet::disturb)?;
        match fastrand::u8(..20) {
            0..4 => shards.reshard(&kinesis),
            4 => {
                database.crash();
                tokio::task::block_in_place(|| database.resume());
                restarts += 1;
            }
            _ => {}
        }
    }

    let written = ticks * RECORDS_PER_TICK;
    println!("{written} records, {} reshards, {restarts} crashes of the database", shards.reshards);
    println!("{} rows were stored before the end", database.sql("SELECT count(*) FROM orders"));
    for fleet in &mut fleets {
        println!("a fleet with {}", tokio::task::block_in_place(|| fleet.catch_up())?);
    }
    let rows = database.sql("SELECT count(*) FROM orders");
    let misplaced = database.sql(
        "SELECT count(*) FROM (SELECT n, rank() OVER (PARTITION BY _key ORDER BY id) FROM orders) ranked WHERE n <> rank - 1",
    );
    let total = database.sql("SELECT sum(total) FROM totals");
    println!("{rows} rows, {misplaced} lost, repeated or out of order; a sum of {total}, where {sum} is right");
    ensure!(rows == written.to_string() && misplaced == "0" && total == sum.to_string(), "a promise was broken");
    Ok(())
}
