//! Deletes old metadata files, manifest lists and manifests, where no catalog does it. It never deletes a data file.
//!
//! A query that began within the last hour may read any snapshot of that hour. So a few old metadata files are kept as
//! *milestones*. The newest one that is an hour old tells which snapshots had already expired then.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::locations::Locations;
use super::manifest_list::{self, ListedManifest};
use super::metadata::Metadata;
use super::{manifest, versions};
use crate::Result;
use crate::sink::files::{FileStore, StoredFile};
use crate::util::time;

const QUERY_TIME: Duration = Duration::from_hours(1);
const MILESTONE_INTERVAL: Duration = Duration::from_mins(10);
const REQUESTS_AT_ONCE: usize = 8;
/// A larger backlog takes several commits.
const MOST_FILES_AT_A_TIME: usize = 200;

/// One metadata file.
pub(super) struct Version {
    pub number: u64,
    pub file: StoredFile,
}

/// The newest of `versions` that was written an hour before the last. All times are the store's.
pub(super) fn hour_old(versions: &[Version]) -> Option<&Version> {
    let now = versions.last()?.file.modified;
    versions.iter().rev().find(|version| time::between(version.file.modified, now) >= QUERY_TIME)
}

/// Deletes the metadata files that are neither among the newest nor milestones.
pub(super) async fn delete_old_versions(store: &FileStore, versions: &[Version], current: &Metadata) -> Result<()> {
    let first_needed = hour_old(versions).map_or(0, |version| version.number);
    let mut last_period = None;
    let mut calls = Vec::new();
    for version in versions.iter().filter(|version| version.number + versions::kept_versions(current) < current.version)
    {
        let period = Some(version.file.modified / time::millis(MILESTONE_INTERVAL));
        if version.number >= first_needed && period != last_period {
            last_period = period;
        } else if calls.len() < MOST_FILES_AT_A_TIME {
            calls.push(store.delete(&version.file.path));
        }
    }
    stream::iter(calls).buffered(REQUESTS_AT_ONCE).try_collect().await
}

/// Deletes our lists that were no snapshot's in `earlier` or later, and our manifests that only they have.
/// That includes the lists of commits that were cut short. False if more are left.
pub(super) async fn delete_unused_files(locations: &Locations, earlier: &Metadata, current: &Metadata) -> Result<bool> {
    let folder = current.metadata_folder();
    let located = locations.locate(&format!("{folder}/{}", manifest_list::NAME_PREFIX))?;
    let snapshots = || earlier.snapshots.iter().chain(&current.snapshots);
    let in_use: BTreeSet<_> = snapshots().map(|snapshot| name_of(&snapshot.manifest_list)).collect();
    let mut unused = Vec::new();
    for file in located.store.list(&located.path).await?.files {
        let name = name_of(&file.path);
        let is_old =
            manifest_list::sequence_number_in(name).is_some_and(|number| number <= earlier.last_sequence_number);
        if is_old && !in_use.contains(name) {
            unused.push(format!("{folder}/{name}"));
        }
    }
    unused.sort();
    let is_all = unused.len() <= MOST_FILES_AT_A_TIME;
    unused.truncate(MOST_FILES_AT_A_TIME);

    let ids: BTreeSet<_> = snapshots().map(|snapshot| snapshot.snapshot_id).collect();
    let mut manifests = BTreeSet::new();
    for_each_manifest(locations, &unused, |found| {
        if found.name().starts_with(manifest::NAME_PREFIX) && !ids.contains(&found.added_snapshot_id) {
            manifests.insert(found.location);
        }
    })
    .await?;
    if !manifests.is_empty() {
        let lists: Vec<_> =
            first_lists(earlier).chain(first_lists(current)).collect::<BTreeSet<_>>().into_iter().collect();
        let mut needed = BTreeSet::new();
        for_each_manifest(locations, &lists, |found| needed.extend([found.name().to_owned()])).await?;
        manifests.retain(|location| !needed.contains(name_of(location)));
    }
    // The lists go last, since only they lead to the manifests.
    for files in [Vec::from_iter(manifests), unused] {
        let calls: Vec<_> = files.iter().map(|location| locations.delete(location)).collect();
        stream::iter(calls).buffered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
    }
    Ok(is_all)
}

/// A snapshot of ours has only its own manifests and its parent's. So any older manifest that is in use is in these lists.
fn first_lists(metadata: &Metadata) -> impl Iterator<Item = String> {
    let ids: BTreeSet<_> = metadata.snapshots.iter().map(|snapshot| snapshot.snapshot_id).collect();
    let first = metadata.snapshots.iter().filter(move |snapshot| {
        snapshot.summary.job.is_none() || !snapshot.parent_snapshot_id.is_some_and(|parent| ids.contains(&parent))
    });
    first.map(|snapshot| snapshot.manifest_list.clone())
}

/// A list that is missing was deleted by another writer, so nothing can read its snapshot any more.
async fn for_each_manifest(
    locations: &Locations,
    lists: &[String],
    mut take: impl FnMut(ListedManifest),
) -> Result<()> {
    let calls: Vec<_> = lists.iter().map(|list| locations.read_if_present(list)).collect();
    let mut contents = stream::iter(calls).buffered(REQUESTS_AT_ONCE);
    while let Some(content) = contents.try_next().await? {
        for manifest in content.map_or(Ok(Vec::new()), |content| manifest_list::read(&content))? {
            take(manifest);
        }
    }
    Ok(())
}

fn name_of(location: &str) -> &str {
    location.rsplit('/').next().unwrap_or_default()
}
