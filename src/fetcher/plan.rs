//! Which shards this subtask owns, which may start, and which entries it must keep for others. It does no I/O.

mod keeping;
mod peers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::discovery::{Listed, Stream};
use super::lineage::Family;
use super::shared::{ShardReport, ShardState, Shared, Totals};
use super::{Lineage, ShardAssigner};
use crate::model::time::{self, Moment};
use crate::model::{
    Activity, Checkpoint, JobState, Progress, Reason, Result, Shard, ShardKey, Snapshot, StreamStart, duration,
    merge_into,
};

/// An ended shard holds the watermark until its children are listed, for at most so many discovery intervals.
const LISTINGS_FOR_CHILDREN: u32 = 3;

pub(super) struct Begin {
    pub shard: Arc<Shard>,
    pub stream: Arc<Stream>,
    pub checkpoint: Checkpoint,
    pub start: Option<i64>,
    pub retention: Option<Duration>,
    pub keeps_keys_together: bool,
}

struct KnownStream {
    stream: Arc<Stream>,
    start: StreamStart,
    listed_at: Moment,
    retention: Option<Duration>,
    keeps_keys_together: bool,
}

enum Stage {
    Waiting {
        why: Activity,
        is_on_peer: bool,
    },
    Reading,
    /// Its end is stored.
    Ended {
        at: Option<Instant>,
    },
}

struct Owned {
    shard: Arc<Shard>,
    found_at: Moment,
    /// It was in the first listing, so its records may be older than this run.
    is_initial: bool,
    stage: Stage,
}

pub(super) struct Plan {
    shared: Arc<Shared>,
    /// What every snapshot of this process has in common.
    me: Snapshot,
    assigner: Arc<dyn ShardAssigner>,
    streams: BTreeMap<String, KnownStream>,
    listed: BTreeMap<ShardKey, Arc<Shard>>,
    with_children: BTreeSet<ShardKey>,
    view: JobState,
    viewed_at: Moment,
    /// The service's time then. Peers are judged at it, since an old view makes all look dead.
    view_time: i64,
    owned: BTreeMap<ShardKey, Owned>,
    /// Entries of shards that are not ours, of which we may have the only copy.
    carried: BTreeMap<ShardKey, Checkpoint>,
    /// Stored shards that a listing lacked, and since when.
    absent: BTreeMap<ShardKey, Moment>,
    /// Snapshots to empty once their entries are stored as ours.
    pub retired: Vec<Arc<Snapshot>>,
}

impl Plan {
    pub fn new(
        shared: Arc<Shared>,
        mut claim: Snapshot,
        assigner: Arc<dyn ShardAssigner>,
        view: JobState,
        streams: Vec<(Listed, StreamStart)>,
    ) -> Result<Self> {
        let carried =
            std::mem::take(&mut claim.shards).into_iter().map(|entry| (entry.checkpoint.key(), entry.checkpoint));
        let claimed_at = claim.time;
        let mut plan = Self {
            shared,
            me: claim,
            assigner,
            streams: BTreeMap::new(),
            listed: BTreeMap::new(),
            with_children: BTreeSet::new(),
            view: JobState::default(),
            viewed_at: Moment::default(),
            view_time: 0,
            owned: BTreeMap::new(),
            carried: carried.collect(),
            absent: BTreeMap::new(),
            retired: Vec::new(),
        };
        for (listed, start) in streams {
            let known = KnownStream {
                stream: listed.0.clone(),
                start,
                listed_at: Moment::default(),
                retention: None,
                keeps_keys_together: true,
            };
            plan.streams.insert(known.start.stream.clone(), known);
            plan.take_listing(listed)?;
        }
        plan.take_view(view, (Moment::now(), claimed_at));
        plan.meet_peers();
        Ok(plan)
    }

    pub fn take_listing(&mut self, (stream, asked, listing): Listed) -> Result<()> {
        let name = stream.publisher.stream();
        let known = self.streams.get_mut(name).expect("only known streams are listed");
        known.start.check_same_stream(listing.created)?;
        if known.keeps_keys_together && !listing.keeps_keys_together {
            tracing::warn!(
                "stream {name:?} uses AUTO record distribution, which spreads a key over shards, so keys keep no order"
            );
        }
        let is_initial = known.listed_at == Moment::default();
        (known.listed_at, known.retention, known.keeps_keys_together) =
            (asked, listing.retention, listing.keeps_keys_together);
        self.listed.retain(|key, _| &*key.stream != name);
        self.with_children.retain(|key| &*key.stream != name);
        for shard in listing.shards.into_iter().map(Arc::new) {
            self.with_children.extend(shard.parent_keys());
            self.listed.insert(shard.key.clone(), shard.clone());
            if self.assigner.owner(&shard, self.me.subtask.parallelism) == self.me.subtask.index {
                let stage = Stage::Waiting { why: Activity::new(Reason::CatchingUp, "starting"), is_on_peer: false };
                let found = Owned { shard: shard.clone(), found_at: Moment::now(), is_initial, stage };
                self.owned.entry(shard.key.clone()).or_insert(found).shard = shard.clone();
            }
        }
        Ok(())
    }

