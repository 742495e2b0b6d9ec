//! Reads the other subtasks' snapshots when something waits for them, and fences those that are silent.

use futures_util::future::OptionFuture;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cycle::{StoreHealth, ViewNeed, ViewSchedule};
use super::destination::DestinationPositions;
use super::handle::replaced_by_reset;
use super::ownership::View;
use super::single_flight::SingleFlight;
use crate::fetcher::clock::Clock;
use crate::fetcher::health::Health;
use crate::record::Snapshot;
use crate::state::{JobState, Loader, StateStore};
use crate::util::{Error, ErrorKind, Result, time};

pub(crate) struct PeerPoller {
    store: StateStore,
    clock: Clock,
    health: Arc<Health>,
    generation: u64,
    schedule: ViewSchedule,
    /// Set with a sink that keeps the positions itself.
    pub destination: Option<Arc<dyn DestinationPositions>>,
    /// How often those are known to have gone back, and how often as of the last view.
    noticed_restores: u64,
    viewed_restores: u64,
    /// Why the last load failed, if it did.
    pub failure: Option<Error>,
    in_flight: SingleFlight<Loader, Result<View>>,
}

impl PeerPoller {
    /// `interval` is that of the snapshots.
    pub fn new(loader: Loader, generation: u64, interval: Duration, clock: Clock, health: Arc<Health>) -> Self {
        let schedule = ViewSchedule::new(interval, time::now());
        Self {
            store: loader.store().clone(),
            clock,
            health,
            generation,
            schedule,
            destination: None,
            noticed_restores: 0,
            viewed_restores: 0,
            failure: None,
            in_flight: SingleFlight::new(loader),
        }
    }

    pub fn load_at(&self, need: Option<ViewNeed>) -> Option<Instant> {
        let is_outdated = self.noticed_restores > self.viewed_restores;
        self.schedule.next_load_at(if is_outdated { Some(ViewNeed::Fresh) } else { need })
    }

    /// Fences the `silent` peers first, so that the view shows whether that held.
    pub fn start(&mut self, silent: Vec<Arc<Snapshot>>, store_health: StoreHealth) {
        self.schedule.start_load();
        let store = self.store.clone();
        let asked = self.clock.for_rules();
        let positions = self.destination.clone();
        self.in_flight.start(move |mut loader| async move {
            let load = async {
                let mut state = fence_and_load(&store, &silent, asked.service, &mut loader).await?;
                let destination = match positions {
                    Some(positions) => Some(positions.apply_to(&mut state).await?),
                    None => None,
                };
                Ok(View { state, asked, store_health, destination })
            };
            let view = load.await;
            (loader, view)
        });
    }

    /// Waits for the load in flight. None means that it failed, or that a new one is due. It is safe to cancel.
    pub async fn finished(&mut self) -> Result<Option<View>> {
        let restored = self.destination.as_ref().map(|positions| positions.restored_after(self.noticed_restores));
        let view = tokio::select! {
            biased;
            view = self.in_flight.finished() => view?,
            Some(restores) = OptionFuture::from(restored) => {
                self.noticed_restores = restores;
                return Ok(None);
            }
        };
        self.schedule.finish_load(view.is_err(), time::now());
        self.failure = view.as_ref().err().cloned();
        match view {
            Ok(view) if view.state.generation() == self.generation => {
                self.viewed_restores = view.destination.as_ref().map_or(0, |destination| destination.restores);
                Ok(Some(view))
            }
            Ok(_) => Err(replaced_by_reset()),
            Err(error) if error.kind() == ErrorKind::Store => {
                self.health.load_failed(&error);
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
        tracing::info!(
            peer = peer.subtask.index,
            "subtask {} is silent, so it is fenced before its shards are taken over",
            peer.subtask.index
        );
        store.fence(peer, now).await?;
    }
    loader.load().await
}
