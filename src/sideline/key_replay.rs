//! The replay of one key: claim it, send its log, close the log, and only then clear up.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::key_limit::KeyLimit;
use super::listing::Seen;
use super::parking::PARALLEL_READS;
use super::replay_memory::{self, SMALL_SLOT_BYTES};
use super::replay_stage::{Pending, Progress, ReplayStage};
use crate::state::parked::{Cursor, Head, Log, Place, Restored, SlotRead};
use crate::state::replays::Claim;
use crate::util::time::LogicalTime;
use crate::util::{Error, ErrorKind, Result, Watched};

/// A replay that is killed repeats about this much of its work.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct KeyReplay<'a> {
    log: &'a Log,
    stage: &'a ReplayStage,
    claim: &'a Claim,
    id: LogicalTime,
    /// As last read or written.
    head: Head,
    progress: Arc<Watched<Progress>>,
    seen: Seen,
    save_at: Instant,
}

/// A slot that was read ahead of its turn, as far as there is room for that.
enum ReadAhead {
    Done(Vec<Pending>),
    Large { slot: u64, bytes: usize },
}

fn as_pending(records: Vec<Restored>, reserved: Option<OwnedSemaphorePermit>) -> Vec<Pending> {
    let data_bytes = records.iter().map(|restored| restored.record.data().len()).sum();
    let memory = reserved.map(|reserved| Arc::new(replay_memory::keep(reserved, records.len(), data_bytes)));
    records.into_iter().map(|Restored { next, record, .. }| Pending { record, next, _memory: memory.clone() }).collect()
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Stopped, "it was interrupted")
}

fn name_of(head: &Head) -> String {
    head.key.as_ref().map_or_else(|| "no key".into(), |key| format!("key {key:?}"))
}

