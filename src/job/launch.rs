//! Joins a sink and a fetcher. The order is: check the job, build the sink, list, connect, and only then claim.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;

use crate::dmux::DmuxSettings;
use crate::fetcher::{FetcherBuilder, FetcherHandle};
use crate::fleet::{self, FleetSettings};
use crate::sideline::StoreSideline;
use crate::sink::{AwsAccess, Connection, Delivery, JobSignals, Metrics, SinkContext, SinkFactory};
use crate::state::StateStore;
use crate::util::text::counted;
use crate::util::{Error, ErrorKind, Result, retry_briefly};

/// How a job has ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It was a bounded run, and has delivered all that it was to.
    ReachedGoal,
    /// It was stopped. Its last snapshot is stored.
    Stopped,
}

pub(super) struct Launch<'a> {
    /// It has the job's identity, and its subtask or the fleet's parallelism.
    pub fetcher: FetcherBuilder,
    /// None with a fixed index.
    pub fleet: Option<FleetSettings>,
    pub sink: &'a dyn SinkFactory,
    pub dmux: &'a DmuxSettings,
    pub drain_timeout: Duration,
    pub aws: &'a dyn AwsAccess,
}

pub(super) struct Launched {
    pub fetcher: FetcherHandle,
    pub delivery: Delivery,
    pub metrics: Metrics,
}

impl Launch<'_> {
    pub async fn start(self) -> Result<Launched> {
        let Self { fetcher: mut builder, fleet, sink: factory, dmux, drain_timeout, aws } = self;
        let metrics = Metrics::default();
        let context = SinkContext {
            store: builder.store.clone(),
            source: &builder.source,
            watermarks: &builder.watermarks,
            dmux,
            drain_timeout,
            metrics: metrics.clone(),
            signals: JobSignals(builder.control.clone()),
            aws,
        };
        let sink = factory.build(&context).await?;
        // A factory need not have said in its profile what the sink turns out to be.
        if let Some(reason) = sink.why_no_sideline() {
            refuse_sideline(dmux, reason)?;
        }
        if sink.is_transactional() {
            refuse_parked_keys(&builder.store, "they were parked for another sink").await?;
        }
        if let Some(bytes) = sink.fetch_budget {
            builder.source.max_buffer = bytes;
        }
        builder.settling = sink.settling;
        builder.settling.within = sink.settling.within.saturating_add(dmux.batch_linger);
        let subtask = builder.subtask;
        let (fetcher, mut launcher) = builder.open(sink.memory_cost).await?;
        let handle = fetcher.handle();
        let heeds_parked_keys = factory.profile().why_no_sideline.is_none();
        let delivery =
            sink.connect(Connection { fetcher, launcher: &mut launcher, dmux, drain_timeout, heeds_parked_keys })?;
        match fleet {
            Some(settings) => fleet::join(launcher, subtask.parallelism, settings).await?,
            None => launcher.run_fixed(subtask).await?,
        }
        handle.control.note_started();
        Ok(Launched { fetcher: handle, delivery, metrics })
    }
}

pub(super) fn refuse_sideline(dmux: &DmuxSettings, reason: &str) -> Result<()> {
    match dmux.sideline {
        Some(_) => Err(Error::setting("dmux.sideline", format_args!("does not apply, since {reason}; remove it"))),
        None => Ok(()),
    }
}

/// A sink that takes no replay could never get the parked records, nor those that follow them.
pub(crate) async fn refuse_parked_keys(store: &StateStore, reason: &str) -> Result<()> {
    let sideline = StoreSideline::new(store.clone(), &Default::default());
    match retry_briefly(|| sideline.count_parked_keys()).await? {
        0 => Ok(()),
        keys => {
            let problem = format!("cannot take the {} in {store}, since {reason}", counted(keys, "parked key"));
            let advice = "first run `shardmux sideline replay --all` with the old sink, or `sideline drop`";
            Err(Error::setting("sink.type", format_args!("{problem}; {advice}")))
        }
    }
}

impl Launched {
    /// Waits for the last snapshot, and then for the sink's own last work. `stop` ends the job early.
    pub async fn join(self, stop: impl Future<Output = ()>) -> Result<Ending> {
        let Self { fetcher, delivery: Delivery { handle, finish }, .. } = self;
        let stop = stop.shared();
        let outcome = tokio::select! {
            biased;
            outcome = handle.join() => outcome,
            () = stop.clone() => {
                if fetcher.is_running() {
                    tracing::info!("stopping: finishing the deliveries in flight");
                }
                fetcher.shutdown();
                handle.join().await
            }
        };
        let finishing = pin!(finish(outcome.clone()));
        if fetcher.control.has_reached_goal() {
            return tokio::select! {
                biased;
                finished = finishing => finished.map(|()| Ending::ReachedGoal),
                () = stop => outcome.map(|()| Ending::Stopped),
            };
        }
        // The next run does what a stop leaves of the sink's last work.
        tokio::select! {
            biased;
            finished = finishing => match finished {
                Err(error) if outcome.is_ok() && error.kind() == ErrorKind::Store => tracing::warn!("{error}"),
                finished => return finished.map(|()| Ending::Stopped),
            },
            () = fetcher.control.stop_deadline_passed() => {
                tracing::warn!("drain_timeout has passed, so the next run finishes the sink's last work");
            }
        }
        outcome.map(|()| Ending::Stopped)
    }
}
