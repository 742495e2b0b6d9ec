use std::io::IsTerminal;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::app::admin::{Admin, Running};
use crate::app::context::Context;
use crate::app::{signals, terminal};
use crate::dmux::Dmux;
use crate::fetcher::{Fetcher, FetcherHandle};
use crate::model::{Result, Subtask, duration};
use crate::sideline::StoreSideline;
use crate::sinks::Destination;
use crate::state::StateStore;

pub(super) async fn run(context: &Context, until_caught_up: bool) -> anyhow::Result<()> {
    let settings = &context.settings;
    let stop = signals::stop_requested()?;
    let subtask = settings.subtask()?;
    settings.require_streams()?;
    let store = context.store().await?;
    let admin = Admin::start(settings).await?;
    let starting = start(context, &store, subtask, until_caught_up);
    let Some((running, destination)) = stop.run_until_cancelled(starting).await.transpose()? else { return Ok(()) };
    let Running { fetcher, stage } = running.clone();
    admin.attach(running);

    let streams = context.stream_names()?.join(", ");
    tracing::info!("subtask {} of {} reads {streams}; its state is in {store}", subtask.index(), subtask.parallelism());
    let _notice = AbortOnDropHandle::new(tokio::spawn(warn_of_parked_keys(store, settings.dmux.sideline.is_some())));
    let shares_terminal = settings.sink.is_stdout() && std::io::stdout().is_terminal();
    let progress = (until_caught_up && !shares_terminal).then(|| tokio::spawn(show_progress(fetcher.clone())));

    if stop.run_until_cancelled(stage.join()).await.is_none() {
        tracing::info!("stopping: finishing the deliveries in flight");
        fetcher.shutdown();
    }
    let outcome = stage.join().await;
    if let Some(progress) = progress {
        progress.abort();
        progress.await.ok();
    }
    if destination.is_closed() {
        return Ok(fetcher.join().await?);
    }
    outcome?;
    tracing::info!("{}; the last snapshot is stored", if stop.is_cancelled() { "stopped" } else { "caught up" });
    Ok(())
}

/// Opens the sink, lists the streams, connects the two through the stage, and restores the subtask.
async fn start(
    context: &Context,
    store: &StateStore,
    subtask: Subtask,
    until_caught_up: bool,
) -> Result<(Running, Destination)> {
    let settings = &context.settings;
    let destination = Destination::open(&settings.sink, &settings.dmux).await?;
    let builder = Fetcher::builder(store.clone())
        .source(settings.source.clone())
        .watermarks(settings.watermarks.clone())
        .snapshots(settings.snapshots.clone())
        .until_caught_up(until_caught_up)
        .aws(context.aws().await?);
    let (fetcher, launcher) = builder.open(destination.pricing()).await?;
    let handle = fetcher.handle();
    let dmux = Dmux::new(settings.dmux.clone()).drain_timeout(settings.drain_timeout);
    let sideline = settings.dmux.sideline.as_ref().map(|sideline| StoreSideline::new(store.clone(), sideline));
    let stage = destination.connect(dmux, fetcher, sideline)?;
    launcher.run_fixed(subtask).await?;
    Ok((Running { fetcher: handle, stage }, destination))
}

async fn warn_of_parked_keys(store: StateStore, is_sideline_on: bool) {
    if let Ok(keys @ 1..) = StoreSideline::new(store, &Default::default()).count_parked_keys().await {
        let fate = if is_sideline_on { "are parked too" } else { "overtake them, since dmux.sideline is off" };
        tracing::warn!(
            "{} parked, and their later records {fate}; see `shardmux sideline list`",
            terminal::counted(keys, "key")
        );
    }
}

async fn show_progress(fetcher: FetcherHandle) {
    let bar = terminal::progress_bar("shards caught up,");
    while !bar.is_hidden()
        && let Ok(shards) = fetcher.reports().await
    {
        bar.set_length(shards.len() as u64);
        bar.set_position(shards.iter().filter(|shard| shard.is_done).count() as u64);
        let behind = shards.iter().filter(|shard| !shard.is_done);
        let worst = behind
            .clone()
            .map(|shard| &shard.activity)
            .min_by_key(|activity| activity.reason)
            .map_or("", |activity| &activity.detail);
        let lag = duration::format_rough(behind.filter_map(|shard| shard.lag).max().unwrap_or_default());
        bar.set_message(format!("{lag} behind: {}", terminal::printable(worst)));
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
