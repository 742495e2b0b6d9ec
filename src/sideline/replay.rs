//! Listing, replaying and dropping parked records, beside a running job or without one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::parking::PARALLEL_READS;
use super::{Selection, StoreSideline};
use crate::dmux::{Failure, Sink, Verdict};
use crate::model::{Error, ErrorKind, Position, Record, Result};
use crate::state::parked::{Cursor, Entry, Head, Log};

const ATTEMPTS: u32 = 4;
/// A replay that is killed repeats about this much of its work.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// A record in the sideline.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParkedRecord {
    /// The record as it was read.
    pub record: Record,
    /// Why it was parked.
    pub error: String,
    /// How often the sink was tried; 0 for one that followed its key.
    pub attempts: u32,
    /// When it was parked, in epoch milliseconds.
    pub parked_at: i64,
    pub(crate) labels: serde_json::Map<String, serde_json::Value>,
}

#[derive(Debug, Default)]
pub(crate) struct Replay {
    pub done: AtomicU64,
    pub stop: CancellationToken,
    pub parallel_keys: usize,
}

/// Two processes that hold one shard for a moment can both write a record. Only its first copy counts.
#[derive(Default)]
struct Seen(BTreeMap<(u64, Arc<str>), Position>);

impl Seen {
    fn is_new(&mut self, Entry { place, .. }: &Entry) -> bool {
        let shard = (place.generation, place.shard.clone());
        self.0.get(&shard).is_none_or(|last| *last < place.position) && {
            self.0.insert(shard, place.position.clone());
            true
        }
    }
}

#[derive(Clone)]
struct Discard;

impl Sink<Record> for Discard {
    async fn consume(&mut self, _record: &Record) -> Result<(), Failure> {
        Ok(())
    }
}

impl StoreSideline {
    /// Sends the selected keys' records to `sink` in order, and hands the keys back to normal delivery.
    ///
    /// Gives the number of records. A key whose record fails again stays parked from that record on, and the error names it.
    pub async fn replay(&self, selection: &Selection, sink: impl Sink<Record>) -> Result<u64> {
        self.drain(selection, sink, &Replay::default()).await
    }

    /// As [`replay`](Self::replay), but the records are thrown away.
    pub async fn discard(&self, selection: &Selection) -> Result<u64> {
        self.discard_selected(selection, &Replay::default()).await
    }

    pub(crate) async fn discard_selected(&self, selection: &Selection, replay: &Replay) -> Result<u64> {
        self.drain(selection, Discard, replay).await
    }

    async fn heads(&self) -> Result<Vec<(Log, Head)>> {
        let read = |(log, _): (Log, u64)| async move { Ok::<_, Error>(log.head(None).await?.map(|head| (log, head))) };
        let heads: Vec<_> =
            stream::iter(Log::all(&self.store).await?).map(read).buffered(PARALLEL_READS).try_collect().await?;
        let mut heads: Vec<_> = heads.into_iter().flatten().collect();
        let order = |head: &Head| {
            (head.stream.clone(), head.key.clone(), head.slot, head.marks.last().map(|mark| mark.position.clone()))
        };
        heads.sort_by_cached_key(|(_, head)| order(head));
        Ok(heads)
    }

    async fn selected(&self, selection: &Selection) -> Result<Vec<(Log, Head)>> {
        let mut heads = self.heads().await?;
        heads.retain(|(_, head)| head.open && selection.covers(head));
        Ok(heads)
    }

    pub(crate) async fn count_parked_keys(&self) -> Result<usize> {
        Ok(self.selected(&Selection::all()).await?.len())
    }

    /// Calls `visit` with the selected keys' records, oldest first for each key.
    pub async fn list(&self, selection: &Selection, mut visit: impl FnMut(ParkedRecord)) -> Result<()> {
        for (log, head) in self.selected(selection).await? {
            let mut seen = Seen::default();
            for slot in log.slots().await?.into_iter().filter(|slot| *slot >= head.cursor.slot) {
                for (_, entry, record) in
                    log.entries(&head, slot).await?.into_iter().filter(|(_, entry, _)| seen.is_new(entry))
                {
                    visit(ParkedRecord {
                        record,
                        error: entry.error,
                        attempts: entry.attempts,
                        parked_at: entry.parked_at,
                        labels: entry.labels,
                    });
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn drain(&self, selection: &Selection, sink: impl Sink<Record>, replay: &Replay) -> Result<u64> {
        let keys =
            stream::iter(self.selected(selection).await?).map(move |(log, _)| drain_log(log, sink.clone(), replay));
        let outcomes: Vec<_> = keys.buffer_unordered(replay.parallel_keys.max(1)).collect().await;
        let state = self.store.load().await?;
        for (log, head) in self.heads().await? {
            log.sweep(&head, &state).await?;
        }
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        match (errors.next(), errors.count()) {
            (None, _) => Ok(replay.done.load(Relaxed)),
            (Some(only), 0) => Err(only),
            (Some(first), more) => {
                Err(Error::new(first.kind(), format_args!("{first}; {more} more keys also stay parked")))
            }
        }
    }
}

async fn drain_log(log: Log, mut sink: impl Sink<Record>, replay: &Replay) -> Result<()> {
    let mut cursor = Cursor::default();
    let mut seen = Seen::default();
    let mut saved_at = Instant::now();
    while let Some(mut head) = log.head(None).await?.filter(|head| head.open) {
        head.cursor = head.cursor.max(cursor);
        for slot in log.slots().await?.into_iter().filter(|slot| (head.cursor.slot..=head.slot).contains(slot)) {
            for (next, entry, record) in log.entries(&head, slot).await? {
                if seen.is_new(&entry) {
                    if let Err(error) = send(&mut sink, &record, replay).await {
                        save_progress(&log, cursor).await?;
                        return Err(error);
                    }
                    replay.done.fetch_add(1, Relaxed);
                }
                cursor = next;
                if saved_at.elapsed() >= PROGRESS_INTERVAL {
                    save_progress(&log, cursor).await?;
                    saved_at = Instant::now();
                }
            }
        }
        cursor = Cursor { slot: head.slot + 1, entry: 0 };
        head.cursor = cursor;
        head.open = false;
        if log.append(&mut head, &[]).await? {
            break;
        }
    }
    Ok(())
}

async fn save_progress(log: &Log, cursor: Cursor) -> Result<()> {
    while let Some(mut head) = log.head(None).await?.filter(|head| head.cursor < cursor) {
        head.cursor = cursor;
        log.append(&mut head, &[]).await?;
    }
    Ok(())
}

async fn send(sink: &mut impl Sink<Record>, record: &Record, replay: &Replay) -> Result<()> {
    let mut failures = 0;
    let (kind, cause) = loop {
        if replay.stop.is_cancelled() {
            break (ErrorKind::Stopped, "it was interrupted".into());
        }
        let Err(failure) = sink.consume(record).await else { return Ok(()) };
        failures += 1;
        if failures == ATTEMPTS || matches!(failure.verdict, Verdict::Reject | Verdict::Fatal) {
            break (ErrorKind::Sink, format!("the sink failed with {failure}"));
        }
        replay.stop.run_until_cancelled(sleep(sink.retry_delay(failures).max(failure.wait))).await;
    };
    let key = record.key().map_or_else(|| "no key".into(), |key| format!("key {key:?}"));
    let raw = record.raw();
    let place = format!("{key}, offset {} (sequence {}) of {}", raw.offset(), raw.sequence(), raw.shard().key);
    Err(Error::new(
        kind,
        format_args!("the replay stopped at {place}: {cause}; that record and those after it stay parked"),
    ))
}
