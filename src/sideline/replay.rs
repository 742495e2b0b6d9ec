//! Replaying and dropping parked records, beside a running job or without one.
//!
//! A replay runs a Dmux stage of its own, so it batches, bisects and paces as the job does. `key_replay.rs` feeds it one
//! key's log, and `replay_stage.rs` tells each key how far the sink has got.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;

use super::key_limit::KeyLimit;
use super::key_replay::KeyReplay;
use super::replay_stage::ReplayStage;
use super::{Selection, StoreSideline};
use crate::dmux::{DmuxSettings, Failure, Sink};
use crate::record::Record;
use crate::util::{Error, ErrorKind, Result};

/// Each key that is being replayed makes three requests a second to renew its claim.
const MOST_KEYS_AT_ONCE: usize = 256;
const DISCARDING_WORKERS: usize = 8;
const DISCARDED_AT_ONCE: usize = 100;

/// Watches and stops a replay.
#[derive(Debug, Default)]
pub(crate) struct Replay {
    pub done: Arc<AtomicU64>,
    pub stop: CancellationToken,
}

#[derive(Clone)]
struct Discard;

impl Sink<Record> for Discard {
    async fn consume(&mut self, _record: &Record) -> Result<(), Failure> {
        Ok(())
    }
}

/// Takes one record, and leaves the key parked from the next on.
#[derive(Clone)]
struct DiscardOnly(Record);

impl Sink<Record> for DiscardOnly {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        if record.raw().is_same_as(self.0.raw()) { Ok(()) } else { Err(Failure::reject("another record")) }
    }
}

impl StoreSideline {
    /// Sends the selected keys' records to `sink` in order, and hands the keys back to normal delivery.
    ///
    /// Gives the number of records. A key whose record fails again stays parked from that record on, and the error names it.
    /// A key that another replay holds is waited for.
    pub async fn replay(&self, selection: &Selection, sink: impl Sink<Record>) -> Result<u64> {
        self.replay_with(selection, sink, &DmuxSettings::default()).await
    }

    /// As [`replay`](Self::replay), with the workers, batches and rate limit of `settings`.
    pub async fn replay_with(
        &self,
        selection: &Selection,
        sink: impl Sink<Record>,
        settings: &DmuxSettings,
    ) -> Result<u64> {
        self.drain(selection, sink, settings, &Replay::default()).await
    }

    /// As [`replay`](Self::replay), but the records are thrown away.
    pub async fn discard(&self, selection: &Selection) -> Result<u64> {
        self.discard_selected(selection, &Replay::default()).await
    }

    /// Discards the selected key's oldest record, if that is still `record`. Gives whether it was.
    pub(crate) async fn discard_first(&self, selection: &Selection, record: &Record) -> Result<bool> {
        let replay = Replay::default();
        match self.drain(selection, DiscardOnly(record.clone()), &DmuxSettings::default(), &replay).await {
            Err(error) if error.kind() != ErrorKind::Sink => return Err(error),
            _ => {}
        }
        // The refusal of the next record hides a failure to store the progress.
        let first = self.first_record(selection).await?;
        if first.is_some_and(|first| first.record.raw().is_same_as(record.raw())) {
            return Err(Error::new(ErrorKind::Store, "the record is still parked; try again"));
        }
        Ok(replay.done.load(Relaxed) > 0)
    }

    pub(crate) async fn discard_selected(&self, selection: &Selection, replay: &Replay) -> Result<u64> {
        let settings = DmuxSettings {
            batch_size: DISCARDED_AT_ONCE,
            batch_per_key: 0,
            ..DmuxSettings::with_size(DISCARDING_WORKERS)
        };
        self.drain(selection, Discard, &settings, replay).await
    }

    pub(crate) async fn drain(
        &self,
        selection: &Selection,
        sink: impl Sink<Record>,
        settings: &DmuxSettings,
        replay: &Replay,
    ) -> Result<u64> {
        let stage = ReplayStage::start(sink, settings, replay.done.clone(), replay.stop.clone())?;
        let logs = self.selected(selection).await?;
        let at_once = settings.size.saturating_mul(settings.batch_size.max(1)).min(MOST_KEYS_AT_ONCE);
        let limit = KeyLimit::up_to(at_once);
        let keys = stream::iter(logs).map(|(log, head)| KeyReplay::run(log, head, &stage, &limit));
        let outcomes: Vec<_> = keys.buffer_unordered(at_once).collect().await;
        stage.finish().await?;
        self.sweep().await?;
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        match (errors.next(), errors.count()) {
            (None, _) => Ok(replay.done.load(Relaxed)),
            (Some(only), 0) => Err(only),
            (Some(first), more) => {
                Err(Error::new(first.kind(), format_args!("{first}; {more} more keys also stay parked")))
            }
        }
    }

    async fn sweep(&self) -> Result<()> {
        let state = self.store.load().await?;
        for (log, head) in self.heads().await? {
            log.sweep(&head, &state).await?;
        }
        Ok(())
    }
}
