//! Lists each stream again and again, once for all subtasks of the process.
//!
//! Every listing is a full one, since a cursor would miss shards that are listed late, closings and expiry.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::clock::Clock;
use super::health::Health;
use crate::record::ReportedProblem;
use crate::source::{Listed, Listing, ReadError, ReadErrorKind, RecordPublisher, Topology};
use crate::util::time::LogicalTime;
use crate::util::{Error, ErrorKind, Result, WarningLimit, Watched, backoff};

/// An endpoint that has never answered is tried for this long.
const FIRST_CONTACT: Duration = Duration::from_secs(2);
/// Many shards that end together ask for one listing.
const SHORTEST_GAP: Duration = Duration::from_millis(200);
/// A listing that has not failed may take this long, however short the interval is.
const SLOW_LISTING: Duration = Duration::from_secs(25);

struct Stream {
    publisher: Arc<dyn RecordPublisher>,
    relist: Notify,
    last_tries: Mutex<LastTries>,
}

struct LastTries {
    listed_at: Instant,
    /// Why the stream has not been listed since, if a try has failed.
    failure: Option<Error>,
}

impl LastTries {
    fn success() -> Self {
        Self { listed_at: Instant::now(), failure: None }
    }
}

/// Names one of the [`Streams`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamId(usize);

pub(crate) struct Streams {
    pub clock: Clock,
    streams: Vec<Stream>,
    /// In the order of `streams`.
    latest: Watched<Vec<Arc<Listed>>>,
}

