//! A member's rounds. Each stores a heartbeat, which renews its lease, and then takes a listing of the others.
//!
//! Heartbeats, listings and the deletion of old heartbeats run side by side, so that a slow listing delays no heartbeat.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::fetcher::{Clock, Control, Health, Lease};
use crate::state::{Heartbeat, HeartbeatNumber, HeartbeatReader, PeerState, Presence, StateStore};
use crate::util::time::{self, LogicalTime, later};
use crate::util::{Error, ErrorKind, Result, WarningLimit, Watched, duration, retry_briefly};

/// A heartbeat that takes more heartbeats is given up, so that another is tried before the member counts as dead.
const BEAT_TIMEOUT: u32 = 2;
/// After a failure, rounds are so many times as frequent.
const RETRIES_PER_HEARTBEAT: u32 = 4;
const SLOW_STORE_ADVICE: &str = "if the store is always so slow, raise fleet.heartbeat";
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// What the tasks of a member work with.
#[derive(Clone)]
pub(super) struct MemberContext {
    pub store: StateStore,
    pub clock: Clock,
    pub control: Control,
    pub health: Arc<Health>,
}

/// The other live members, as one listing showed them.
#[derive(Clone, Debug, Default)]
pub(super) struct MembershipView {
    pub asked: LogicalTime,
    pub peers: Arc<[PeerState]>,
}

impl MembershipView {
    pub fn presences(&self) -> impl Iterator<Item = &Presence> {
        self.peers.iter().map(|peer| &peer.beat.presence)
    }
}

/// The member's side of its rounds.
#[derive(Debug)]
pub(super) struct MemberHandle {
    presence: Watched<Presence>,
    view: Watched<MembershipView>,
    prompt: Notify,
    /// None while heartbeats fail.
    last_beat: Watched<Option<StoredHeartbeat>>,
    /// What the last listing has found to delete.
    outdated_heartbeats: Watched<Vec<String>>,
    /// The earliest time at which a listing could show a death.
    timeout_at: Watched<Option<Instant>>,
}

#[derive(Clone, Copy, Debug)]
struct StoredHeartbeat {
    count: u64,
    at: Instant,
    /// Since then every heartbeat was stored in time.
    steady_since: Instant,
}

/// The task that makes the rounds.
pub(super) struct HeartbeatTask {
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl MemberHandle {
    /// Stores the first heartbeat, so that a store that does not work is an error.
    pub async fn start(
        context: MemberContext,
        presence: Presence,
        heartbeat: Duration,
    ) -> Result<(Arc<Self>, HeartbeatTask)> {
        context.control.begin_lease(Lease::new(heartbeat));
        retry_briefly(|| context.store.last_heartbeats()).await?;
        let member_handle = Arc::new(Self {
            presence: Watched::new(presence.clone()),
            view: Watched::default(),
            prompt: Notify::new(),
            last_beat: Watched::default(),
            outdated_heartbeats: Watched::default(),
            timeout_at: Watched::default(),
        });
        let member_id = presence.id.clone();
        let heartbeater = tokio::sync::Mutex::new(Heartbeater {
            context: context.clone(),
            member_handle: member_handle.clone(),
            heartbeat,
            published: presence,
            number: HeartbeatNumber::default(),
            warnings: WarningLimit::default(),
        });
        retry_briefly(|| async { heartbeater.lock().await.beat().await }).await?;
        let heartbeat_reader = HeartbeatReader::new(&context.store);
        let mut lister = MemberLister {
            context,
            member_handle: member_handle.clone(),
            heartbeat,
            member_id,
            heartbeat_reader,
            last: None,
        };
        let stop = CancellationToken::new();
        let heartbeat_task = heartbeater.into_inner().run(stop.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let deleting = delete_outdated_heartbeats(lister.context.store.clone(), lister.member_handle.clone());
            tokio::select! {
                biased;
                () = heartbeat_task => {}
                () = lister.run() => {}
                () = deleting => {}
            }
            if let Err(error) = lister.heartbeat_reader.deregister(&lister.member_id).await {
                tracing::warn!("the other members take this one's indexes only once it counts as dead: {error}");
            }
        }));
        Ok((member_handle, HeartbeatTask { stop, task }))
    }

    pub fn presence(&self) -> Presence {
        self.presence.read(Clone::clone)
    }

    /// A change is stored at once, not with the next heartbeat.
    pub fn publish(&self, change: impl FnOnce(&mut Presence)) {
        let before = self.presence();
        self.presence.update_quietly(change);
        if self.presence() != before {
            self.prompt.notify_one();
        }
    }

    /// Waits for a listing that was asked for after `logical`. It is safe to cancel.
    pub async fn view_after(&self, logical: LogicalTime) -> MembershipView {
        self.view.until(|view| (view.asked > logical).then(|| view.clone())).await
    }

    pub async fn fresh_view(&self) -> MembershipView {
        let now = LogicalTime::now();
        self.prompt.notify_one();
        self.view_after(now).await
    }
}

impl HeartbeatTask {
    /// Ends the rounds, and takes the member's heartbeats out of the store.
    pub async fn stop(self) {
        self.stop.cancel();
        timeout(LEAVE_TIMEOUT, self.task).await.ok();
    }
}

struct Heartbeater {
    context: MemberContext,
    member_handle: Arc<MemberHandle>,
    heartbeat: Duration,
    /// What the heartbeats of the current revision say.
    published: Presence,
    number: HeartbeatNumber,
    warnings: WarningLimit,
}

