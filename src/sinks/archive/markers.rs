//! Puts `_SUCCESS` into the partitions that are complete. Any process may, so none has to be alive for it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::names::MARKER;
use super::period::Calendar;
use super::shared::Archive;
use super::state::{marked_until, note_marked_until};
use crate::sink::files::{OWN_FOLDER, PARALLEL_REQUESTS};
use crate::sink::{Completeness, JobProgress};
use crate::util::{WarningLimit, retry_briefly};
use crate::{Error, Result};

const SHORTEST_GAP: Duration = Duration::from_millis(500);

/// A folder, and what its path says of its time.
#[derive(Clone, Default)]
struct Folder {
    path: String,
    calendar: Calendar,
}

pub(super) struct SuccessMarker {
    archive: Arc<Archive>,
    job: JobProgress,
    /// None until a first pass has succeeded.
    done: Option<Done>,
    warnings: WarningLimit,
}

/// The partitions that end by `until` have their markers.
#[derive(Clone, Copy)]
struct Done {
    generation: u64,
    until: i64,
}

impl SuccessMarker {
    pub fn new(archive: Arc<Archive>, job: JobProgress) -> Self {
        Self { archive, job, done: None, warnings: WarningLimit::default() }
    }

    /// It looks at the store only from the end of a period until that period is marked. It never ends.
    pub async fn run(mut self) {
        loop {
            let done = self.done.filter(|done| done.generation == self.job.generation());
            let open = done.and_then(|done| self.archive.settings.partition.period_of(done.until));
            if open.is_none_or(|open| open.end <= self.job.now()) {
                self.mark_or_warn().await;
            }
            sleep(self.job.snapshot_interval().max(SHORTEST_GAP)).await;
        }
    }

    async fn mark_or_warn(&mut self) {
        if let Err(error) = self.mark().await {
            self.warnings.warn(format_args!("complete partitions cannot be marked for now: {error}"));
        }
    }

    pub async fn mark(&mut self) -> Result<()> {
        let Some(levels_of_time) = self.archive.settings.partition.levels_of_time() else { return Ok(()) };
        let archive = &*self.archive;
        let Completeness { generation, settled_before, last_missing, .. } =
            self.job.completeness(archive.layout.earlier_records).await?;
        let scope = format!("{} {} {generation}", archive.settings.path, archive.layout.number);
        let period_of = |time| archive.settings.partition.period_of(time);
        let until = settled_before.and_then(period_of).map_or(i64::MIN, |open| open.start);
        // A process that runs looks for itself, since a peer may have marked a period before our late file was there.
        let marked = match self.done.filter(|done| done.generation == generation) {
            Some(done) => done.until,
            None => marked_until(&archive.store, &scope).await?.unwrap_or(i64::MIN),
        };
        let marked_from = last_missing.and_then(period_of).map_or(i64::MIN, |last| last.end);
        // From now on writers mark their own late folders, and the earlier ones are in the listing.
        archive.marked_from.store(marked_from, SeqCst);
        archive.complete_until.store(until.max(marked), SeqCst);
        let unmarked = marked.max(marked_from)..until;
        if !unmarked.is_empty() {
            let mut folders = vec![Folder::default()];
            for level in 0..levels_of_time {
                folders = subfolders(archive, folders, level, unmarked.clone()).await?;
            }
            mark_trees(archive, folders, levels_of_time).await?;
            note_marked_until(&archive.store, &scope, until).await?;
        }
        self.done = Some(Done { generation, until: until.max(marked) });
        Ok(())
    }
}

/// The folders at `level` inside `parents` that may hold times within `window`.
async fn subfolders(archive: &Archive, parents: Vec<Folder>, level: usize, window: Range<i64>) -> Result<Vec<Folder>> {
    let list = |parent: Folder| async move {
        let entries = retry_briefly(|| archive.file_store.list(&parent.path)).await?;
        Ok::<_, Error>((parent, entries.folders))
    };
    let mut listings = stream::iter(parents).map(list).buffered(PARALLEL_REQUESTS);
    let is_last_of_time = archive.settings.partition.levels_of_time() == Some(level + 1);
    let is_within = |calendar: &Calendar| match calendar.period() {
        Some(period) => period.start < window.end && window.start < period.end,
        None => !is_last_of_time,
    };
    let mut found = Vec::new();
    while let Some((parent, paths)) = listings.try_next().await? {
        for path in paths.into_iter().filter(|path| path != OWN_FOLDER) {
            let name = path[parent.path.len()..].trim_end_matches('/');
            let calendar = archive.settings.partition.read_folder(level, name, parent.calendar).filter(is_within);
            found.extend(calendar.map(|calendar| Folder { path, calendar }));
        }
    }
    Ok(found)
}

/// Marks `tops` and all partitions inside them, the deepest first.
async fn mark_trees(archive: &Archive, tops: Vec<Folder>, levels_of_time: usize) -> Result<()> {
    let mut levels = vec![tops];
    for level in levels_of_time..archive.settings.partition.levels() {
        let parents = levels.last().cloned().unwrap_or_default();
        levels.push(subfolders(archive, parents, level, i64::MIN..i64::MAX).await?);
    }
    for folders in levels.into_iter().rev() {
        // Among thousands of requests some fail, and that must not start the whole pass over.
        let marks = stream::iter(folders)
            .map(|folder| async move { retry_briefly(|| put_marker(archive, &folder.path)).await });
        marks.buffered(PARALLEL_REQUESTS).try_collect::<()>().await?;
    }
    Ok(())
}

/// Marks a partition that a late record may have begun, after its period was marked.
pub(super) async fn mark_late_partition(archive: &Archive, folder: &str) -> Result<()> {
    let Some(levels_of_time) = archive.settings.partition.levels_of_time() else { return Ok(()) };
    let paths: Vec<_> =
        folder.match_indices('/').skip(levels_of_time - 1).map(|(slash, _)| &folder[..=slash]).collect();
    for path in paths.into_iter().rev() {
        put_marker(archive, path).await?;
    }
    Ok(())
}

async fn put_marker(archive: &Archive, folder: &str) -> Result<()> {
    archive.file_store.create(&format!("{folder}{MARKER}"), &[]).await.map(drop)
}