impl KeyReplay<'_> {
    pub async fn run(log: Log, listed: Head, stage: &ReplayStage, limit: &KeyLimit) -> Result<()> {
        let permit = limit.acquire().await;
        let on_wait = || tracing::info!("another replay holds {}; waiting for it to end", name_of(&listed));
        let claim = stage.ended.run_until_cancelled(Claim::take(&log, on_wait)).await;
        let claim = claim.ok_or_else(|| {
            Error::new(ErrorKind::Stopped, format_args!("the replay was interrupted before {}", name_of(&listed)))
        })??;
        let _turn = limit.adapt(permit, claim.write_time());
        let Some(head) = log.head(Some(&listed)).await?.filter(|head| head.open) else { return claim.release().await };
        let id = LogicalTime::now();
        let mut replay = KeyReplay {
            log: &log,
            stage,
            claim: &claim,
            id,
            progress: stage.open(id, head.cursor),
            head,
            seen: Seen::default(),
            save_at: Instant::now() + PROGRESS_INTERVAL,
        };
        let sent = tokio::select! {
            biased;
            lost = claim.keep() => Err(lost),
            sent = replay.send_all() => sent,
        };
        stage.close(id);
        let outcome = sent.map_err(|cause| replay.stopped_by(&cause));
        // What was delivered must not come again, whatever has stopped the rest.
        let saved = replay.save_progress().await;
        let KeyReplay { head, .. } = replay;
        let released = claim.release().await;
        let pruned = log.prune(&head, || stage.ended.is_cancelled()).await;
        outcome.and(saved).and(released).and(pruned)
    }

    /// Ends with the log closed.
    async fn send_all(&mut self) -> Result<()> {
        let mut slots = self.log.slots().await?;
        slots.retain(|slot| (self.head.cursor.slot..=self.head.slot).contains(slot));
        loop {
            let sent_through = self.head.slot;
            self.send(slots).await?;
            let progress = self.progress.clone();
            self.wait(progress.until(|progress| progress.pending.is_empty().then_some(()))).await?;
            if self.head.slot == sent_through && self.close().await? {
                return Ok(());
            }
            slots = (sent_through + 1..=self.head.slot).collect();
        }
    }

    async fn send(&mut self, slots: Vec<u64>) -> Result<()> {
        let Self { log, stage, .. } = *self;
        let mut head = self.head.clone();
        head.read_for = self.id;
        let head = &Arc::new(head);
        let read_small = |slot| async move {
            let reserved = stage.memory.reserve_small_read().await;
            // On a task of its own, a read goes on while the loop below waits for something else.
            let (log, head) = (log.clone(), head.clone());
            let read = tokio::spawn(async move { log.records_within(&head, slot, SMALL_SLOT_BYTES).await });
            let read = AbortOnDropHandle::new(read).await.map_err(|cause| Error::panicked("reading a slot", cause))?;
            Ok::<_, Error>(match read? {
                SlotRead::Records(records) => ReadAhead::Done(as_pending(records, reserved)),
                SlotRead::TooLarge { bytes } => ReadAhead::Large { slot, bytes },
            })
        };
        let mut reads = stream::iter(slots).map(read_small).buffered(PARALLEL_READS);
        while let Some(read) = self.wait(reads.next()).await?.transpose()? {
            let mut pending = match read {
                ReadAhead::Done(pending) => pending,
                ReadAhead::Large { slot, bytes } => {
                    let reserved = self.wait(stage.memory.reserve_large_read(bytes)).await?;
                    as_pending(self.wait(log.records(head, slot)).await??, reserved)
                }
            };
            pending.retain(|pending| self.seen.is_new(&Place::of(pending.record.raw())));
            stage.send(&self.progress, pending);
        }
        Ok(())
    }

    /// Waits for `work`, and saves the progress meanwhile. Fails once the key or the whole replay has stopped.
    async fn wait<R>(&mut self, work: impl Future<Output = R>) -> Result<R> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                failure = self.progress.until(|progress| progress.stopped.clone()) => return Err(failure),
                () = self.stage.ended.cancelled() => return Err(interrupted()),
                () = sleep_until(self.save_at) => {}
                done = &mut work => return Ok(done),
            }
            self.save_progress().await?;
            self.save_at = Instant::now() + PROGRESS_INTERVAL;
        }
    }

    /// False if the job has parked more first. It is then asked to pause, until the claim is released.
    async fn close(&mut self) -> Result<bool> {
        let mut closed = self.head.clone();
        closed.open = false;
        closed.cursor = Cursor { slot: closed.slot + 1, entry: 0 };
        if let Some(stored) = self.log.append(closed, &[]).await? {
            self.head = stored;
        } else {
            self.claim.request_pause().await?;
            self.refresh().await?;
        }
        Ok(!self.head.open)
    }

    async fn save_progress(&mut self) -> Result<()> {
        let cursor = self.progress.read(|progress| progress.cursor);
        let mut conflicts = 0;
        while self.head.cursor < cursor {
            let mut moved = self.head.clone();
            moved.cursor = cursor;
            if let Some(stored) = self.log.append(moved, &[]).await? {
                self.head = stored;
                break;
            }
            conflicts += 1;
            if conflicts > 1 {
                self.claim.request_pause().await?;
            }
            self.refresh().await?;
        }
        if conflicts > 1 { self.claim.end_pause().await } else { Ok(()) }
    }

    async fn refresh(&mut self) -> Result<()> {
        let head = self.log.head(Some(&self.head)).await?;
        self.head = head.ok_or_else(|| Error::new(ErrorKind::Store, "its log has been removed"))?;
        Ok(())
    }

    fn stopped_by(&self, cause: &Error) -> Error {
        let first = self.progress.read(|progress| progress.pending.front().map(|first| first.record.clone()));
        let place = first.as_ref().map_or_else(String::new, |record| {
            let raw = record.raw();
            format!(", offset {} (sequence {}) of {}", raw.offset(), raw.sequence(), raw.shard().key)
        });
        let key = name_of(&self.head);
        Error::new(
            cause.kind(),
            format_args!("the replay stopped at {key}{place}: {cause}; that record and those after it stay parked"),
        )
    }
}
