//! Reads the other subtasks' snapshots when something waits for them, and fences those that are silent.

use std::sync::Arc;
use std::time::Instant;

use super::cycle::{StoreHealth, ViewNeed, ViewSchedule};
use super::handle::replaced_by_reset;
use super::ownership::View;
use super::single_flight::SingleFlight;
use crate::fetcher::process::Process;
use crate::record::Snapshot;
use crate::state::{JobState, Loader, StateStore};
use crate::util::{ErrorKind, Result, time};

pub(crate) struct PeerPoller {
    process: Arc<Process>,
    generation: u64,
    schedule: ViewSchedule,
    in_flight: SingleFlight<Loader, Result<View>>,
}

impl PeerPoller {
    pub fn new(process: Arc<Process>, generation: u64, loader: Loader) -> Self {
        let schedule = ViewSchedule::new(process.settings.snapshots.interval, time::now());
        Self { process, generation, schedule, in_flight: SingleFlight::new(loader) }
    }

    pub fn load_at(&self, need: Option<ViewNeed>) -> Option<Instant> {
        self.schedule.next_load_at(need)
    }

    /// Fences the `silent` peers first, so that the view shows whether that held.
    pub fn start(&mut self, silent: Vec<Arc<Snapshot>>, store_health: StoreHealth) {
        self.schedule.start_load();
        let store = self.process.store.clone();
        let asked = self.process.streams.clock.for_rules();
        self.in_flight.start(|mut loader| async move {
            let state = fence_and_load(&store, &silent, asked.service, &mut loader).await;
            (loader, state.map(|state| View { state, asked, store_health }))
        });
    }

    /// Waits for the load in flight. None means that the store failed. It is safe to cancel.
    pub async fn finished(&mut self) -> Result<Option<View>> {
        let view = self.in_flight.finished().await?;
        self.schedule.finish_load(view.is_err(), time::now());
        match view {
            Ok(view) if view.state.generation() == self.generation => Ok(Some(view)),
            Ok(_) => Err(replaced_by_reset()),
            Err(error) if error.kind() == ErrorKind::Store => {
                self.process.health.load_failed(&error);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

async fn fence_and_load(
    store: &StateStore,
    silent: &[Arc<Snapshot>],
    now: i64,
    loader: &mut Loader,
) -> Result<JobState> {
    for peer in silent {
        tracing::info!("subtask {} is silent, so it is fenced before its shards are taken over", peer.subtask.index);
        store.fence(peer, now).await?;
    }
    loader.load().await
}