    pub fn take_view(&mut self, mut view: JobState, asked: (Moment, i64)) {
        // The load may be older than our own last snapshot.
        let own = self.view.latest.remove(&self.me.subtask.index);
        std::mem::swap(&mut self.view, &mut view);
        own.into_iter().for_each(|own| self.take_stored(own));
        (self.viewed_at, self.view_time) = asked;
        self.shed_and_adopt();
    }

    pub fn take_stored(&mut self, snapshot: Arc<Snapshot>) {
        if snapshot.generation != self.me.generation {
            return;
        }
        for entry in &snapshot.shards {
            merge_into(&mut self.view.positions, &entry.checkpoint);
            let key = entry.checkpoint.key();
            if let Some(owned) =
                self.owned.get_mut(&key).filter(|owned| entry.checkpoint.ended && matches!(owned.stage, Stage::Reading))
            {
                owned.stage = Stage::Ended { at: Some(Instant::now()) };
                self.shared.shards.remove(&key);
                tracing::info!("{key} has ended");
            }
        }
        self.view.latest.insert(snapshot.subtask.index, snapshot);
    }

    /// The shards that may start now.
    pub fn begin(&mut self) -> Result<Vec<Begin>> {
        let (is_loss_suspected, now) = (self.review_absent()?, self.shared.clock.now());
        let handovers = self.handovers();
        let (mut family, mut begins) = (Family::new(&self.listed, &self.view.positions), Vec::new());
        for (key, owned) in self.owned.iter_mut().filter(|(_, owned)| matches!(owned.stage, Stage::Waiting { .. })) {
            let stored = self.view.positions.get(key);
            let blocker = family.blocker(key).filter(|_| self.shared.source.lineage == Lineage::ParentsFirst);
            let obstacle = match (handovers.get(key), blocker) {
                _ if stored.is_some_and(|stored| stored.ended) => {
                    owned.stage = Stage::Ended { at: None };
                    continue;
                }
                (Some(handover), _) => Some((handover.clone(), true)),
                (None, Some(parent)) => {
                    let owner =
                        self.listed.get(&parent).map(|parent| self.assigner.owner(parent, self.me.subtask.parallelism));
                    let place = owner
                        .map_or_else(|| ", which is no longer listed".into(), |owner| format!(" on subtask {owner}"));
                    let is_stopped = owner
                        .and_then(|owner| self.view.latest.get(&owner))
                        .is_some_and(|last| !last.is_live_at(self.view_time));
                    let remark =
                        if is_stopped && owner != Some(self.me.subtask.index) { ", which is not running" } else { "" };
                    let why = Activity::new(
                        Reason::WaitingForParent,
                        format_args!("waiting for parent {}{place}{remark}", parent.shard),
                    );
                    Some((why, owner != Some(self.me.subtask.index)))
                }
                (None, None) => None,
            };
            if let Some((why, is_on_peer)) = obstacle {
                if is_on_peer && !matches!(&owned.stage, Stage::Waiting { why: before, .. } if *before == why) {
                    tracing::info!("{key} is {}", why.detail);
                }
                owned.stage = Stage::Waiting { why, is_on_peer };
                continue;
            }
            let is_wanted = owned.is_initial || self.shared.goal.is_none();
            if is_loss_suspected || owned.found_at > self.viewed_at || !is_wanted || !self.listed.contains_key(key) {
                continue;
            }

            let known = &self.streams[&*key.stream];
            let mut checkpoint = stored.cloned().unwrap_or_else(|| Checkpoint::unread(key));
            if self.shared.source.lineage == Lineage::ParentsFirst {
                checkpoint.watermark = family.watermark(key, &|_| None);
            }
            // What had expired before the job began is no loss. A shard that was found while running is new.
            let unread_since =
                || family.inherited_through(key).max(Some(if owned.is_initial { known.start.decided } else { now }));
            checkpoint.through = checkpoint.through.or_else(unread_since);
            if let Some((through, retention)) = checkpoint.through.zip(known.retention)
                && owned.is_initial
                && time::between(through, now) > retention
            {
                let (through, kept) = (time::format(through), duration::format_rough(retention));
                self.shared.report_loss(
                    key,
                    &format!("it is settled through {through}, and the stream keeps records for {kept}"),
                )?;
                checkpoint.through = Some(now);
            }
            owned.stage = Stage::Reading;
            self.shared.shards.insert(key.clone(), ShardState::new(checkpoint.clone()));
            let (stream, start) = (known.stream.clone(), checkpoint.start.or(known.start.start));
            let (retention, keeps_keys_together) = (known.retention, known.keeps_keys_together);
            begins.push(Begin {
                shard: owned.shard.clone(),
                stream,
                checkpoint,
                start,
                retention,
                keeps_keys_together,
            });
        }
        Ok(begins)
    }

