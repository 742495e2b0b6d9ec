use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::outlets::SharedSideline;
use super::settings::check_size;
use super::stage::{Command, Stage};
use super::{Distributor, DistributorType, DmuxSettings, Fnv1a, Hash, RoundRobin, Sideline, Sink, Source};
use crate::model::{Error, ErrorKind, Result, Watched};

/// Sets up a stage.
pub struct Dmux {
    pub(super) settings: DmuxSettings,
    /// None for `KeyOrdered`, which saves looking at each key a second time.
    pub(super) distributor: Option<Box<dyn Distributor>>,
    pub(super) drain_timeout: Duration,
}

impl Dmux {
    /// A stage with these settings and a drain timeout of 25 s.
    pub fn new(settings: DmuxSettings) -> Self {
        let distributor: Option<Box<dyn Distributor>> = match settings.distributor_type {
            DistributorType::KeyOrdered => None,
            DistributorType::Hash => Some(Box::new(Hash(Fnv1a))),
            DistributorType::RoundRobin => Some(Box::new(RoundRobin::default())),
        };
        Self { settings, distributor, drain_timeout: Duration::from_secs(25) }
    }

    /// Replaces the distributor that the settings name.
    #[must_use]
    pub fn distributor(self, distributor: impl Distributor) -> Self {
        Self { distributor: Some(Box::new(distributor)), ..self }
    }

    /// How long a stop waits for deliveries in flight.
    #[must_use]
    pub fn drain_timeout(self, drain_timeout: Duration) -> Self {
        Self { drain_timeout, ..self }
    }

    /// Starts the stage on the current tokio runtime, without a sideline.
    pub fn connect<S: Source>(self, source: S, sink: impl Sink<S::Item>) -> Result<DmuxHandle> {
        if self.settings.sideline.is_some() {
            return Err(Error::setting("dmux.sideline", "is set, so connect with `connect_with_sideline`"));
        }
        self.start(source, sink, None)
    }

    /// Starts the stage, parking items in `sideline` as `settings.sideline` or else its defaults say.
    pub fn connect_with_sideline<S: Source>(
        mut self,
        source: S,
        sink: impl Sink<S::Item>,
        sideline: impl Sideline<S::Item>,
    ) -> Result<DmuxHandle> {
        self.settings.sideline.get_or_insert_default();
        self.start(source, sink, Some(Arc::new(sideline)))
    }

    fn start<S: Source>(
        mut self,
        source: S,
        sink: impl Sink<S::Item>,
        sideline: Option<SharedSideline<S::Item>>,
    ) -> Result<DmuxHandle> {
        self.settings = self.settings.checked()?;
        let (commands, inbox) = mpsc::unbounded_channel();
        let handle = DmuxHandle { commands, outcome: Arc::default(), stats: Arc::default() };
        let source = Arc::new(source);
        let outcome = handle.outcome.clone();
        let stage = tokio::spawn(Stage::new(self, source, sink, sideline, handle.stats.clone()).run(inbox));
        tokio::spawn(async move {
            let result = stage.await.unwrap_or_else(|cause| Err(Error::panicked("the Dmux stage", cause)));
            outcome.update(|outcome| *outcome = Some(result));
        });
        Ok(handle)
    }
}

impl fmt::Debug for Dmux {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dmux").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// Controls a running stage. Dropping the last clone stops it.
///
/// ```
/// use shardmux::dmux::{Dmux, DmuxSettings, Failure, FixedBatchSource, Sink};
///
/// # #[derive(Clone)]
/// # struct Ignore;
/// # impl Sink<String> for Ignore {
/// #     async fn consume(&mut self, _: &String) -> Result<(), Failure> { Ok(()) }
/// # }
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// let endless = FixedBatchSource::new(1, ["tick".to_owned()]).cycle(true);
/// let stage = Dmux::new(DmuxSettings::with_size(2)).connect(endless, Ignore)?;
/// stage.resize(8).await?;
/// assert_eq!(stage.size(), 8);
/// stage.stop().await
/// # }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct DmuxHandle {
    commands: mpsc::UnboundedSender<(Command, oneshot::Sender<()>)>,
    outcome: Arc<Watched<Option<Result<()>>>>,
    pub(crate) stats: Arc<Stats>,
}

impl DmuxHandle {
    async fn command(&self, command: Command) -> Result<()> {
        let (done, applied) = oneshot::channel();
        self.commands.send((command, done)).ok();
        applied.await.map_err(|_| Error::new(ErrorKind::Stopped, "the stage has stopped"))
    }

    /// Changes the number of workers. Deliveries in flight finish, and key order holds.
    pub async fn resize(&self, size: usize) -> Result<()> {
        check_size(size)?;
        self.command(Command::Resize(size)).await
    }

    /// Starts no delivery until [`resume`](Self::resume).
    pub async fn pause(&self) -> Result<()> {
        self.command(Command::Pause(true)).await
    }

    /// Ends a pause.
    pub async fn resume(&self) -> Result<()> {
        self.command(Command::Pause(false)).await
    }

    /// Finishes the deliveries in flight, closes the source, and gives the stage's outcome.
    pub async fn stop(&self) -> Result<()> {
        self.command(Command::Stop).await.ok();
        self.join().await
    }

    /// Waits until the stage has ended, and gives its first error.
    pub async fn join(&self) -> Result<()> {
        self.outcome.until(|outcome| outcome.clone()).await
    }

    /// As [`join`](Self::join), but gives none if the stage still runs after `timeout`.
    pub async fn join_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        tokio::time::timeout(timeout, self.join()).await.ok()
    }

    /// The number of workers.
    pub fn size(&self) -> usize {
        self.stats.size.load(Ordering::Relaxed) as usize
    }

    /// The number of workers that are in a call of the sink.
    pub fn busy_workers(&self) -> usize {
        self.stats.busy.load(Ordering::Relaxed) as usize
    }
}

#[derive(Debug, Default)]
pub(crate) struct Stats {
    pub size: AtomicU64,
    pub busy: AtomicU64,
    pub retries: AtomicU64,
    pub parked_records: AtomicU64,
    pub parked_keys: AtomicU64,
    /// Calls of the sink by duration; the last counts those above every bound.
    pub latency_counts: [AtomicU64; Self::LATENCY_BOUNDS.len() + 1],
    pub latency_micros: AtomicU64,
    pub last_error: Mutex<Option<(tokio::time::Instant, String)>>,
}

impl Stats {
    /// In seconds.
    pub const LATENCY_BOUNDS: [f64; 11] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 10.0];

    pub(super) fn observe(&self, latency: Duration) {
        let bucket = Self::LATENCY_BOUNDS.partition_point(|bound| *bound < latency.as_secs_f64());
        self.latency_counts[bucket].fetch_add(1, Ordering::Relaxed);
        self.latency_micros.fetch_add(latency.as_micros() as u64, Ordering::Relaxed);
    }
}
