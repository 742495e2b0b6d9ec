//! A fleet that appends to one Iceberg table in a folder, with merges and expiry all the while.

use std::collections::BTreeSet;

use anyhow::ensure;
use shardmux::emulator::Emulator;
use tokio::time::sleep;

use crate::common::shardmux;
use crate::fleet::Fleet;
use crate::stream::{KEYS, RECORDS_PER_TICK, Shards, TICK, TICKS_PER_DISTURBANCE};
use crate::support::iceberg::IcebergTable;

pub async fn soak(ticks: u64) -> anyhow::Result<()> {
    let (kinesis, folder) = (Emulator::start().await?, tempfile::tempdir()?);
    let mut shards = Shards::create(&kinesis);
    let table = IcebergTable::in_folder(&folder.path().join("lake"));
    let (endpoint, state, sink) =
        (kinesis.url().to_owned(), folder.path().join("state"), format!("iceberg:{}", table.location));
    let mut fleet = Fleet::new(move || {
        let mut command = shardmux(&endpoint, &state);
        command.args(["--sink", &sink]);
        command.envs([("SHARDMUX_SINK__COMMIT_INTERVAL", "1s"), ("SHARDMUX_SINK__KEEP_SNAPSHOTS", "20")]);
        command
    });
    for tick in 1..=ticks {
        fleet.supervise()?;
        for serial in (tick - 1) * RECORDS_PER_TICK..tick * RECORDS_PER_TICK {
            kinesis.put("orders", &(serial % KEYS).to_string(), format!(r#"{{"n": {}}}"#, serial / KEYS).as_bytes());
        }
        sleep(TICK).await;
        if tick % TICKS_PER_DISTURBANCE == 0 {
            fleet.disturb()?;
            if fastrand::u8(..5) == 0 {
                shards.reshard(&kinesis);
            }
        }
    }

    let written = (ticks * RECORDS_PER_TICK) as usize;
    println!("{written} records and {} reshards; {} rows were stored before the end", shards.reshards, table.count());
    println!("a fleet with {}", tokio::task::block_in_place(|| fleet.catch_up())?);
    let rows = table.pairs();
    let distinct = rows.iter().collect::<BTreeSet<_>>().len();
    println!("{} commits: {} lost, {} twice", table.version() - 1, written - distinct, rows.len() - distinct);
    ensure!(distinct == written && rows.len() == written, "a promise was broken");
    Ok(())
}
