//! What is decided with the store before a process claims anything: that the state is its job's, and that its starts
//! can be kept.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::health::Health;
use super::settings::SourceSettings;
use crate::fetcher::shard::loss::fit_start_to_retention;
use crate::record::{StartFrom, StreamStart};
use crate::source::Listed;
use crate::state::{RunIdentity, StateStore};
use crate::util::{Error, Result, retry_briefly};

/// Where a stream starts unless the job has a start for it already.
pub(super) struct ProposedStart {
    pub start: StreamStart,
    /// An error if records from there on have expired.
    fitted: Result<()>,
}

pub(super) fn propose_start(from: StartFrom, listed: &Listed) -> Result<ProposedStart> {
    let oldest = StreamStart::oldest(&listed.stream, listed.time, listed.created);
    let moved = oldest.moved_to(from, listed.topology.shards());
    let mut start = moved.map_err(|problem| Error::setting("source.from", problem))?;
    start.from = Some(from.to_string());
    let fitted = fit_start_to_retention(&mut start, listed.retention);
    Ok(ProposedStart { start, fitted })
}

pub(super) struct Preflight<'a> {
    pub store: &'a StateStore,
    pub source: &'a SourceSettings,
    pub health: &'a Health,
}

impl Preflight<'_> {
    /// A run that is refused leaves the state as it was.
    pub async fn admit(&self, run: &RunIdentity, listings: &[Arc<Listed>]) -> Result<()> {
        for listed in listings {
            let ProposedStart { fitted, .. } = propose_start(self.source.from, listed)?;
            if fitted.is_err() && retry_briefly(|| self.is_new_stream(run, &listed.stream)).await? {
                self.source.on_data_loss.judge_start(fitted)?;
                self.health.counters.possible_loss.fetch_add(1, Relaxed);
            }
        }
        retry_briefly(|| self.store.record_job(run)).await
    }

    async fn is_new_stream(&self, run: &RunIdentity, stream: &str) -> Result<bool> {
        self.store.check_job(run).await?;
        Ok(!self.store.starts(&self.store.load().await?.origin).await?.contains_key(stream))
    }
}
