//! Stores one subtask's snapshots and notices when the [`SnapshotCycle`] says so, and holds delivery while it cannot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::carried::Cleanup;
use super::cycle::{SnapshotCycle, StoreHealth, Write};
use super::handle::{SnapshotReply, SubtaskHandle};
use super::single_flight::SingleFlight;
use crate::fetcher::clock::Clock;
use crate::fetcher::control::{Control, Hold};
use crate::fetcher::health::Health;
use crate::fetcher::settings::SnapshotSettings;
use crate::fetcher::shard::consumer::ShardConsumer;
use crate::record::{Checkpoint, Event, ShardKey, Snapshot};
use crate::state::{EndNotice, NoticeId, StateStore, Writer};
use crate::util::{ErrorKind, Result, backoff, time};

/// What goes with the write in flight.
#[derive(Default)]
struct Writing {
    ends: Vec<Checkpoint>,
    /// The notices that it deletes if it succeeds.
    notices: BTreeSet<NoticeId>,
    waiters: Vec<SnapshotReply>,
}

/// Invariant: positions are taken first, then the sink makes what it has settled durable, and only then are they stored.
pub(crate) struct Snapshotter {
    target: Arc<SnapshotTarget>,
    control: Control,
    health: Arc<Health>,
    subtask: Arc<SubtaskHandle>,
    cycle: SnapshotCycle,
    /// A notice gives no snapshot.
    in_flight: SingleFlight<Writer, Result<Option<Snapshot>>>,
    writing: Option<Writing>,
    unstored_ends: BTreeMap<ShardKey, Checkpoint>,
    /// Notices that the next snapshot makes needless.
    notices: BTreeSet<NoticeId>,
    waiters: Vec<SnapshotReply>,
    hold: Option<Hold>,
    /// A write has failed in a way that does not heal, so nothing more is written.
    is_broken: bool,
}

impl Snapshotter {
    pub fn new(
        target: SnapshotTarget,
        writer: Writer,
        settings: &SnapshotSettings,
        subtask: Arc<SubtaskHandle>,
        control: Control,
        health: Arc<Health>,
    ) -> Self {
        Self {
            cycle: SnapshotCycle::new(settings.interval, settings.max_age, time::now()),
            in_flight: SingleFlight::new(writer),
            writing: None,
            unstored_ends: BTreeMap::new(),
            notices: BTreeSet::new(),
            waiters: Vec::new(),
            hold: None,
            is_broken: false,
            target: Arc::new(target),
            control,
            health,
            subtask,
        }
    }

    pub fn note_end(&mut self, end: Checkpoint) {
        self.unstored_ends.insert(end.key(), end);
        self.cycle.note_end();
    }

    /// The shards that had ended are to be read again, so no write may report their end any more.
    pub fn forget_ends(&mut self) {
        self.unstored_ends.clear();
        if let Some(writing) = &mut self.writing {
            writing.ends.clear();
        }
    }

    pub fn ask_for_snapshot(&mut self, waiter: SnapshotReply) {
        self.waiters.push(waiter);
        self.hurry();
    }

