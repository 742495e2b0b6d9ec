//! A member's rounds. Each stores a beat, which renews its tenure, and then takes a census of the others.
//!
//! Beats, censuses and the deletion of old beats run side by side, so that a slow listing delays no beat.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::fetcher::{Process, Tenure, patiently};
use crate::state::{Beat, BeatNumber, Census, Presence, Sighting, StateStore};
use crate::util::time::{self, Moment, later};
use crate::util::{Error, ErrorKind, Result, WarningLimit, Watched, duration};

/// A beat that takes more heartbeats is given up, so that another is tried before the member counts as dead.
const BEAT_PATIENCE: u32 = 2;
/// After a failure, rounds are so many times as frequent.
const RETRIES_PER_HEARTBEAT: u32 = 4;
const SLOW_STORE_ADVICE: &str = "if the store is always so slow, raise fleet.heartbeat";
const FAREWELL_PATIENCE: Duration = Duration::from_secs(2);

/// The other live members, as one census showed them.
#[derive(Clone, Debug, Default)]
pub(super) struct Outlook {
    pub asked: Moment,
    pub peers: Arc<[Sighting]>,
}

impl Outlook {
    pub fn presences(&self) -> impl Iterator<Item = &Presence> {
        self.peers.iter().map(|peer| &peer.beat.presence)
    }
}

/// The member's side of its rounds.
#[derive(Debug)]
pub(super) struct Heart {
    presence: Watched<Presence>,
    outlook: Watched<Outlook>,
    prompt: Notify,
    /// None while beats fail.
    last_beat: Watched<Option<StoredBeat>>,
    /// What the last census has found to delete.
    outdated_beats: Watched<Vec<String>>,
    /// The earliest time at which a census could show a death.
    verdict_at: Watched<Option<Instant>>,
}

#[derive(Clone, Copy, Debug)]
struct StoredBeat {
    count: u64,
    at: Instant,
    /// Since then every beat was stored in time.
    steady_since: Instant,
}

/// The task that makes the rounds.
pub(super) struct Beating {
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Heart {
    /// Stores the first beat, so that a store that does not work is an error.
    pub async fn start(process: Arc<Process>, presence: Presence, heartbeat: Duration) -> Result<(Arc<Self>, Beating)> {
        process.control.begin_tenure(Tenure::new(heartbeat));
        patiently(|| process.store.last_beats()).await?;
        let heart = Arc::new(Self {
            presence: Watched::new(presence.clone()),
            outlook: Watched::default(),
            prompt: Notify::new(),
            last_beat: Watched::default(),
            outdated_beats: Watched::default(),
            verdict_at: Watched::default(),
        });
        let member_id = presence.id.clone();
        let beater = tokio::sync::Mutex::new(Heartbeater {
            process: process.clone(),
            heart: heart.clone(),
            heartbeat,
            published: presence,
            number: BeatNumber::default(),
            warnings: WarningLimit::default(),
        });
        patiently(|| async { beater.lock().await.beat().await }).await?;
        let census = Census::new(&process.store);
        let mut lister = MemberLister { process, heart: heart.clone(), heartbeat, member_id, census, last: None };
        let stop = CancellationToken::new();
        let beating = beater.into_inner().run(stop.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let deleting = delete_outdated_beats(lister.process.store.clone(), lister.heart.clone());
            tokio::select! {
                biased;
                () = beating => {}
                () = lister.run() => {}
                () = deleting => {}
            }
            if let Err(error) = lister.census.strike_off(&lister.member_id).await {
                tracing::warn!("the other members take this one's indexes only once it counts as dead: {error}");
            }
        }));
        Ok((heart, Beating { stop, task }))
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

    /// Waits for a census that was asked for after `moment`. It is safe to cancel.
    pub async fn outlook_after(&self, moment: Moment) -> Outlook {
        self.outlook.until(|outlook| (outlook.asked > moment).then(|| outlook.clone())).await
    }

    pub async fn fresh_outlook(&self) -> Outlook {
        let now = Moment::now();
        self.prompt.notify_one();
        self.outlook_after(now).await
    }
}

impl Beating {
    /// Ends the rounds, and takes the member's beats out of the store.
    pub async fn stop(self) {
        self.stop.cancel();
        timeout(FAREWELL_PATIENCE, self.task).await.ok();
    }
}

struct Heartbeater {
    process: Arc<Process>,
    heart: Arc<Heart>,
    heartbeat: Duration,
    /// What the beats of the current revision say.
    published: Presence,
    number: BeatNumber,
    warnings: WarningLimit,
}

