//! A member's rounds. Each stores a beat, which renews its tenure, and then takes a census of the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::{timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::fetcher::{Process, patiently};
use crate::model::time::{Moment, later};
use crate::model::{Beat, Error, ErrorKind, Presence, Result, WarningLimit, Watched, duration, time};
use crate::rules::{BeatNumber, Sighting, Tenure};
use crate::state::Census;

/// A beat that takes more heartbeats is given up, so that another is tried before the member counts as dead.
const BEAT_PATIENCE: u32 = 2;
/// After a failure, rounds are so many times as frequent.
const RETRIES_PER_HEARTBEAT: u32 = 4;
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
}

/// The task that makes the rounds.
pub(super) struct Beating {
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Heart {
    /// Makes the first round, so that a store that does not work is an error.
    pub async fn start(process: Arc<Process>, presence: Presence, heartbeat: Duration) -> Result<(Arc<Self>, Beating)> {
        process.control.begin_tenure(Tenure::new(heartbeat));
        patiently(|| process.store.last_beats()).await?;
        let heart = Arc::new(Self {
            presence: Watched::new(presence.clone()),
            outlook: Watched::default(),
            prompt: Notify::new(),
        });
        let rounds = tokio::sync::Mutex::new(Rounds {
            census: Census::new(&process.store),
            heart: heart.clone(),
            published: presence,
            number: BeatNumber::default(),
            steady_at: None,
            process,
            heartbeat,
        });
        patiently(|| async { rounds.lock().await.make_one().await }).await?;
        let stop = CancellationToken::new();
        let task = AbortOnDropHandle::new(tokio::spawn(rounds.into_inner().run(stop.clone())));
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

struct Rounds {
    process: Arc<Process>,
    heart: Arc<Heart>,
    heartbeat: Duration,
    census: Census,
    /// What the beats of the current revision say.
    published: Presence,
    number: BeatNumber,
    /// When the last round ended, if it succeeded.
    steady_at: Option<Instant>,
}

impl Rounds {
    async fn run(mut self, stop: CancellationToken) {
        let warnings = WarningLimit::default();
        let mut due = later(time::now(), self.heartbeat);
        // A round is never broken off, or its beat could land after the member has struck itself off.
        while stop.run_until_cancelled(timeout_at(due.into(), self.heart.prompt.notified())).await.is_some() {
            let began = time::now();
            due = match self.make_one().await {
                Ok(()) => {
                    self.census.roster.next_verdict_at().into_iter().fold(later(began, self.heartbeat), Instant::min)
                }
                Err(error) if error.kind() == ErrorKind::Store => {
                    warnings.warn(format_args!("the heartbeat fails, so this member pauses until it works: {error}"));
                    self.process.health.last_error.set(error.to_string());
                    later(began, self.heartbeat / RETRIES_PER_HEARTBEAT)
                }
                Err(error) => {
                    self.process.control.fail(error);
                    later(began, self.heartbeat)
                }
            };
        }
        if let Err(error) = self.census.strike_off(&self.published.id).await {
            tracing::warn!("the other members take this one's indexes only once it counts as dead: {error}");
        }
    }

    async fn make_one(&mut self) -> Result<()> {
        let steady_at = self.steady_at.take();
        let patience = self.heartbeat.saturating_mul(BEAT_PATIENCE);
        let store = self.process.store.to_string();
        let late = |_| {
            let problem = format!("{store} did not answer in {}", duration::format(patience));
            Error::new(ErrorKind::Store, format_args!("{problem}; if it is always so slow, raise fleet.heartbeat"))
        };
        timeout(patience, self.beat()).await.map_err(late)??;
        if steady_at.is_none_or(|steady_at| time::now() > later(steady_at, patience)) {
            self.census.roster.excuse_all(time::now());
        }
        let asked = Moment::now();
        timeout(patience, self.census.take()).await.map_err(late)??;
        self.steady_at = Some(time::now());
        let peers =
            self.census.roster.live().filter(|peer| peer.beat.presence.id != self.published.id).cloned().collect();
        self.heart.outlook.update(|outlook| *outlook = Outlook { asked, peers });
        timeout(self.heartbeat / 2, self.census.tidy(Some(&self.published.id))).await.ok();
        Ok(())
    }

    async fn beat(&mut self) -> Result<()> {
        let presence = self.heart.presence();
        self.number.revision += u32::from(presence != self.published);
        self.number.count += 1;
        self.published = presence.clone();
        let begun = time::now();
        self.process.store.store_beat(self.number, &Beat { time: self.process.streams.clock.now(), presence }).await?;
        self.process.control.with_tenure(|tenure| tenure.renew(begun, time::now()));
        Ok(())
    }
}