    /// The next snapshot is due at once.
    pub fn hurry(&mut self) {
        self.cycle.ask_for_snapshot(time::now());
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    pub fn store_health(&self) -> StoreHealth {
        self.cycle.store_health(time::now())
    }

    pub fn write_at(&self) -> Option<Instant> {
        if self.is_broken { None } else { self.cycle.next_write_at() }
    }

    pub fn hold_at(&self) -> Option<Instant> {
        if !self.is_holding() && !self.is_broken { self.cycle.hold_at() } else { None }
    }

    pub fn hold_delivery(&mut self) {
        tracing::error!("no snapshot was stored within snapshots.max_age, so delivery pauses until one is");
        self.hold = Some(self.control.hold());
    }

    /// Says which write is due. The caller then starts it.
    pub fn next_write(&mut self) -> Write {
        self.cycle.start_write(time::now())
    }

    pub fn start_snapshot(&mut self, mut snapshot: Snapshot, mut cleanup: Cleanup) {
        let shards = std::mem::take(&mut snapshot.shards);
        *self.subtask.summary.lock() = snapshot.clone();
        snapshot.shards = shards;
        cleanup.notices.append(&mut self.notices);
        let waiters = std::mem::take(&mut self.waiters);
        self.writing = Some(Writing { ends: self.ends(), notices: cleanup.notices.clone(), waiters });
        let target = self.target.clone();
        self.in_flight.start(|mut writer| async move {
            let saved = target.save(&mut writer, snapshot, cleanup).await;
            (writer, saved.map(Some))
        });
    }

    pub fn start_notice(&mut self) {
        let id = NoticeId { index: self.subtask.subtask.index, number: fastrand::u64(..) };
        let notice = EndNotice { generation: self.subtask.generation, shards: self.ends() };
        self.notices.insert(id);
        self.writing = Some(Writing { ends: self.ends(), ..Writing::default() });
        let target = self.target.clone();
        self.in_flight.start(|writer| async move { (writer, target.announce(id, &notice).await.map(|()| None)) });
    }

    fn ends(&self) -> Vec<Checkpoint> {
        self.unstored_ends.values().cloned().collect()
    }

    /// Waits for the write in flight, and gives the ends that it stored. It is safe to cancel.
    ///
    /// None means that the store failed, and that the write will be tried again.
    pub async fn finished(&mut self) -> Result<Option<Vec<Checkpoint>>> {
        let outcome = self.in_flight.finished().await.flatten();
        let Writing { ends, mut notices, waiters } = self.writing.take().unwrap_or_default();
        let snapshot = match outcome {
            Ok(snapshot) => snapshot.map(Arc::new),
            Err(error) => {
                for waiter in waiters {
                    waiter.send(Err(error.clone())).ok();
                }
                self.notices.append(&mut notices);
                if error.kind() != ErrorKind::Store {
                    self.is_broken = true;
                    return Err(error);
                }
                self.health.write_failed(&error);
                self.cycle.failed(time::now(), backoff::usual);
                return Ok(None);
            }
        };
        for end in ends.iter() {
            self.unstored_ends.remove(&end.key());
        }
        match snapshot {
            Some(snapshot) => self.note_stored(snapshot, waiters),
            None => self.cycle.succeeded(Write::Ends, time::now()),
        }
        Ok(Some(ends))
    }

    fn note_stored(&mut self, snapshot: Arc<Snapshot>, waiters: Vec<SnapshotReply>) {
        self.cycle.succeeded(Write::Snapshot, time::now());
        *self.subtask.stored_at.lock() = time::now();
        self.subtask.stored_id.store(snapshot.id, Relaxed);
        if self.hold.take().is_some() {
            tracing::info!("a snapshot is stored again, so delivery goes on");
        }
        for waiter in waiters {
            waiter.send(Ok(snapshot.clone())).ok();
        }
        self.control.emit(Event::Snapshot(snapshot));
    }
}

/// What a write touches.
pub(crate) struct SnapshotTarget {
    pub store: StateStore,
    pub clock: Clock,
    pub consumer: Option<Arc<dyn ShardConsumer>>,
}

impl SnapshotTarget {
    async fn sync_sink(&self) -> Result<()> {
        match &self.consumer {
            Some(consumer) => consumer.sync().await,
            None => Ok(()),
        }
    }

    async fn announce(&self, id: NoticeId, notice: &EndNotice) -> Result<()> {
        self.sync_sink().await?;
        self.store.announce_ends(id, notice).await
    }

    async fn save(&self, writer: &mut Writer, snapshot: Snapshot, cleanup: Cleanup) -> Result<Snapshot> {
        self.sync_sink().await?;
        let saved = writer.save(snapshot).await?;
        for last in cleanup.retired {
            if let Err(error) = self.store.retire(&last, self.clock.now()).await {
                tracing::debug!("subtask {} stays in the state for now: {error}", last.subtask.index);
            }
        }
        self.store.delete_notices(cleanup.notices.into_iter().collect()).await;
        Ok(saved)
    }
}
