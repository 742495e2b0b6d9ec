//! Full listings, again and again: a cursor would miss shards that are listed late, closings and expiry.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::shared::Shared;
use crate::model::time::Moment;
use crate::model::{Error, ErrorKind, Result};
use crate::model::{WarningLimit, backoff};
use crate::stream::{Listing, ReadError, ReadErrorKind, RecordPublisher};

/// An endpoint that has never answered is tried for this long.
const FIRST_CONTACT: Duration = Duration::from_secs(2);
/// Many shards that end together ask for one listing.
const SHORTEST_GAP: Duration = Duration::from_millis(200);

pub(super) struct Stream {
    pub publisher: Arc<dyn RecordPublisher>,
    pub relist: Notify,
}

/// A listing, and when it was asked for.
pub(super) type Listed = (Arc<Stream>, Moment, Listing);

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

pub(super) async fn discover(stream: Arc<Stream>, shared: Arc<Shared>, listings: mpsc::Sender<Listed>) -> Result<()> {
    let mut failures = 0;
    let warnings = WarningLimit::default();
    let interval = shared.source.discovery_interval;
    loop {
        if failures > 0 {
            sleep(backoff::usual(failures)).await;
        } else {
            let jittered = interval.min(Duration::from_hours(24)).mul_f64(0.8 + 0.2 * fastrand::f64());
            sleep(jittered.min(SHORTEST_GAP)).await;
            timeout(jittered.saturating_sub(SHORTEST_GAP), stream.relist.notified()).await.ok();
        }
        let asked = Moment::now();
        match stream.publisher.list().await {
            Ok(listing) => {
                failures = 0;
                shared.clock.observe(listing.time);
                listings.send((stream.clone(), asked, listing)).await.ok();
            }
            Err(error) if is_lasting(&error) => return Err(stream_error(&*stream.publisher, &error)),
            Err(error) => {
                failures += 1;
                shared.warn(&warnings, format!("{}; trying again", stream_error(&*stream.publisher, &error)));
            }
        }
    }
}
