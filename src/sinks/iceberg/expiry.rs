//! Which snapshots a commit expires, where no catalog does it.

use std::collections::BTreeSet;

use super::metadata::{MAIN, Metadata};
use super::positions::PositionKeys;

pub(super) fn allows_deletes(metadata: &Metadata) -> bool {
    !metadata.properties.get("gc.enabled").is_some_and(|flag| flag.eq_ignore_ascii_case("false"))
}

/// The job's own snapshots that nothing needs once one more is added. `keep` counts that one too.
pub(super) fn expired_snapshots(metadata: &Metadata, job: &PositionKeys, keep: usize, now: i64) -> BTreeSet<i64> {
    let main = metadata.refs.get(MAIN).cloned().unwrap_or_default();
    let least = main.min_snapshots_to_keep.or(metadata.number_property("history.expire.min-snapshots-to-keep"));
    let keep = keep.max(least.and_then(|least| least.try_into().ok()).unwrap_or(0));
    if metadata.snapshots.len() < keep || !allows_deletes(metadata) {
        return BTreeSet::new();
    }
    let age = main.max_snapshot_age_ms.or(metadata.number_property("history.expire.max-snapshot-age-ms"));

    // A rollback makes the lineage differ from the newest snapshots, and another writer's expiry cuts it short.
    let mut numbers: Vec<_> = metadata.snapshots.iter().map(|snapshot| snapshot.sequence_number).collect();
    numbers.sort_unstable();
    let lineage = metadata.lineage(metadata.head_id()).map(|snapshot| snapshot.sequence_number);
    let first_kept = lineage.take(keep - 1).chain(numbers.into_iter().rev().take(keep - 1)).min().unwrap_or(i64::MAX);
    let statistics = metadata.statistics.iter().chain(&metadata.partition_statistics);
    let mut needed: BTreeSet<_> = statistics.map(|file| file.snapshot_id).collect();
    for (_, reference) in metadata.refs.iter().filter(|(name, _)| *name != MAIN) {
        needed.insert(reference.snapshot_id);
        if reference.kind == "branch" {
            needed.extend(metadata.lineage(Some(reference.snapshot_id)).map(|snapshot| snapshot.snapshot_id));
        }
    }
    let expired = metadata.snapshots.iter().filter(|snapshot| {
        job.has_made(snapshot)
            && snapshot.sequence_number < first_kept
            && age.is_none_or(|age| now - snapshot.timestamp_ms > age)
            && !needed.contains(&snapshot.snapshot_id)
    });
    expired.map(|snapshot| snapshot.snapshot_id).collect()
}