    /// Whether the peers' snapshots must be read now, before something can go on.
    pub fn needs_fresh_view(&self) -> bool {
        let found = self
            .owned
            .values()
            .filter(|owned| matches!(owned.stage, Stage::Waiting { .. }))
            .map(|owned| &owned.found_at);
        found.chain(self.absent.values()).any(|since| *since > self.viewed_at)
    }

    pub fn waits_on_peers(&self) -> bool {
        self.owned.values().any(|owned| matches!(owned.stage, Stage::Waiting { is_on_peer: true, .. }))
    }

    pub fn has_unstored_end(&self) -> bool {
        self.shared.shards.iter().any(|state| state.ledger.is_ended())
    }

    fn is_done(&self, key: &ShardKey, owned: &Owned) -> bool {
        let is_finished =
            |state: &ShardState| state.ledger.is_ended() || (state.has_reached_goal && state.ledger.is_empty());
        match owned.stage {
            Stage::Waiting { .. } => !owned.is_initial,
            Stage::Reading => self.shared.shards.get(key).is_some_and(|state| is_finished(&state)),
            Stage::Ended { .. } => true,
        }
    }

    pub fn has_reached_goal(&self) -> bool {
        self.shared.goal.is_some()
            && !self.suspects_loss()
            && self.owned.iter().all(|(key, owned)| self.is_done(key, owned))
    }

    /// The lowest progress of the shards: as it bounds the watermark, and as it holds other shards back.
    pub fn progress(&self) -> (Progress, Progress) {
        let (shards, idle_after) = (&self.shared.shards, self.shared.watermarks.idle_after);
        let live = |key: &ShardKey| shards.get(key)?.ledger.watermark();
        let grace = self.shared.source.discovery_interval.saturating_mul(LISTINGS_FOR_CHILDREN);
        let mut family = Family::new(&self.listed, &self.view.positions);
        let (mut lowest, mut alignment) = (Progress::Idle, Progress::Idle);
        for (key, owned) in &self.owned {
            let is_succeeded = self.with_children.contains(key);
            let progress = match (&owned.stage, shards.get(key).as_deref()) {
                (_, Some(state)) if state.ledger.is_ended() && is_succeeded => Progress::Idle,
                (_, Some(state)) => {
                    alignment = alignment.min(state.alignment(idle_after));
                    state.progress(idle_after)
                }
                (Stage::Ended { at }, _) if is_succeeded || at.is_none_or(|at| at.elapsed() > grace) => Progress::Idle,
                (_, None) => Progress::Unknown,
            };
            let is_read = matches!(owned.stage, Stage::Reading);
            lowest = lowest.min(if progress == Progress::Unknown && !is_read {
                Progress::at(family.watermark(key, &live))
            } else {
                progress
            });
        }
        (lowest, alignment)
    }

    pub fn reports(&self, overriding: Option<&Activity>) -> Vec<ShardReport> {
        let now = self.shared.clock.now();
        let report = |(key, owned): (&ShardKey, &Owned)| {
            let (is_done, retention) = (self.is_done(key, owned), self.streams[&*key.stream].retention);
            if let Some(state) = self.shared.shards.get(key) {
                let (activity, lag) = (state.activity(overriding, now), state.delivery_lag(now));
                return ShardReport {
                    checkpoint: state.ledger.checkpoint(),
                    activity,
                    lag,
                    totals: state.totals,
                    is_done,
                    retention,
                };
            }
            let checkpoint = self.view.positions.get(key).cloned().unwrap_or_else(|| Checkpoint::unread(key));
            let activity = if let Stage::Waiting { why, .. } = &owned.stage { why.clone() } else { Activity::ended() };
            ShardReport { checkpoint, activity, lag: None, totals: Totals::default(), is_done, retention }
        };
        self.owned.iter().map(report).collect()
    }
}
