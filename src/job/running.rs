//! A job that runs in this process.

use std::fmt;

use tokio::task::JoinSet;

use super::admin::{Admin, Running};
use super::cloudwatch::CloudWatch;
use super::context::Context;
use super::launch::{Ending, Launch, Launched};
use super::settings::Role;
use super::status::JobView;
use crate::dmux::DmuxHandle;
use crate::fetcher::{Fetcher, FetcherBuilder, FetcherHandle};
use crate::sideline::StoreSideline;
use crate::state::{StateStore, StreamIdentity};
use crate::util::text::counted;
use crate::util::{Result, retry_briefly};

pub(super) type FetcherHook = Box<dyn FnOnce(FetcherBuilder) -> FetcherBuilder + Send>;

/// One subtask, or one member of a fleet, with its sink and its admin server. It is what `shardmux run` runs.
///
/// Dropping it begins a stop, and does not wait for the last snapshot.
///
/// ```no_run
/// # async fn run() -> shardmux::Result<()> {
/// let job = shardmux::Job::builder()
///     .stream("orders")
///     .state("billing-state")
///     .sink_url("http://127.0.0.1:8080/in")
///     .set("dmux.size", 64)
///     .start()
///     .await?;
/// job.join().await?;
/// # Ok(())
/// # }
/// ```
pub struct Job {
    launched: Launched,
    _admin: Admin,
    _side_tasks: JoinSet<()>,
}

impl Job {
    pub(crate) async fn start(context: &Context, until_caught_up: bool, hook: Option<FetcherHook>) -> Result<Self> {
        let settings = &context.settings;
        let role = settings.role()?;
        if hook.is_none() {
            settings.require_streams()?;
        }
        let store = context.store().await?;
        let admin = Admin::start(settings).await?;
        let mut fetcher = fetcher_of(context, &store, role)?.until_caught_up(until_caught_up);
        if let Some(hook) = hook {
            fetcher = hook(fetcher);
        }
        fetcher.identity = context.identity()?;
        fetcher.identity.streams.extend(fetcher.publishers.iter().map(|own| StreamIdentity::new(own.stream(), None)));
        // Building a sink can create its files, so another job is refused before that.
        retry_briefly(|| store.check_job(&fetcher.identity)).await?;
        context.refuse_parked_keys_without_replay(&store).await?;
        warn_if_nothing_is_imported(context, &store).await;
        if !settings.source.streams.is_empty() {
            fetcher = fetcher.aws(&context.aws_for_streams().await?);
        }

        let streams: Vec<_> = fetcher.identity.streams.iter().map(|stream| stream.name.clone()).collect();
        let launch = Launch {
            fetcher,
            fleet: matches!(role, Role::Member).then(|| settings.fleet.clone()),
            sink: &*context.sink.factory,
            dmux: &settings.dmux,
            drain_timeout: settings.drain_timeout,
            aws: context,
        };
        let sink_sideline = context.own_sideline().await?;
        let cloudwatch = match &settings.metrics.cloudwatch {
            Some(namespace) => Some(CloudWatch::new(namespace, context.aws().await?)?),
            None => None,
        };
        let launched = launch.start().await?;
        let Launched { fetcher, delivery, metrics } = &launched;
        let holds_connections = context.sink.factory.profile().holds_connections;
        let running = Running::new(fetcher.clone(), delivery.handle.clone(), holds_connections, metrics.clone());
        let view = || {
            let mut view = JobView::of_running(fetcher.clone(), settings);
            view.sink_sideline = sink_sideline.clone();
            view.commands = context.commands.clone();
            view
        };
        admin.attach(running, view());
        let mut side_tasks = JoinSet::new();
        if let Some(cloudwatch) = cloudwatch {
            side_tasks.spawn(cloudwatch.publish(view(), fetcher.clone(), delivery.handle.stats.clone()));
        }

        let who = match role {
            Role::Fixed(subtask) => format!("subtask {}", subtask.index()),
            Role::Member => format!("member {} of a fleet with a parallelism", fetcher.member().unwrap_or_default()),
        };
        tracing::info!("{who} of {} reads {}; its state is in {store}", settings.parallelism(), streams.join(", "));
        side_tasks.spawn(warn_of_parked_keys(store));
        Ok(Self { launched, _admin: admin, _side_tasks: side_tasks })
    }

    /// For snapshots and positions.
    pub fn fetcher(&self) -> FetcherHandle {
        self.launched.fetcher.clone()
    }

    /// For pausing, resuming and resizing, with a sink of any kind.
    pub fn delivery(&self) -> DmuxHandle {
        self.launched.delivery.handle.clone()
    }

    /// Waits until the job has reached its goal, has been stopped through a handle, or has failed.
    pub async fn join(self) -> Result<Ending> {
        self.run_until(std::future::pending()).await
    }

    /// Finishes the deliveries in flight, and stores the last snapshot.
    pub async fn stop(self) -> Result<Ending> {
        self.run_until(async {}).await
    }

    /// As [`join`](Self::join), but it stops the job once `signal` is ready, such as a wait for SIGTERM.
    pub async fn run_until(self, signal: impl Future<Output = ()>) -> Result<Ending> {
        self.launched.join(signal).await
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("fetcher", &self.launched.fetcher).finish_non_exhaustive()
    }
}

fn fetcher_of(context: &Context, store: &StateStore, role: Role) -> Result<FetcherBuilder> {
    let settings = &context.settings;
    let builder = Fetcher::builder(store.clone())
        .source(settings.source.clone())
        .watermarks(settings.watermarks.clone())
        .snapshots(settings.snapshots.clone());
    match role {
        Role::Fixed(subtask) => Ok(builder.subtask(subtask)),
        Role::Member => builder.member(settings.parallelism()),
    }
}

/// A KCL application has its checkpoints in a lease table, which a new job knows nothing of.
async fn warn_if_nothing_is_imported(context: &Context, store: &StateStore) {
    let Some(application) = &context.settings.application else { return };
    if store.load().await.is_ok_and(|state| state.generation() == 0 && state.latest.is_empty()) {
        let from = context.settings.source.from;
        tracing::warn!("{store} holds no job yet, so it starts from {from}; {}", application.import_advice());
    }
}

async fn warn_of_parked_keys(store: StateStore) {
    if let Ok(keys @ 1..) = StoreSideline::new(store, &Default::default()).count_parked_keys().await {
        let keys = counted(keys, "key");
        tracing::warn!("{keys} parked, and their later records are parked too; see `shardmux sideline list`");
    }
}
