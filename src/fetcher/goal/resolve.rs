//! Turns `until_caught_up` and `source.until` into times.

use std::ops::Range;

use super::progress::Goal;
use crate::fetcher::settings::SourceSettings;
use crate::record::StartFrom;
use crate::state::{SharedUntil, StateStore};
use crate::util::{Result, retry_briefly, time};

/// The service's clock is read to the second, and a record takes a moment to arrive.
const CAUGHT_UP_SLACK_MS: i64 = 1500;

/// The goal of a process that may run `indexes` of `parallelism`, and starts at the service's time `now`.
pub(crate) async fn resolve_goal(
    store: &StateStore,
    source: &SourceSettings,
    until_caught_up: bool,
    indexes: Range<u32>,
    parallelism: u32,
    now: i64,
) -> Result<Goal> {
    let caught_up_at = until_caught_up.then_some(now + CAUGHT_UP_SLACK_MS);
    let (given, until) = match (source.until, source.until_at(now)?) {
        (Some(given), Some(until)) if !matches!(given, StartFrom::At(_)) => (given, until),
        (_, until) => return Ok(Goal { caught_up_at, until }),
    };
    // A relative time would differ between subtasks, so the first to start stores it for all.
    let proposal = SharedUntil { given: given.to_string(), parallelism, decided: now, until };
    let shared = retry_briefly(|| store.share_until(&proposal, indexes.clone())).await?;
    if shared != until {
        tracing::info!("source.until is {}, as an earlier start has stored it", time::format(shared));
    }
    Ok(Goal { caught_up_at, until: Some(shared) })
}
