//! `sideline replay` and `sideline drop`, for a sink that keeps its parked records in its destination.

use anyhow::bail;

use crate::cli::arguments::Keys;
use crate::cli::signals;
use crate::cli::terminal::{confirm, counter};
use crate::sink::{ParkedKey, SinkSideline};
use crate::source::aws::StreamName;
use crate::util::Result;
use crate::util::text::counted;

pub(super) async fn chosen(sideline: &dyn SinkSideline, keys: &Keys) -> Result<Vec<ParkedKey>> {
    let stream = keys.stream.as_deref().map(StreamName::parse).transpose()?;
    let mut found = sideline.keys().await?;
    found.retain(|parked| keys.key.is_none() || parked.key == keys.key);
    found.retain(|parked| stream.as_ref().is_none_or(|stream| stream.name == parked.stream));
    Ok(found)
}

pub(super) async fn replay(sideline: &dyn SinkSideline, keys: &Keys) -> anyhow::Result<()> {
    let chosen = chosen(sideline, keys).await?;
    drain(&chosen, "replayed", async |key| sideline.replay_some(key).await).await
}

pub(super) async fn discard(sideline: &dyn SinkSideline, keys: &Keys) -> anyhow::Result<()> {
    let chosen = chosen(sideline, keys).await?;
    if !keys.yes && !chosen.is_empty() {
        let mut records = 0;
        for key in &chosen {
            sideline.list(key, &mut |_| records += 1).await?;
        }
        let subject = format!("{} of {}", counted(records, "parked record"), counted(chosen.len(), "key"));
        confirm(&format!("Discard {subject} for good, with any that follow them meanwhile?"), false)?;
    }
    drain(&chosen, "dropped", async |key| sideline.discard(key).await).await
}

/// A key that fails stays parked, and the others go on.
async fn drain(
    keys: &[ParkedKey],
    verb: &str,
    take_some: impl AsyncFn(&ParkedKey) -> Result<u64>,
) -> anyhow::Result<()> {
    let stop = signals::stop_requested()?;
    let bar = counter("records");
    let mut done = 0;
    let mut failures = Vec::new();
    for key in keys {
        while !stop.is_cancelled() {
            match take_some(key).await {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(error) => {
                    failures.push(format!("key {:?} stays parked: {error}", key.key.as_deref().unwrap_or_default()));
                    break;
                }
            }
            bar.set_position(done);
        }
    }
    drop(bar);
    tracing::info!("{verb} {}", counted(done as usize, "record"));
    match &failures[..] {
        [] if stop.is_cancelled() => bail!("a signal stopped it; the other records stay parked"),
        [] => Ok(()),
        [only] => bail!("{only}"),
        [first, more @ ..] => bail!("{first}; {} more keys also stay parked", more.len()),
    }
}
