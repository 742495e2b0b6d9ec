//! Takes indexes that no member says it runs.
//!
//! Heartbeats only say whose turn it is. The index's last snapshot says whether it is free:
//!
//! 1. The snapshots are read first, and *then* the members are listed.
//! 2. A member that comes back stores a heartbeat first, and *then* its snapshots.
//! 3. So either the listing shows that it is alive, or its snapshot comes after the one that was read. Then the claim
//!    and that snapshot compete for one number, and the loser stands back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};

use super::heartbeater::{MemberHandle, MembershipView};
use crate::fetcher::{Arrivals, Launched, Launcher};
use crate::record::{Snapshot, Subtask};
use crate::state::{JobState, Loader, Presence};
use crate::util::Result;
use crate::util::time::{self, later};

/// After so many heartbeats any member may take an index, whoever should have.
const HEARTBEATS_OF_PRECEDENCE: u32 = 2;
const CLAIMS_AT_ONCE: usize = 16;

pub(super) struct IndexClaimer<T> {
    launcher: Arc<Launcher<T>>,
    member_handle: Arc<MemberHandle>,
    precedence: Duration,
    loader: Loader,
    /// As of the last look.
    state: JobState,
    /// None unless the run is bounded.
    arrivals: Option<Arrivals>,
    vacant_since: BTreeMap<u32, Instant>,
}

impl<T: Send + 'static> IndexClaimer<T> {
    pub fn new(launcher: Arc<Launcher<T>>, member_handle: Arc<MemberHandle>, heartbeat: Duration) -> Self {
        Self {
            loader: launcher.loader.sibling(),
            precedence: heartbeat.saturating_mul(HEARTBEATS_OF_PRECEDENCE),
            state: JobState::default(),
            arrivals: launcher.services.goal.time().map(Arrivals::new),
            vacant_since: BTreeMap::new(),
            launcher,
            member_handle,
        }
    }

    pub fn is_bounded(&self) -> bool {
        self.arrivals.is_some()
    }

    pub async fn look(&mut self) -> Result<()> {
        self.state = self.loader.look().await?;
        if let Some(arrivals) = &mut self.arrivals {
            arrivals.note(&self.state, self.member_handle.presence().parallelism);
        }
        Ok(())
    }

    /// The indexes that have reached the goal of a bounded run.
    pub fn finished(&self) -> BTreeSet<u32> {
        self.arrivals.as_ref().map(|arrivals| arrivals.finished.clone()).unwrap_or_default()
    }

    /// The indexes that need a member.
    pub fn open(&self, me: &Presence) -> Vec<u32> {
        let finished = self.finished();
        (0..me.parallelism).filter(|index| !finished.contains(index)).collect()
    }

    /// Of the plan's `vacancies`, those that are ours, or that their successor has left lying.
    pub fn due(&mut self, vacancies: &BTreeMap<u32, Option<&str>>, own_id: &str) -> BTreeSet<u32> {
        let now = time::now();
        self.vacant_since.retain(|index, _| vacancies.contains_key(index));
        let is_due = |(index, successor): &(&u32, &Option<&str>)| {
            let since = *self.vacant_since.entry(**index).or_insert(now);
            **successor == Some(own_id) || now >= later(since, self.precedence)
        };
        vacancies.iter().filter(is_due).map(|(index, _)| *index).collect()
    }

    /// Claims those of `wanted` that are free, and gives each subtask as soon as it has restored.
    pub async fn claim(
        &mut self,
        wanted: BTreeSet<u32>,
    ) -> Result<impl Stream<Item = Result<Option<Launched<T>>>> + use<T>> {
        self.look().await?;
        let me = self.member_handle.presence();
        let last_of = |index: u32| self.state.latest.get(&index).cloned();
        let needs_listing =
            wanted.iter().filter_map(|index| last_of(*index)).any(|last| last.running_member().is_some());
        let view = if needs_listing { self.member_handle.fresh_view().await } else { MembershipView::default() };
        let now = self.launcher.services.streams.clock.now();

        let mut claims = Vec::new();
        for index in self.open(&me).into_iter().filter(|index| wanted.contains(index)) {
            let last = last_of(index);
            if last.as_ref().is_none_or(|last| is_free(last, &view, now)) {
                let launcher = self.launcher.clone();
                let subtask = Subtask::new(index, me.parallelism)?;
                claims.push(async move { launcher.take_after(subtask, last.as_deref()).await });
            }
        }
        Ok(stream::iter(claims).buffer_unordered(CLAIMS_AT_ONCE))
    }
}

/// A membership view lacks the member itself. So it takes back an index that it had claimed without learning of it.
fn is_free(last: &Snapshot, view: &MembershipView, now: i64) -> bool {
    match last.running_member() {
        Some(member) => view.presences().all(|peer| peer.id != member),
        None => !last.is_live_at(now),
    }
}
