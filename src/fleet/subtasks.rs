//! The subtasks that a member runs: starting them, letting them go, and what its heartbeats say of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::FleetSettings;
use super::load::LoadMeter;
use crate::fetcher::{Launched, SubtaskHandle};
use crate::state::Held;
use crate::util::time::{self, later};
use crate::util::{Error, Result};

/// An index that came for load does not go back for so many `rebalance_interval`s.
const INTERVALS_BEFORE_RETURN: u32 = 10;
const CONFIRMATION_RETRY: Duration = Duration::from_millis(100);

struct RunningSubtask {
    subtask: Arc<SubtaskHandle>,
    release: CancellationToken,
    /// Cancelled once none of its records can start any more.
    ended: CancellationToken,
    meter: LoadMeter,
    came_from: Option<String>,
    may_return_at: Instant,
}

/// How a subtask ended.
pub(super) struct Ending {
    pub index: u32,
    pub outcome: Result<()>,
}

pub(super) struct RunningSubtasks {
    settings: FleetSettings,
    running: BTreeMap<u32, RunningSubtask>,
    tasks: JoinSet<Ending>,
}

impl RunningSubtasks {
    pub fn new(settings: FleetSettings) -> Self {
        Self { settings, running: BTreeMap::new(), tasks: JoinSet::new() }
    }

    /// `came_from` is the member that gave the index up for load, if one did.
    pub fn start<T: Send + 'static>(&mut self, launched: Launched<T>, came_from: Option<String>) {
        let FleetSettings { rebalance_interval, drain_timeout, .. } = self.settings;
        let running = RunningSubtask {
            subtask: launched.handle.clone(),
            release: CancellationToken::new(),
            ended: CancellationToken::new(),
            meter: LoadMeter::new(rebalance_interval, time::now()),
            may_return_at: later(time::now(), rebalance_interval.saturating_mul(INTERVALS_BEFORE_RETURN)),
            came_from,
        };
        let index = running.subtask.subtask.index;
        let released = running.release.clone().cancelled_owned();
        let on_end = running.ended.clone().drop_guard();
        let run = launched.run(async move {
            released.await;
            drain_timeout
        });
        self.tasks.spawn(async move {
            let _on_end = on_end;
            Ending { index, outcome: run.await }
        });
        self.running.insert(index, running);
    }

    pub fn release(&self, index: u32) {
        if let Some(running) = self.running.get(&index) {
            running.release.cancel();
        }
    }

    /// None if no subtask runs. It is safe to cancel.
    pub async fn next_ending(&mut self) -> Option<Result<Ending>> {
        let ending = self.tasks.join_next().await?.map_err(|cause| Error::panicked("a subtask", cause));
        Some(ending.inspect(|ending| drop(self.running.remove(&ending.index))))
    }

    /// Waits until each subtask has stored a snapshot that was begun after this call, or has ended.
    pub async fn confirm_all(&self) {
        let confirm = |running: &RunningSubtask| {
            let subtask = running.subtask.clone();
            running.ended.clone().run_until_cancelled_owned(async move {
                while subtask.snapshot().await.is_err() {
                    sleep(CONFIRMATION_RETRY).await;
                }
            })
        };
        join_all(self.running.values().map(confirm)).await;
    }

    pub fn measure(&mut self, now: Instant) -> Vec<Held> {
        let held = |(index, running): (&u32, &mut RunningSubtask)| {
            running.meter.read(running.subtask.fetched.load(Relaxed), now);
            let came_from = if now < running.may_return_at { running.came_from.clone() } else { None };
            Held { index: *index, load: running.meter.load, came_from }
        };
        self.running.iter_mut().map(held).collect()
    }
}
