//! Runs the archive and the state commands on storage and streams of the caller's, so that the chaos test can reach them.

use super::launch::Launch;
use super::settings::SinkTypes;
use super::status::model::{Evidence, Layout, assess};
use crate::dmux::{DmuxHandle, DmuxSettings};
use crate::fetcher::FetcherBuilder;
use crate::fleet::FleetSettings;
use crate::record::StartFrom;
use crate::sink::{AnySink, AwsAccess, SinkContext, SinkFactory, SinkProfile};
use crate::sinks::ArchiveSettings;
use crate::source::Listing;
use crate::state::files::FileStore;
use crate::state::{StateStore, Storage, StreamIdentity};
use crate::util::lenient::read_table;
use crate::util::{Error, Result, retry_briefly};
use async_trait::async_trait;
use aws_config::SdkConfig;
use std::collections::BTreeMap;

/// What `state reset` does once it is confirmed.
pub async fn reset(store: &StateStore, stream: &str, listing: &Listing, to: StartFrom) -> Result<()> {
    let start = listing.oldest_start(stream).moved_to(to, &listing.shards);
    let start = start.map_err(|problem| Error::setting("--to", problem))?;
    store.start_generation(vec![start], Vec::new()).await.map(drop)
}

/// The causes of the problems that `status` shows at the time `now`, if `stream` has this listing.
pub async fn problems(store: &StateStore, stream: &str, listing: Listing, now: i64) -> Result<Vec<String>> {
    let (state, heartbeats) = tokio::try_join!(store.load(), store.last_heartbeats())?;
    let evidence = Evidence {
        state: &state,
        listings: &[(stream.into(), listing)],
        members: heartbeats.iter().filter(|beat| beat.is_live_at(now)).map(|beat| &beat.presence).collect(),
        parked_keys: 0,
        parked: Vec::new(),
        warnings: Vec::new(),
        now,
    };
    let status = assess(evidence, Layout { parallelism: 1, assigner: None }, &Default::default());
    Ok(status.problems.into_iter().map(|problem| problem.cause).collect())
}

/// What `state switch-sink` does at the time `now`, for the sink that the table `sink` describes.
pub async fn switch_sink(store: &StateStore, sink: &serde_json::Value, now: i64) -> Result<()> {
    store.switch_destination(&SinkTypes::default().read(sink)?.destination_id()?, now).await
}

/// Starts the subtask of `builder`, or a member of `fleet`, with the archive that the table `sink` describes.
pub async fn archive(
    mut builder: FetcherBuilder,
    fleet: Option<FleetSettings>,
    sink: &serde_json::Value,
    files: impl Storage + Clone,
) -> Result<DmuxHandle> {
    builder.identity.destination = Some(SinkTypes::default().read(sink)?.destination_id()?);
    builder.identity.streams = builder.publishers.iter().map(|own| StreamIdentity::new(own.stream(), None)).collect();
    retry_briefly(|| builder.store.check_job(&builder.identity)).await?;
    let launch = Launch {
        fetcher: builder,
        fleet,
        sink: &ArchiveOn { settings: read_table("sink.", sink)?, files },
        dmux: &DmuxSettings::with_size(4),
        drain_timeout: FleetSettings::default().drain_timeout,
        aws: &NoAws,
    };
    let launched = launch.start().await?;
    let handle = launched.delivery.handle.clone();
    tokio::spawn(launched.join(std::future::pending()));
    Ok(handle)
}

struct ArchiveOn<S> {
    settings: ArchiveSettings,
    files: S,
}

#[async_trait]
impl<S: Storage + Clone> SinkFactory for ArchiveOn<S> {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        let files = FileStore::on_storage(&self.settings.path, self.files.clone());
        // Virtual time waits only for the threads of its own runtime. It would race ahead of any others.
        self.settings.build_on(files, tokio::runtime::Handle::current(), context).await
    }

    fn profile(&self) -> SinkProfile {
        self.settings.profile()
    }
}

struct NoAws;

#[async_trait]
impl AwsAccess for NoAws {
    async fn config(&self) -> Result<&SdkConfig> {
        Err(Error::no_region())
    }

    fn profile(&self) -> Option<&str> {
        None
    }

    async fn stream_arns(&self) -> Result<BTreeMap<String, String>> {
        Err(Error::no_region())
    }
}