impl Heartbeater {
    async fn run(mut self, stop: CancellationToken) {
        let mut due = later(time::now(), self.heartbeat);
        // A beat is never broken off, or it could land after the member has struck itself off.
        while stop.run_until_cancelled(self.wait_until(due)).await.is_some() {
            let began = time::now();
            due = later(began, self.heartbeat);
            match self.beat().await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Store => {
                    let problem = "the heartbeat fails, so this member pauses until it works";
                    self.warnings.warn(format_args!("{problem}: {error}"));
                    self.process.health.last_error.set(error.to_string());
                    due = later(began, self.heartbeat / RETRIES_PER_HEARTBEAT);
                }
                Err(error) => self.process.control.fail(error),
            }
        }
    }

    /// A beat comes sooner if there is news to publish, or if the census that follows it could show a death.
    async fn wait_until(&self, due: Instant) {
        let verdict_is_due = async {
            time::reached(Some(self.heart.verdict_at.until(|at| at.take_if(|at| *at < due)).await)).await;
        };
        tokio::select! {
            biased;
            () = self.heart.prompt.notified() => {}
            () = time::reached(Some(due)) => {}
            () = verdict_is_due => {}
        }
    }

    async fn beat(&mut self) -> Result<()> {
        let presence = self.heart.presence();
        self.number.revision += u32::from(presence != self.published);
        self.number.count += 1;
        self.published = presence.clone();
        let Process { store, streams, control, .. } = &*self.process;
        let patience = self.heartbeat.saturating_mul(BEAT_PATIENCE);
        let begun = time::now();
        let stored =
            timeout(patience, store.store_beat(self.number, &Beat { time: streams.clock.now(), presence })).await;
        let stored = stored.unwrap_or_else(|_| {
            let problem = format!("{store} did not answer in {}", duration::format(patience));
            Err(Error::new(ErrorKind::Store, format_args!("{problem}; {SLOW_STORE_ADVICE}")))
        });
        if stored.is_err() {
            self.heart.last_beat.update(|last| *last = None);
            return stored;
        }
        let now = time::now();
        if now > later(begun, self.heartbeat) {
            let took = duration::format(Duration::from_millis((now - begun).as_millis() as u64));
            let problem = format!("a heartbeat took {took} to store in {store}, which can pause this member");
            self.warnings.warn(format_args!("{problem}; {SLOW_STORE_ADVICE}"));
        }
        control.with_tenure(|tenure| tenure.renew(begun, now));
        self.heart.last_beat.update(|last| {
            let steady = last.filter(|last| now <= later(last.at, patience));
            let steady_since = steady.map_or(now, |last| last.steady_since);
            *last = Some(StoredBeat { count: self.number.count, at: now, steady_since });
        });
        Ok(())
    }
}

struct MemberLister {
    process: Arc<Process>,
    heart: Arc<Heart>,
    heartbeat: Duration,
    member_id: String,
    census: Census,
    /// The beat before the last census, if that census succeeded.
    last: Option<StoredBeat>,
}

impl MemberLister {
    /// It never ends.
    async fn run(&mut self) {
        let warnings = WarningLimit::default();
        let mut used_count = 0;
        loop {
            // A peer's silence means something only if the store has just taken a beat of ours.
            let is_fresh = |beat: &StoredBeat| {
                beat.count > used_count && time::now() <= later(beat.at, self.heartbeat / RETRIES_PER_HEARTBEAT)
            };
            let beat = self.heart.last_beat.until(|last| last.filter(is_fresh)).await;
            used_count = beat.count;
            match self.take_census(beat).await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Store => {
                    warnings.warn(format_args!("the members cannot be listed, so no index moves for now: {error}"));
                    self.process.health.last_error.set(error.to_string());
                }
                Err(error) => self.process.control.fail(error),
            }
        }
    }

    async fn take_census(&mut self, beat: StoredBeat) -> Result<()> {
        if self.last.take().is_none_or(|last| last.steady_since != beat.steady_since) {
            self.census.roster.excuse_all(time::now());
        }
        let asked = Moment::now();
        tokio::select! {
            biased;
            // A listing that hangs must not outlast the outage that caused it.
            () = self.heart.last_beat.until(|last| last.is_none().then_some(())) => return Ok(()),
            taken = self.census.take() => taken?,
        }
        self.last = Some(beat);
        let peers = self.census.roster.live().filter(|peer| peer.beat.presence.id != self.member_id).cloned().collect();
        self.heart.outlook.update(|outlook| *outlook = Outlook { asked, peers });
        self.heart.verdict_at.update(|at| *at = self.census.roster.next_verdict_at());
        self.heart.outdated_beats.update(|names| *names = self.census.outdated_beats(Some(&self.member_id)));
        Ok(())
    }
}

/// It never ends. What stays is found again by a later census.
async fn delete_outdated_beats(store: StateStore, heart: Arc<Heart>) {
    loop {
        let names = heart.outdated_beats.until(|names| (!names.is_empty()).then(|| std::mem::take(names))).await;
        store.delete_beats(names).await.ok();
    }
}
