use std::io::IsTerminal;

use tokio_util::task::AbortOnDropHandle;

use super::progress::Progress;
use crate::cli::{memory, signals, terminal};
use crate::dmux::Dmux;
use crate::fetcher::{Fetcher, retry_briefly};
use crate::fleet;
use crate::job::admin::{Admin, Running};
use crate::job::context::Context;
use crate::job::settings::Role;
use crate::job::status::JobView;
use crate::sideline::StoreSideline;
use crate::sinks::{ArchiveSink, Destination};
use crate::state::StateStore;
use crate::util::{ErrorKind, Result};

pub(crate) async fn run(context: &Context, until_caught_up: bool) -> anyhow::Result<()> {
    let settings = &context.settings;
    let stop = signals::stop_requested()?;
    memory::watch(settings.source.max_buffer)?;
    let role = settings.role()?;
    let has_goal = until_caught_up || settings.source.until.is_some();
    settings.require_streams()?;
    let store = context.store().await?;
    let admin = Admin::start(settings).await?;
    let starting = start(context, &store, role, until_caught_up);
    let Some((running, destination)) = stop.run_until_cancelled(starting).await.transpose()? else {
        return signals::interrupted(has_goal);
    };
    let fetcher = running.fetcher.clone();
    let stage = running.stage.clone();
    admin.attach(running, JobView::of_running(fetcher.clone(), settings));

    let streams = context.stream_names()?.join(", ");
    let who = match role {
        Role::Fixed(subtask) => format!("subtask {}", subtask.index()),
        Role::Member => {
            format!("member {} of a fleet with a parallelism", fetcher.process.member.get().map_or("", String::as_str))
        }
    };
    tracing::info!("{who} of {} reads {streams}; its state is in {store}", settings.parallelism());
    let _notice = AbortOnDropHandle::new(tokio::spawn(warn_of_parked_keys(store)));
    let shares_terminal = settings.sink.is_stdout() && std::io::stdout().is_terminal();
    let progress = (has_goal && !shares_terminal).then(|| Progress::show(fetcher.clone()));
    let is_interrupted = stop.run_until_cancelled(stage.join()).await.is_none() && fetcher.is_running();
    if is_interrupted {
        tracing::info!("stopping: finishing the deliveries in flight");
        fetcher.shutdown();
    }
    let outcome = stage.join().await;
    if let Some(progress) = progress {
        progress.finish().await;
    }
    if destination.is_closed() && outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Sink) {
        tracing::warn!(
            "the reader of the pipe has gone; the next run repeats the lines that it may not have processed"
        );
        return Ok(());
    }
    outcome?;
    if let Some(archive) = destination.archive() {
        if is_interrupted {
            archive.mark_until_stop_deadline().await;
        } else if stop.run_until_cancelled(archive.mark_all()).await.transpose()?.is_none() {
            return signals::interrupted(has_goal);
        }
    }
    tracing::info!("{}; the last snapshot is stored", if is_interrupted { "stopped" } else { "caught up" });
    if is_interrupted { signals::interrupted(has_goal) } else { Ok(()) }
}

/// Opens the sink, lists the streams, connects the two through the stage, and restores the subtask or joins the fleet.
async fn start(
    context: &Context,
    store: &StateStore,
    role: Role,
    until_caught_up: bool,
) -> Result<(Running, Destination)> {
    let settings = &context.settings;
    // Opening a sink can create its files, so another job is refused before that.
    let identity = settings.identity()?;
    retry_briefly(|| store.check_job(&identity)).await?;
    context.refuse_parked_keys_without_replay(store).await?;
    let destination = context.destination().await?;
    if let Some(application) = &settings.application
        && store.load().await.is_ok_and(|state| state.generation() == 0 && state.latest.is_empty())
    {
        tracing::warn!(
            "{store} holds no job yet, so it starts from {}; {}",
            settings.source.from,
            application.import_advice()
        );
    }
    let mut source = settings.source.clone();
    source.max_buffer = destination.archive().map_or(source.max_buffer, ArchiveSink::pages_bytes);
    let builder = Fetcher::builder(store.clone())
        .source(source)
        .watermarks(settings.watermarks.clone())
        .snapshots(settings.snapshots.clone())
        .until_caught_up(until_caught_up)
        .aws(&context.aws_for_streams().await?);
    let mut builder = match role {
        Role::Fixed(subtask) => builder.subtask(subtask),
        Role::Member => builder.member(settings.parallelism())?,
    };
    builder.identity = identity;
    let (fetcher, launcher) = builder.open(destination.memory_cost()).await?;
    let handle = fetcher.handle();
    let dmux = Dmux::new(settings.dmux.clone()).drain_timeout(settings.drain_timeout);
    let sideline = settings.dmux.sideline.as_ref().map(|sideline| StoreSideline::new(store.clone(), sideline));
    let stage = destination.connect(dmux, fetcher, sideline)?;
    match role {
        Role::Fixed(subtask) => launcher.run_fixed(subtask).await?,
        Role::Member => fleet::join(launcher, settings.parallelism(), settings.fleet.clone()).await?,
    }

    Ok((Running::new(handle, stage, settings.sink.holds_connections(), destination.archive().cloned()), destination))
}

async fn warn_of_parked_keys(store: StateStore) {
    if let Ok(keys @ 1..) = StoreSideline::new(store, &Default::default()).count_parked_keys().await {
        tracing::warn!(
            "{} parked, and their later records are parked too; see `shardmux sideline list`",
            terminal::counted(keys, "key")
        );
    }
}
