//! Runs the binary's archive on storage and streams of the caller's, so that the chaos test can reach it.

use crate::dmux::{Dmux, DmuxHandle, DmuxSettings};
use crate::fetcher::FetcherBuilder;
use crate::fleet::{self, FleetSettings};
use crate::model::Result;
use crate::model::lenient::read_table;
use crate::rules::Pricing;
use crate::sinks::{ArchiveSettings, ArchiveSink, JobSettings, Shelf};
use crate::state::Storage;

/// Starts the subtask of `builder`, or a member of `fleet`, with the archive that the table `sink` describes.
pub async fn archive(
    builder: FetcherBuilder,
    fleet: Option<FleetSettings>,
    sink: &serde_json::Value,
    files: impl Storage,
) -> Result<DmuxHandle> {
    let settings = read_table::<ArchiveSettings>("sink.", sink)?.checked()?;
    let subtask = builder.subtask;
    let (fetcher, launcher) = builder.open(Pricing::BY_SHARD).await?;
    let process = launcher.process.clone();
    let job = JobSettings {
        store: &process.store,
        source: &process.settings.source,
        watermarks: &process.settings.watermarks,
        drain_timeout: FleetSettings::default().drain_timeout,
    };
    // Virtual time waits only for the threads of its own runtime. It would race ahead of any others.
    let encoders = tokio::runtime::Handle::current();
    let sink = ArchiveSink::open(&settings, Shelf::on_storage(&settings.path, files), &job, encoders).await?;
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
