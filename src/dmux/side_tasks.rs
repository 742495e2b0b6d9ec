//! The stage's side tasks: taking batches in, passing events on, and writing to the sideline.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::sideline::SharedSideline;
use super::{BatchId, FailureKind, Sink, Source};
use crate::util::{Error, ErrorKind, Result, WarningLimit, backoff};

const REFRESH_WHEN_FULL: Duration = Duration::from_secs(2);
const REFRESH_WHILE_PARKED: u32 = 15;

pub(super) struct Emitted<T> {
    pub id: BatchId,
    pub items: Vec<T>,
}

pub(super) async fn pump<S: Source>(
    source: Arc<S>,
    sideline: Option<SharedSideline<S::Item>>,
    batches: mpsc::Sender<Emitted<S::Item>>,
    room: Arc<tokio::sync::Semaphore>,
) -> Result<()> {
    for id in 0.. {
        let (Ok(place), Ok(pending)) = (batches.reserve().await, room.acquire().await) else { break };
        pending.forget();
        let Some(batch) = source.emit_batch(id).await? else { break };
        if let Some(sideline) = &sideline
            && !batch.is_empty()
        {
            retry_forever(|| sideline.refresh(&batch)).await?;
        }
        place.send(Emitted { id, items: batch });
    }
    Ok(())
}

pub(super) async fn forward_events<S: Source, K: Sink<S::Item>>(source: Arc<S>, mut sink: K) -> Result<()> {
    let warnings = WarningLimit::default();
    while let Some(event) = source.next_event().await {
        for failures in 1.. {
            match sink.event(&event).await {
                Ok(()) => break,
                Err(failure) if failure.kind == FailureKind::Fatal => return Err(Error::new(ErrorKind::Sink, failure)),
                Err(failure) => {
                    warnings.warn(format_args!("the sink did not take an event: {failure}; trying again"));
                    sleep(sink.retry_delay(failures).max(failure.wait)).await;
                }
            }
        }
    }
    Ok(())
}

/// Notices keys that were released and have had no item since, so that they stop counting.
pub(super) async fn watch_parked<T: Sync + 'static>(sideline: SharedSideline<T>, max_keys: usize) -> Result<()> {
    for round in (0..REFRESH_WHILE_PARKED).cycle() {
        sleep(REFRESH_WHEN_FULL).await;
        let parked = sideline.parked_keys();
        if parked > 0 && (parked >= max_keys || round == REFRESH_WHILE_PARKED - 1) {
            retry_forever(|| sideline.refresh(&[])).await?;
        }
    }
    Ok(())
}

/// Tries a sideline call until it works. Damaged state does not heal, so it ends the stage.
pub(crate) async fn retry_forever<R, F: Future<Output = Result<R>>>(call: impl Fn() -> F) -> Result<R> {
    static WARNINGS: std::sync::LazyLock<WarningLimit> = std::sync::LazyLock::new(WarningLimit::default);
    call.retry(backoff::waits())
        .when(|error| error.kind() != ErrorKind::State)
        .notify(|error, _| WARNINGS.warn(format_args!("the sideline fails, so records wait unsettled: {error}")))
        .await
}
