//! Looks whether imported positions have expired. Kinesis would skip ahead from them without a word.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use crate::record::{Checkpoint, SequenceNumber, Shard};
use crate::source::{Listing, ReadError, ReadErrorKind, ReadFrom, RecordPublisher, ShardReader};
use crate::util::time;

const SHARDS_AT_ONCE: usize = 32;
/// The old consumer may still be polling, and a shard gives five calls a second.
const POLL_GAP: Duration = Duration::from_millis(250);
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) async fn warn_of_expired(publisher: &dyn RecordPublisher, listing: &Listing, checkpoints: &[Checkpoint]) {
    let listed: BTreeMap<_, _> = listing.shards.iter().map(|shard| (shard.id(), shard)).collect();
    let unended = checkpoints.iter().filter(|checkpoint| !checkpoint.ended);
    let unended = unended.filter_map(|checkpoint| Some((checkpoint, *listed.get(checkpoint.shard())?)));
    let check = |(checkpoint, shard)| async move {
        if let Some(caveat) = caveat(publisher, listing, checkpoint, shard).await {
            tracing::warn!("records of {} may have expired unread: {caveat}", shard.key);
        }
    };
    stream::iter(unended).for_each_concurrent(SHARDS_AT_ONCE, check).await;
}

async fn caveat(
    publisher: &dyn RecordPublisher,
    listing: &Listing,
    checkpoint: &Checkpoint,
    shard: &Shard,
) -> Option<String> {
    if let Some((through, retention)) = checkpoint.through.zip(listing.retention) {
        let is_overdue = time::between(through, listing.time) > retention;
        return is_overdue
            .then(|| format!("it is settled through {}, and a run will report that", time::format(through)));
    }
    let position = checkpoint.sequence()?;
    Some(match timeout(TIME_LIMIT, is_retained(&mut *publisher.open(shard), position)).await {
        Ok(Ok(true)) => return None,
        Ok(Ok(false)) => format!("its position {position} lies before its oldest record, where a run will start"),
        Ok(Err(error)) => format!("its position {position} cannot be read ({error})"),
        Err(_) => format!("the record at its position {position} was not found in {TIME_LIMIT:?}"),
    })
}

/// Whether the shard still has a record at or before `position`.
async fn is_retained(reader: &mut dyn ShardReader, position: &SequenceNumber) -> Result<bool, ReadError> {
    for from in [ReadFrom::At(position.clone()), ReadFrom::Start] {
        if first_record(reader, &from).await?.is_some_and(|first| first <= *position) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn first_record(reader: &mut dyn ShardReader, from: &ReadFrom) -> Result<Option<SequenceNumber>, ReadError> {
    loop {
        match reader.read(from, 1).await {
            Ok(reading) => {
                let first = reading
                    .records
                    .entries
                    .first()
                    .map(|first| SequenceNumber::from_checked(reading.records.sequence(first)));
                if first.is_some() || reading.is_end || reading.lag.is_zero() {
                    return Ok(first);
                }
                if reading.is_crossing_gap {
                    continue;
                }
            }
            Err(error)
                if matches!(
                    error.kind,
                    ReadErrorKind::Throttled | ReadErrorKind::Transient | ReadErrorKind::ExpiredIterator
                ) => {}
            Err(error) => return Err(error),
        }
        sleep(POLL_GAP).await;
    }
}
