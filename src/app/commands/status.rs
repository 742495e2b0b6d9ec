use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::app::context::Context;
use crate::app::job_status::{JobStatus, ShardStatus, SubtaskStatus, assess};
use crate::app::signals;
use crate::app::terminal::{counted, or_dash, printable, say, span_cell, table, time_cell};
use crate::fetcher::first_listings;
use crate::model::{Result, time};
use crate::sideline::StoreSideline;
use crate::state::{Loader, StateStore};
use crate::stream::{Listing, RecordPublisher};

const REFRESH: Duration = Duration::from_secs(2);
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough to see a position move. The JSON has all of it.
const POSITION_DIGITS: usize = 8;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(super) async fn status(context: &Context, json: bool, watch: bool) -> anyhow::Result<()> {
    let store = context.store().await?;
    let mut loader = Loader::new(&store);
    let starts = store.starts(&loader.look().await?.origin).await?;
    let streams = Some(context.stream_names()?)
        .filter(|names| !names.is_empty())
        .unwrap_or_else(|| starts.keys().cloned().collect());
    if streams.is_empty() {
        anyhow::bail!("{store} holds no job; pass the job's --config or --state");
    }
    let publishers = context.publishers(&streams).await;
    let show = async {
        loop {
            let (listings, mut warnings) = list(&publishers).await;
            let recreated = listings
                .iter()
                .filter_map(|(name, listing)| starts.get(name)?.check_same_stream(listing.created).err());
            warnings.extend(recreated.map(|error| error.to_string()));
            warnings.extend(listings.iter().filter_map(|(name, listing)| listing.warning(name)));
            // The service's clock is read to the second, so the local one is finer where they agree.
            let state = loader.load().await?;
            let local = time::local_now();
            let now = listings
                .iter()
                .map(|(_, listing)| listing.time)
                .max()
                .filter(|service| service.abs_diff(local) > 10_000)
                .unwrap_or(local);
            let mut status =
                assess(&state, &listings, (context.settings.parallelism(), context.settings.source.assigner), now);
            status.warnings.extend(warnings.into_iter().chain(parked_warning(&store).await?));
            let text = if json { serde_json::to_string(&status)? } else { render(&store, &status) };
            if !watch {
                return Ok(say(text)?);
            }
            if json || !std::io::stdout().is_terminal() {
                // A reader that has gone ends the watch.
                if std::io::Write::write_all(&mut std::io::stdout(), format!("{text}\n").as_bytes()).is_err() {
                    return Ok(());
                }
            } else {
                let rows = usize::from(console::Term::stdout().size().0).saturating_sub(2);
                say(format_args!("{CLEAR_SCREEN}{}", text.lines().take(rows).collect::<Vec<_>>().join("\n")))?;
            }
            sleep(REFRESH).await;
        }
    };
    signals::stop_requested()?.run_until_cancelled(show).await.unwrap_or(Ok(()))
}

/// The state alone still tells much, so a stream that cannot be listed is only a warning.
async fn list(publishers: &Result<Vec<Arc<dyn RecordPublisher>>>) -> (Vec<(String, Listing)>, Vec<String>) {
    let mut listings = Vec::new();
    let mut problems = Vec::from_iter(publishers.as_ref().err().map(ToString::to_string));
    for publisher in publishers.iter().flatten() {
        match timeout(LISTING_TIMEOUT, first_listings(std::slice::from_ref(publisher))).await {
            Ok(Ok(mut listing)) => listings.push((publisher.stream().into(), listing.remove(0))),
            Ok(Err(error)) => problems.push(error.to_string()),
            Err(_) => problems.push(format!("stream {:?} was not listed in {LISTING_TIMEOUT:?}", publisher.stream())),
        }
    }
    (listings, problems.into_iter().map(|problem| format!("only stored shards are shown: {problem}")).collect())
}

async fn parked_warning(store: &StateStore) -> Result<Option<String>> {
    let parked = StoreSideline::new(store.clone(), &Default::default()).count_parked_keys().await?;
    Ok((parked > 0).then(|| format!("{} parked; see `shardmux sideline list`", counted(parked, "key"))))
}

fn render(store: &StateStore, status: &JobStatus) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    status.shards.iter().for_each(|shard| *counts.entry(shard.activity.reason).or_default() += 1);
    let counts: Vec<_> =
        counts.iter().map(|(reason, count)| format!("{count} {}", reason.name().replace('_', " "))).collect();
    let mut lines = vec![
        format!(
            "{store}: generation {}, watermark {}",
            status.generation,
            status.watermark.map_or_else(|| "none yet".into(), time::format)
        ),
        format!("{}: {}", counted(status.shards.len(), "shard"), counts.join(", ")),
    ];
    lines.extend(status.warnings.iter().map(|warning| format!("warning: {}", printable(warning))));

    let subtask = |subtask: &SubtaskStatus| {
        let watermark = if subtask.idle { "idle".into() } else { time_cell(subtask.watermark) };
        let index = subtask.subtask.to_string();
        let parallelism = subtask.parallelism.to_string();
        [
            index,
            subtask.state.into(),
            parallelism,
            span_cell(subtask.snapshot_age_ms),
            subtask.shards.to_string(),
            watermark,
        ]
    };
    let subtasks = table(
        ["SUBTASK", "STATE", "PARALLELISM", "SNAPSHOT AGE", "SHARDS", "WATERMARK"],
        status.subtasks.iter().map(subtask),
    );
    let shard = |shard: &ShardStatus| {
        let position = shard
            .sequence
            .as_ref()
            .map(|digits| format!("…{}", &digits.as_str()[digits.as_str().len().saturating_sub(POSITION_DIGITS)..]));
        let watermark = time_cell(shard.watermark.map(|watermark| watermark - watermark % 1000));
        [
            shard.key.to_string(),
            or_dash(shard.owner),
            or_dash(position),
            span_cell(shard.lag_ms),
            watermark,
            span_cell(shard.expires_in_ms),
            shard.activity.detail.clone(),
        ]
    };
    let shards = table(
        ["SHARD", "OWNER", "POSITION", "LAG", "WATERMARK", "EXPIRES IN", "REASON"],
        status.shards.iter().map(shard),
    );
    format!("{}\n\n{subtasks}\n\n{shards}", lines.join("\n"))
}
