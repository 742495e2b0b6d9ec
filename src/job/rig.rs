//! Runs the binary's archive and state commands on storage and streams of the caller's, so that the chaos test can reach them.

use crate::dmux::{Dmux, DmuxHandle, DmuxSettings};
use crate::fetcher::FetcherBuilder;
use crate::fleet::{self, FleetSettings};
use crate::memory::MemoryCost;
use crate::record::StartFrom;
use crate::sinks::{ArchiveSettings, ArchiveSink, FileStore, JobSettings, SinkSettings};
use crate::source::Listing;
use crate::state::{StateStore, Storage};
use crate::util::lenient::read_table;
use crate::util::{Error, Result};

/// What `state reset` does once it is confirmed.
pub async fn reset(store: &StateStore, stream: &str, listing: &Listing, to: StartFrom) -> Result<()> {
    let start = listing.oldest_start(stream).moved_to(to, &listing.shards);
    let start = start.map_err(|problem| Error::setting("--to", problem))?;
    store.start_generation(vec![start], Vec::new()).await.map(drop)
}

/// What `state switch-sink` does at the time `now`, for the sink that the table `sink` describes.
pub async fn switch_sink(store: &StateStore, sink: &serde_json::Value, now: i64) -> Result<()> {
    store.switch_destination(&SinkSettings::read(sink)?.destination_id()?, now).await
}

/// Starts the subtask of `builder`, or a member of `fleet`, with the archive that the table `sink` describes.
pub async fn archive(
    mut builder: FetcherBuilder,
    fleet: Option<FleetSettings>,
    sink: &serde_json::Value,
    files: impl Storage,
) -> Result<DmuxHandle> {
    let settings = read_table::<ArchiveSettings>("sink.", sink)?.checked()?;
    builder.identity.destination = Some(SinkSettings::Archive(settings.clone()).destination_id()?);
    let subtask = builder.subtask;
    let (fetcher, launcher) = builder.open(MemoryCost::BY_SHARD).await?;
    let process = launcher.process.clone();
    let job = JobSettings {
        store: &process.store,
        source: &process.settings.source,
        watermarks: &process.settings.watermarks,
        drain_timeout: FleetSettings::default().drain_timeout,
    };
    // Virtual time waits only for the threads of its own runtime. It would race ahead of any others.
    let encoders = tokio::runtime::Handle::current();
    let sink = ArchiveSink::open(&settings, FileStore::on_storage(&settings.path, files), &job, encoders).await?;
    let stage = sink.connect(Dmux::new(DmuxSettings::with_size(4)), fetcher)?;
    match fleet {
        Some(fleet) => fleet::join(launcher, subtask.parallelism, fleet).await?,
        None => launcher.run_fixed(subtask).await?,
    }
    let running = stage.clone();
    tokio::spawn(async move {
        if running.join().await.is_ok() {
            sink.mark_until_stop_deadline().await;
        }
    });
    Ok(stage)
}
