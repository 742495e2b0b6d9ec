use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use crate::app::admin::{Admin, Running};
use crate::app::context::Context;
use crate::app::settings::Settings;
use crate::app::{signals, terminal};
use crate::dmux::{Dmux, DmuxHandle, DmuxSettings, Sink};
use crate::fetcher::{Fetcher, FetcherHandle, Runs};
use crate::model::{Record, Result, duration};
use crate::sideline::StoreSideline;
use crate::sinks::{HttpSink, LineSink, NullSink, Output, SinkType};
use crate::state::StateStore;

/// With the sideline on, lines go through the gate one key at a time, and are written in batches of this size.
const LINE_BATCH: usize = 1000;

pub(super) enum Destination {
    Null,
    Lines(Arc<Output>),
    Http(HttpSink),
}

impl Destination {
    pub async fn open(settings: &Settings) -> Result<Self> {
        Ok(match settings.sink.sink_type() {
            SinkType::Null => Self::Null,
            SinkType::Stdout => Self::Lines(Output::stdout()?),
            SinkType::File => Self::Lines(Output::append_to(&settings.sink.path.clone().unwrap_or_default()).await?),
            SinkType::Http => Self::Http(HttpSink::new(&settings.sink, &settings.dmux)?),
        })
    }

    fn connect(self, settings: &Settings, fetcher: Fetcher, store: StateStore) -> Result<DmuxHandle> {
        let sideline = settings.dmux.sideline.as_ref().map(|sideline| StoreSideline::new(store, sideline));
        let batch_size = match (&self, &sideline) {
            (Self::Http(_), _) => settings.dmux.batch_size,
            (_, Some(_)) => LINE_BATCH,
            (_, None) => 1,
        };
        let batch_linger = if matches!(self, Self::Http(_)) { settings.dmux.batch_linger } else { Duration::ZERO };
        let dmux = Dmux::new(DmuxSettings { batch_size, batch_linger, ..settings.dmux.clone() })
            .drain_timeout(settings.drain_timeout);
        let workers = settings.dmux.size;
        match (self, sideline) {
            (Self::Null, None) => dmux.connect(Runs { fetcher, run_bytes: usize::MAX, workers }, NullSink),
            (Self::Lines(output), None) => {
                let run_bytes = if output.has_reader() { 128 << 10 } else { 4 << 20 };
                dmux.connect(Runs { fetcher, run_bytes, workers }, LineSink::new(output))
            }
            (Self::Null, sideline) => by_record(dmux, fetcher, NullSink, sideline),
            (Self::Lines(output), sideline) => by_record(dmux, fetcher, LineSink::new(output), sideline),
            (Self::Http(mut sink), sideline) => {
                sink.generation = fetcher.handle().shared.generation;
                by_record(dmux, fetcher, sink, sideline)
            }
        }
    }
}

fn by_record(
    dmux: Dmux,
    fetcher: Fetcher,
    sink: impl Sink<Record>,
    sideline: Option<StoreSideline>,
) -> Result<DmuxHandle> {
    match sideline {
        Some(sideline) => dmux.connect_with_sideline(fetcher, sink, sideline),
        None => dmux.connect(fetcher, sink),
    }
}

pub(super) async fn run(context: &Context, until_caught_up: bool) -> anyhow::Result<()> {
    let settings = &context.settings;
    let stop = signals::stop_requested()?;
    let subtask = settings.subtask()?;
    settings.require_streams()?;
    let store = context.store().await?;
    let admin = Admin::start(settings).await?;
    let Some(destination) = stop.run_until_cancelled(Destination::open(settings)).await.transpose()? else {
        return Ok(());
    };

    let mut builder = Fetcher::builder(store.clone())
        .subtask(subtask)
        .source(settings.source.clone())
        .watermarks(settings.watermarks.clone())
        .snapshots(settings.snapshots.clone())
        .until_caught_up(until_caught_up)
        .aws(context.aws().await?);
    let output = if let Destination::Lines(output) = &destination { Some(output.clone()) } else { None };
    builder.flush = output.clone().map(|output| Arc::new(move || output.sync()) as _);
    builder.copies = if let Destination::Http(sink) = &destination { sink.copies() } else { 0 };
    builder.in_runs = settings.dmux.sideline.is_none() && !matches!(destination, Destination::Http(_));
    let Some(fetcher) = stop.run_until_cancelled(builder.start()).await.transpose()? else { return Ok(()) };

    let streams = context.stream_names()?.join(", ");
    tracing::info!("subtask {} of {} reads {streams}; its state is in {store}", subtask.index(), subtask.parallelism());
    let _notice =
        AbortOnDropHandle::new(tokio::spawn(warn_of_parked_keys(store.clone(), settings.dmux.sideline.is_some())));
    let handle = fetcher.handle();
    let stage = destination.connect(settings, fetcher, store)?;
    admin.attach(Running { fetcher: handle.clone(), stage: stage.clone() });
    let shares_terminal = settings.sink.sink_type() == SinkType::Stdout && std::io::stdout().is_terminal();
    let progress = (until_caught_up && !shares_terminal)
        .then(|| AbortOnDropHandle::new(tokio::spawn(show_progress(handle.clone()))));

    if stop.run_until_cancelled(stage.join()).await.is_none() {
        tracing::info!("stopping: finishing the deliveries in flight");
        handle.shutdown();
    }
    let outcome = stage.join().await;
    if let Some(progress) = progress {
        progress.abort();
        progress.await.ok();
    }
    if output.is_some_and(|output| output.is_closed()) {
        return Ok(handle.join().await?);
    }
    outcome?;
    tracing::info!("{}; the last snapshot is stored", if stop.is_cancelled() { "stopped" } else { "caught up" });
    Ok(())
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
    while let (false, Ok(shards)) = (bar.is_hidden(), fetcher.reports().await) {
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