impl Heartbeater {
    async fn run(mut self, stop: CancellationToken) {
        let mut due = later(time::now(), self.heartbeat);
        // A heartbeat is never broken off, or it could land after the member has struck itself off.
        while stop.run_until_cancelled(self.wait_until(due)).await.is_some() {
            let began = time::now();
            due = later(began, self.heartbeat);
            match self.beat().await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Store => {
                    let problem = "the heartbeat fails, so this member pauses until it works";
                    self.warnings.warn(format_args!("{problem}: {error}"));
                    self.context.health.last_error.set(error.to_string());
                    due = later(began, self.heartbeat / RETRIES_PER_HEARTBEAT);
                }
                Err(error) => self.context.control.fail(error),
            }
        }
    }

    /// A heartbeat comes sooner if there is news to publish, or if the listing that follows it could show a death.
    async fn wait_until(&self, due: Instant) {
        let timeout_is_due = async {
            time::reached(Some(self.member_handle.timeout_at.until(|at| at.take_if(|at| *at < due)).await)).await;
        };
        tokio::select! {
            biased;
            () = self.member_handle.prompt.notified() => {}
            () = time::reached(Some(due)) => {}
            () = timeout_is_due => {}
        }
    }

    async fn beat(&mut self) -> Result<()> {
        let presence = self.member_handle.presence();
        self.number.revision += u32::from(presence != self.published);
        self.number.count += 1;
        self.published = presence.clone();
        let MemberContext { store, clock, control, .. } = &self.context;
        let death_timeout = self.heartbeat.saturating_mul(BEAT_TIMEOUT);
        let begun = time::now();
        let stored =
            timeout(death_timeout, store.store_beat(self.number, &Heartbeat { time: clock.now(), presence })).await;
        let stored = stored.unwrap_or_else(|_| {
            let problem = format!("{store} did not answer in {}", duration::format(death_timeout));
            Err(Error::new(ErrorKind::Store, format_args!("{problem}; {SLOW_STORE_ADVICE}")))
        });
        if stored.is_err() {
            self.member_handle.last_beat.update(|last| *last = None);
            return stored;
        }
        let now = time::now();
        if now > later(begun, self.heartbeat) {
            let took = duration::format(Duration::from_millis((now - begun).as_millis() as u64));
            let problem = format!("a heartbeat took {took} to store in {store}, which can pause this member");
            self.warnings.warn(format_args!("{problem}; {SLOW_STORE_ADVICE}"));
        }
        control.with_lease(|lease| lease.renew(begun, now));
        self.member_handle.last_beat.update(|last| {
            let steady = last.filter(|last| now <= later(last.at, death_timeout));
            let steady_since = steady.map_or(now, |last| last.steady_since);
            *last = Some(StoredHeartbeat { count: self.number.count, at: now, steady_since });
        });
        Ok(())
    }
}

struct MemberLister {
    context: MemberContext,
    member_handle: Arc<MemberHandle>,
    heartbeat: Duration,
    member_id: String,
    heartbeat_reader: HeartbeatReader,
    /// The heartbeat before the last listing, if that listing succeeded.
    last: Option<StoredHeartbeat>,
}

impl MemberLister {
    /// It never ends.
    async fn run(&mut self) {
        let warnings = WarningLimit::default();
        let mut used_count = 0;
        loop {
            // A peer's silence means something only if the store has just taken a heartbeat of ours.
            let is_fresh = |beat: &StoredHeartbeat| {
                beat.count > used_count && time::now() <= later(beat.at, self.heartbeat / RETRIES_PER_HEARTBEAT)
            };
            let beat = self.member_handle.last_beat.until(|last| last.filter(is_fresh)).await;
            used_count = beat.count;
            match self.list_members(beat).await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Store => {
                    warnings.warn(format_args!("the members cannot be listed, so no index moves for now: {error}"));
                    self.context.health.last_error.set(error.to_string());
                }
                Err(error) => self.context.control.fail(error),
            }
        }
    }

    async fn list_members(&mut self, beat: StoredHeartbeat) -> Result<()> {
        if self.last.take().is_none_or(|last| last.steady_since != beat.steady_since) {
            self.heartbeat_reader.detector.excuse_all(time::now());
        }
        let asked = LogicalTime::now();
        tokio::select! {
            biased;
            // A listing that hangs must not outlast the outage that caused it.
            () = self.member_handle.last_beat.until(|last| last.is_none().then_some(())) => return Ok(()),
            taken = self.heartbeat_reader.take() => taken?,
        }
        self.last = Some(beat);
        let peers = self
            .heartbeat_reader
            .detector
            .live()
            .filter(|peer| peer.beat.presence.id != self.member_id)
            .cloned()
            .collect();
        self.member_handle.view.update(|view| *view = MembershipView { asked, peers });
        self.member_handle.timeout_at.update(|at| *at = self.heartbeat_reader.detector.next_timeout_at());
        self.member_handle
            .outdated_heartbeats
            .update(|names| *names = self.heartbeat_reader.outdated_heartbeats(Some(&self.member_id)));
        Ok(())
    }
}

/// It never ends. What stays is found again by a later listing.
async fn delete_outdated_heartbeats(store: StateStore, member_handle: Arc<MemberHandle>) {
    loop {
        let names =
            member_handle.outdated_heartbeats.until(|names| (!names.is_empty()).then(|| std::mem::take(names))).await;
        store.delete_heartbeats(names).await.ok();
    }
}
