//! The progress bar of a backfill. It draws on a thread that may block, since a terminal can be held.

use std::time::Duration;

use indicatif::ProgressBar;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::cli::terminal::progress_bar;
use crate::fetcher::{FetcherHandle, ShardReport};
use crate::util::duration;
use crate::util::text::printable;

const REFRESH: Duration = Duration::from_millis(250);

pub(crate) struct Progress {
    done: CancellationToken,
    drawing: JoinHandle<Option<()>>,
}

impl Progress {
    pub fn show(fetcher: FetcherHandle) -> Self {
        let done = CancellationToken::new();
        let draw = done.clone().run_until_cancelled_owned(async move {
            let bar = progress_bar("shards caught up,");
            while !bar.is_hidden()
                && let Ok(reports) = fetcher.reports().await
            {
                update(&bar, &reports.into_iter().flat_map(|report| report.shards).collect::<Vec<_>>());
                sleep(REFRESH).await;
            }
        });
        Self { done, drawing: tokio::task::spawn_blocking(|| Handle::current().block_on(draw)) }
    }

    /// Clears the bar, if the terminal lets it.
    pub async fn finish(self) {
        self.done.cancel();
        timeout(REFRESH, self.drawing).await.ok();
    }
}

fn update(bar: &ProgressBar, shards: &[ShardReport]) {
    let behind = shards.iter().filter(|shard| !shard.is_done);
    let worst = behind.clone().map(|shard| &shard.activity).min_by_key(|activity| activity.reason);
    let lag = behind.clone().filter_map(|shard| shard.lag).max().unwrap_or_default();
    bar.set_length(shards.len() as u64);
    bar.set_position((shards.len() - behind.count()) as u64);
    let why = worst.map_or("", |activity| &activity.detail);
    bar.set_message(format!("{} behind: {}", duration::format_rough(lag), printable(why)));
}
