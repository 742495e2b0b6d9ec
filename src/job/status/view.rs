//! Gathers what the job's status is made from: the store, and the streams' listings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use super::commands::Commands;
use super::model::{Evidence, JobStatus, Layout, assess};
use crate::fetcher::{FetcherHandle, first_listings};
use crate::job::context::Context;
use crate::job::settings::Settings;
use crate::record::StreamStart;
use crate::sideline::{ParkedSample, StoreSideline};
use crate::sink::SinkSideline;
use crate::source::{Listed, Listing, RecordPublisher};
use crate::state::{Loader, RunIdentity, StateStore, StreamIdentity};
use crate::util::{Result, time};

const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

enum Streams {
    Asked {
        publishers: Result<Vec<Arc<dyn RecordPublisher>>>,
        starts: BTreeMap<String, StreamStart>,
    },
    /// A running process has listed them anyway.
    Known(FetcherHandle),
}

#[derive(Default)]
struct Listings {
    by_stream: Vec<(String, Listing)>,
    warnings: Vec<String>,
    /// The service's time.
    now: i64,
}

pub(crate) struct JobView {
    pub store: StateStore,
    loader: Loader,
    parked: ParkedSample,
    /// Set with a sink that parks records itself.
    pub sink_sideline: Option<Arc<dyn SinkSideline>>,
    streams: Streams,
    fallback: Layout,
    pub commands: Commands,
}

impl JobView {
    fn new(store: StateStore, streams: Streams, settings: &Settings) -> Self {
        let fallback = Layout { parallelism: settings.parallelism(), assigner: Some(settings.source.assigner) };
        Self {
            loader: Loader::new(&store),
            parked: ParkedSample::default(),
            sink_sideline: None,
            store,
            streams,
            fallback,
            commands: Commands::default(),
        }
    }

    pub fn of_running(fetcher: FetcherHandle, settings: &Settings) -> Self {
        Self::new(fetcher.store.clone(), Streams::Known(fetcher), settings)
    }

    pub async fn from_outside(context: &Context) -> anyhow::Result<Self> {
        let store = context.store().await?;
        let starts = store.starts(&Loader::new(&store).look().await?.origin).await?;
        let named = Some(context.stream_names()?).filter(|names| !names.is_empty());
        let mut commands = context.commands.clone();
        if named.is_none() {
            commands.name_streams(&Vec::from_iter(starts.keys().cloned()));
        }
        let names = named.unwrap_or_else(|| starts.keys().cloned().collect());
        anyhow::ensure!(!names.is_empty(), "{store} holds no job; pass the job's --config or --state");
        let streams = names.iter().map(|name| StreamIdentity::new(name, None)).collect();
        if !context.sink.is_named() && store.check_job(&RunIdentity { streams, ..context.identity()? }).await.is_err() {
            commands.ask_for_sink();
        }
        let streams = Streams::Asked { publishers: context.publishers(&names).await, starts };
        // A status needs none of the sink's files, such as its password, so it is shown without them too.
        let sink_sideline = context.own_sideline().await.inspect_err(|error| tracing::warn!("{error}")).ok().flatten();
        Ok(Self { sink_sideline, commands, ..Self::new(store, streams, &context.settings) })
    }

    pub async fn look(&mut self) -> Result<JobStatus> {
        let listings = match &self.streams {
            Streams::Asked { publishers, starts } => ask(publishers, starts).await,
            Streams::Known(fetcher) => Listings {
                by_stream: fetcher.streams.listings().iter().map(|listed| as_listing(listed)).collect(),
                warnings: Vec::new(),
                now: fetcher.streams.clock.now(),
            },
        };
        let sideline = StoreSideline::new(self.store.clone(), &Default::default());
        let (state, heartbeats, ()) =
            tokio::try_join!(self.loader.load(), self.store.last_heartbeats(), self.parked.refresh(&sideline))?;
        let Listings { by_stream, mut warnings, now } = listings;
        warnings.extend(by_stream.iter().filter_map(|(name, listing)| listing.warning(name)));
        if state.latest.is_empty() {
            let store = &self.store;
            warnings
                .push(format!("{store} holds no job yet; if the job has run, check --state and the working directory"));
        }
        if let Some(sideline) = &self.sink_sideline {
            match timeout(LISTING_TIMEOUT, sideline.keys()).await {
                Ok(Ok(keys)) => self.parked.add(keys),
                _ => warnings.push("the sink's parked keys cannot be read; `shardmux check` says why".into()),
            }
        }
        let members = heartbeats.iter().filter(|beat| beat.is_live_at(now)).map(|beat| &beat.presence).collect();
        Ok(assess(
            Evidence {
                state: &state,
                listings: &by_stream,
                members,
                parked_keys: self.parked.all_keys,
                parked: self.parked.keys.clone(),
                warnings,
                now,
            },
            self.fallback,
            &self.commands,
        ))
    }
}

fn as_listing(listed: &Listed) -> (String, Listing) {
    let listing = Listing::new(listed.topology.shards().to_vec(), listed.time);
    (listed.stream.to_string(), Listing { retention: listed.retention, is_disabled: listed.is_disabled, ..listing })
}

/// The state alone still tells much, so a stream that cannot be listed is only a warning.
async fn ask(publishers: &Result<Vec<Arc<dyn RecordPublisher>>>, starts: &BTreeMap<String, StreamStart>) -> Listings {
    let began = Instant::now();
    let mut listings = Listings::default();
    let mut problems = Vec::from_iter(publishers.as_ref().err().map(ToString::to_string));
    // One after another, a few silent streams would use up the time that the page has for its whole answer.
    let list = |publisher| timeout(LISTING_TIMEOUT, first_listings(std::slice::from_ref(publisher)));
    let outcomes = join_all(publishers.iter().flatten().map(list)).await;
    for (publisher, outcome) in publishers.iter().flatten().zip(outcomes) {
        match outcome {
            Ok(Ok(mut listing)) => listings.by_stream.push((publisher.stream().into(), listing.remove(0))),
            Ok(Err(error)) => problems.push(error.to_string()),
            Err(_) => problems.push(format!("stream {:?} was not listed in {LISTING_TIMEOUT:?}", publisher.stream())),
        }
    }
    listings.warnings.extend(problems.into_iter().map(|problem| format!("only stored shards are shown: {problem}")));
    let recreated = listings
        .by_stream
        .iter()
        .filter_map(|(name, listing)| starts.get(name)?.check_same_stream(listing.created).err());
    listings.warnings.extend(recreated.map(|error| error.to_string()));

    // The service's clock is read to the second, so the local one is finer as far as they agree.
    let local = time::local_now();
    let unknown_ms = 1000 + time::millis(began.elapsed());
    let service = listings.by_stream.iter().map(|(_, listing)| listing.time).max();
    listings.now = service.map_or(local, |service| local.clamp(service, service.saturating_add(unknown_ms)));
    listings
}
