//! Keeps a job from taking the positions of another, which has another filter or statement.

use std::collections::BTreeSet;

use super::position::StoredPosition;
use crate::state::StateStore;
use crate::util::{Error, Result, digest};

/// The digest of what decides a job's rows. The order and spacing of patterns make no difference.
pub(super) fn definition_of(filter: &[String], of_sink: &str) -> String {
    let compact =
        |text: &String| serde_json::from_str::<serde_json::Value>(text).map_or(text.clone(), |json| json.to_string());
    let patterns: BTreeSet<_> = filter.iter().map(compact).collect();
    digest(&serde_json::json!([patterns, of_sink]).to_string())
}

/// Makes sure that all `positions` are this job's. `known` are the digests that were found to be so before.
pub(super) async fn claim_positions(
    store: &StateStore,
    own: &str,
    known: &mut BTreeSet<String>,
    positions: &[&StoredPosition],
) -> Result<()> {
    let found: BTreeSet<_> = positions.iter().map(|position| position.definition.clone()).collect();
    if known.contains(own) && found.is_subset(known) {
        return Ok(());
    }
    let mut ours = store.definitions().await?;
    // A job that has lost its state is known by its latest commit. Quiet and ended shards may have its earlier digests.
    let latest = positions.iter().max_by_key(|position| (position.checkpoint.through, position.definition == own));
    if ours.is_empty() && latest.is_some_and(|latest| latest.definition == own) {
        ours.clone_from(&found);
    }
    ours.insert(own.into());
    if !found.is_subset(&ours) {
        let problem = "the destination has the positions of a job with another filter or statement";
        let advice = "give this job its own sink.job, or run it with that job's state";
        return Err(Error::setting("sink.job", format_args!("{problem}; {advice}")));
    }
    store.add_definitions(own, ours.clone()).await?;
    *known = ours;
    Ok(())
}