impl Streams {
    /// Lists each stream for the first time.
    pub(super) async fn open(publishers: Vec<Arc<dyn RecordPublisher>>) -> Result<Self> {
        let asked = LogicalTime::now();
        let listings = first_listings(&publishers).await?;
        let clock = Clock::new(listings.iter().map(|listing| listing.time).max().unwrap_or_default());
        let listed = |(publisher, listing): (&Arc<dyn RecordPublisher>, _)| digest(&**publisher, asked, listing, None);
        let latest = Watched::new(publishers.iter().zip(listings).map(listed).collect());
        let streams = publishers
            .into_iter()
            .map(|publisher| Stream { publisher, relist: Notify::new(), last_tries: LastTries::success().into() })
            .collect();
        Ok(Self { clock, streams, latest })
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = StreamId> + use<> {
        (0..self.streams.len()).map(StreamId)
    }

    pub(super) fn id_of(&self, name: &str) -> StreamId {
        self.ids().find(|id| self.publisher(*id).stream() == name).expect("only known streams are listed")
    }

    pub(super) fn publisher(&self, id: StreamId) -> &dyn RecordPublisher {
        &*self.streams[id.0].publisher
    }

    pub(super) fn listing(&self, id: StreamId) -> Arc<Listed> {
        self.latest.read(|latest| latest[id.0].clone())
    }

    pub fn listings(&self) -> Vec<Arc<Listed>> {
        self.latest.read(Clone::clone)
    }

    /// Waits for a listing that is newer than its counterpart in `known`, and puts it there. It is safe to cancel.
    pub(super) async fn next_listing(&self, known: &mut [Arc<Listed>]) -> Arc<Listed> {
        let newer = |latest: &mut Vec<Arc<Listed>>| {
            let (old, new) = known.iter_mut().zip(latest).find(|(old, new)| old.asked < new.asked)?;
            *old = new.clone();
            Some(new.clone())
        };
        self.latest.until(newer).await
    }

    /// Asks for a listing soon.
    pub(super) fn relist(&self, id: StreamId) {
        self.streams[id.0].relist.notify_one();
    }

    /// Waits for a listing that is asked for from now on.
    pub(super) async fn refresh(&self, id: StreamId) {
        let since = LogicalTime::now();
        self.relist(id);
        self.latest.until(|latest| (latest[id.0].asked > since).then_some(())).await;
    }

    /// One for each stream that has not been listed for three intervals.
    pub(super) fn problems(&self, interval: Duration) -> impl Iterator<Item = ReportedProblem> {
        self.streams.iter().filter_map(move |stream| {
            let LastTries { listed_at, failure } = &*stream.last_tries.lock();
            let why = match failure {
                _ if listed_at.elapsed() <= interval.saturating_mul(3) => return None,
                Some(error) => error.to_string(),
                None if listed_at.elapsed() <= SLOW_LISTING => return None,
                None => format!("stream {:?}: no answer", stream.publisher.stream()),
            };
            Some(ReportedProblem {
                cause: format!("shards cannot be listed, so a reshard would go unnoticed: {why}"),
                remedy: "check the network, and allow the job ListShards and DescribeStreamSummary".into(),
            })
        })
    }

    /// Keeps one stream's listing fresh. It ends only with an error that cannot heal.
    pub(super) async fn discover(&self, id: StreamId, interval: Duration, health: &Health) -> Error {
        let Stream { publisher, relist, last_tries } = &self.streams[id.0];
        let mut failures = 0;
        loop {
            if failures > 0 {
                sleep(backoff::usual(failures)).await;
            } else {
                let jittered = interval.min(Duration::from_hours(24)).mul_f64(0.8 + 0.2 * fastrand::f64());
                sleep(jittered.min(SHORTEST_GAP)).await;
                timeout(jittered.saturating_sub(SHORTEST_GAP), relist.notified()).await.ok();
            }
            let asked = LogicalTime::now();
            match publisher.list().await {
                Ok(listing) => {
                    failures = 0;
                    *last_tries.lock() = LastTries::success();
                    let listed = digest(&**publisher, asked, listing, Some(&self.listing(id)));
                    self.latest.update(|latest| {
                        self.clock.observe(listed.time);
                        latest[id.0] = listed;
                    });
                }
                Err(error) if is_lasting(&error) => return stream_error(&**publisher, &error),
                Err(error) => {
                    failures += 1;
                    let error = stream_error(&**publisher, &error);
                    health.listing_failed(&error);
                    last_tries.lock().failure = Some(error);
                }
            }
        }
    }
}

fn digest(
    publisher: &dyn RecordPublisher,
    asked: LogicalTime,
    listing: Listing,
    before: Option<&Listed>,
) -> Arc<Listed> {
    let stream = publisher.stream();
    if let Some(warning) = listing.warning(stream)
        && before.is_none_or(|before| !before.is_disabled)
    {
        tracing::warn!("{warning}");
    }
    let Listing { shards, time, created, retention, keeps_keys_together, is_retention_stale, is_disabled, arn } =
        listing;
    if !keeps_keys_together && before.is_none_or(|before| before.keeps_keys_together) {
        tracing::warn!(
            "stream {stream:?} uses AUTO record distribution, which spreads a key over shards, so keys keep no order"
        );
    }
    let topology = Topology::new(shards);
    Arc::new(Listed {
        stream: stream.into(),
        asked,
        time,
        created,
        arn,
        retention,
        is_retention_stale,
        is_disabled,
        keeps_keys_together,
        topology,
    })
}

fn is_lasting(error: &ReadError) -> bool {
    matches!(error.kind, ReadErrorKind::Fatal | ReadErrorKind::NotFound | ReadErrorKind::BadPlace)
}

fn stream_error(publisher: &dyn RecordPublisher, error: &ReadError) -> Error {
    Error::new(ErrorKind::Source, format_args!("stream {:?}: {error}", publisher.stream()))
}

pub(crate) async fn first_listings(publishers: &[Arc<dyn RecordPublisher>]) -> Result<Vec<Listing>> {
    let began = Instant::now();
    let warnings = &WarningLimit::default();
    try_join_all(publishers.iter().map(|publisher| async move {
        let mut failures = 0;
        let mut has_answered = false;
        loop {
            let error = match publisher.list().await {
                Ok(listing) => return Ok(listing),
                Err(error) => error,
            };
            has_answered |= error.kind != ReadErrorKind::Unreachable;
            if is_lasting(&error) || (!has_answered && began.elapsed() >= FIRST_CONTACT) {
                return Err(stream_error(&**publisher, &error));
            }
            if has_answered {
                warnings.warn(format_args!("{}; trying again", stream_error(&**publisher, &error)));
            }
            failures += 1;
            sleep(backoff::delay(
                backoff::FIRST,
                if has_answered { backoff::LONGEST } else { FIRST_CONTACT / 4 },
                failures,
            ))
            .await;
        }
    }))
    .await
}
