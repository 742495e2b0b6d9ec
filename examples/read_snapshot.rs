//! Reads a job's merged snapshot, and restores from it at another parallelism.

use shardmux::emulator::Emulator;
use shardmux::{Fetched, Fetcher, SourceSettings, StateStore, Subtask};

/// Runs each subtask until it is caught up, and gives the number of records.
async fn catch_up(kinesis: &Emulator, store: &StateStore, parallelism: u32) -> shardmux::Result<usize> {
    let mut count = 0;
    for index in 0..parallelism {
        let builder =
            Fetcher::builder(store.clone()).aws(&kinesis.sdk_config()).source(SourceSettings::for_stream("orders"));
        let fetcher = builder.subtask(Subtask::new(index, parallelism)?).until_caught_up(true).start().await?;
        while let Some(fetched) = fetcher.next().await? {
            if let Fetched::Records(records) = fetched {
                count += records.len();
                fetcher.acknowledge(&records);
            }
        }
    }
    Ok(count)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (kinesis, folder) = (Emulator::start().await?, tempfile::tempdir()?);
    let store = StateStore::folder(folder.path())?;
    kinesis.create_stream("orders", 4);

    for (parallelism, written) in [(2, 100), (3, 30)] {
        (0..written).for_each(|key| drop(kinesis.put("orders", &key.to_string(), b"order")));
        let read = catch_up(&kinesis, &store, parallelism).await?;
        println!("{parallelism} subtasks read {read} records, and stored:");
        for shard in store.load().await?.shards() {
            println!("  {} at {}", shard.shard(), shard.sequence().map_or("its start", |sequence| sequence.as_str()));
        }
        anyhow::ensure!(read == written, "a restore must read only what is new");
    }
    Ok(())
}
