//! What a job with an archive keeps beside its snapshots: who it is, and how far its partitions are marked complete.

use serde::{Deserialize, Serialize};

use crate::util::digest;
use crate::{Result, StateStore};

const FOLDER: &str = "archive";

#[derive(Serialize, Deserialize)]
struct Identity {
    job: String,
}

/// What an archive knows this job by. The first to ask makes it up.
pub(super) async fn job_id(store: &StateStore) -> Result<String> {
    let proposal = Identity { job: format!("{:032x}", fastrand::u128(..)) };
    Ok(store.sink_state(FOLDER).get_or_create("job", proposal).await?.job)
}

fn bookmark(scope: &str) -> String {
    format!("marked/{}", digest(scope))
}

/// All partitions of `scope` that end by this time have their markers.
pub(super) async fn marked_until(store: &StateStore, scope: &str) -> Result<Option<i64>> {
    Ok(store.sink_state(FOLDER).highest(&bookmark(scope)).await?.and_then(|time| time.try_into().ok()))
}

pub(super) async fn note_marked_until(store: &StateStore, scope: &str, time: i64) -> Result<()> {
    let Ok(time) = time.try_into() else { return Ok(()) };
    store.sink_state(FOLDER).raise(&bookmark(scope), time).await
}
