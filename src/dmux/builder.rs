use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::sideline::SharedSideline;
use super::stage::Stage;
use super::stage_host::{StageHost, Warnings};
use super::{
    Distributor, DistributorType, DmuxHandle, DmuxSettings, Fnv1a, Hash, RoundRobin, Sideline, Sink, Source, Stats,
};
use crate::util::{Error, Result};

/// Sets up a stage.
pub struct Dmux {
    settings: DmuxSettings,
    distributor: Option<Box<dyn Distributor>>,
    drain_timeout: Duration,
    is_replay: bool,
}

impl Dmux {
    /// A stage with these settings and a drain timeout of 25 s.
    pub fn new(settings: DmuxSettings) -> Self {
        let distributor: Option<Box<dyn Distributor>> = match settings.distributor_type {
            DistributorType::KeyOrdered => None,
            DistributorType::Hash => Some(Box::new(Hash(Fnv1a))),
            DistributorType::RoundRobin => Some(Box::new(RoundRobin::default())),
        };
        Self { settings, distributor, drain_timeout: Duration::from_secs(25), is_replay: false }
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

    /// Somebody waits for a replay, and a key that it gives up only stays parked. So it waits out no outage.
    pub(crate) fn for_replay(self) -> Self {
        Self { is_replay: true, ..self }
    }

    /// Starts the stage on the current tokio runtime, without a sideline.
    ///
    /// Keys that are parked in a fetcher's store stay parked, and their later records are parked behind them.
    pub fn connect<S: Source>(self, source: S, sink: impl Sink<S::Item>) -> Result<DmuxHandle> {
        if self.settings.sideline.is_some() {
            return Err(Error::setting("dmux.sideline", "is set, so connect with `connect_with_sideline`"));
        }
        let parked = source.source_control().and_then(|source_control| source_control.0.stored_sideline());
        self.start(source, sink, parked)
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
        self,
        source: S,
        sink: impl Sink<S::Item>,
        sideline: Option<SharedSideline<S::Item>>,
    ) -> Result<DmuxHandle> {
        let settings = self.settings.checked()?;
        let stats = Arc::<Stats>::default();
        let host = StageHost {
            pending_room: Arc::new(Semaphore::new(0)),
            source_control: source.source_control().map(|handle| handle.0),
            source: Arc::new(source),
            sink,
            sideline,
            sideline_settings: settings.sideline.clone(),
            stats: stats.clone(),
            warnings: Warnings::default(),
            is_replay: self.is_replay,
        };
        let stage = Stage::new(settings, self.distributor, self.drain_timeout, host);
        Ok(DmuxHandle::spawn(stats, |requests| stage.run(requests)))
    }
}

impl fmt::Debug for Dmux {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dmux").field("settings", &self.settings).finish_non_exhaustive()
    }
}
