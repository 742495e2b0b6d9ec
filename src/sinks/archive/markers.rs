//! Puts `_SUCCESS` into the partitions that are complete. Any process may, so none has to be alive for it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::names::MARKER;
use super::period::Calendar;
use super::shelf::PARALLEL_REQUESTS;
use super::sink::Archive;
use crate::fetcher::{FetcherHandle, Phase};
use crate::model::{Result, WarningLimit};
use crate::rules::on_time_settled_before;
use crate::state::Loader;

const SHORTEST_GAP: Duration = Duration::from_millis(500);

/// A folder, and what its path says of its time.
#[derive(Clone, Default)]
struct Folder {
    path: String,
    calendar: Calendar,
}

pub(super) struct Marker {
    archive: Arc<Archive>,
    fetcher: FetcherHandle,
    loader: Loader,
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

impl Marker {
    pub fn new(archive: Arc<Archive>, fetcher: FetcherHandle) -> Self {
        let loader = Loader::new(&fetcher.process.store);
        Self { archive, fetcher, loader, done: None, warnings: WarningLimit::default() }
    }

    /// It looks at the store only from the end of a period until that period is marked.
    pub async fn run(mut self) {
        let process = self.fetcher.process.clone();
        let watch = async {
            loop {
                let done = self.done.filter(|done| done.generation == process.generation.load(Relaxed));
                let open = done.and_then(|done| self.archive.settings.partition.period_of(done.until));
                if open.is_none_or(|open| open.end <= process.streams.clock.now()) {
                    self.mark_or_warn().await;
                }
                sleep(process.settings.snapshots.interval.max(SHORTEST_GAP)).await;
            }
        };
        tokio::select! {
            biased;
            () = process.control.reached(Phase::Stopping) => {}
            () = watch => {}
        }
    }

    pub async fn mark_or_warn(&mut self) {
        let Some(levels) = self.archive.settings.partition.levels_of_time() else { return };
        if let Err(error) = self.mark(levels).await {
            self.warnings.warn(format_args!("complete partitions cannot be marked for now: {error}"));
        }
    }

    async fn mark(&mut self, levels_of_time: usize) -> Result<()> {
        let archive = &*self.archive;
        let process = &self.fetcher.process;
        let state = self.loader.look().await?;
        let scope = format!("{} {} {}", archive.settings.path, archive.layout.number, state.generation());
        let watermarks = &process.settings.watermarks;
        let out_of_orderness = watermarks.timestamp.starts_with('/').then_some(watermarks.out_of_orderness);
        let settled = on_time_settled_before(&state, &process.streams.listings(), out_of_orderness);
        let until =
            settled.and_then(|time| archive.settings.partition.period_of(time)).map_or(i64::MIN, |open| open.start);
        // A process that runs looks for itself, since a peer may have marked a period before our late file was there.
        let marked = match self.done.filter(|done| done.generation == state.generation()) {
            Some(done) => done.until,
            None => process.store.marked_until(&scope).await?.unwrap_or(i64::MIN),
        };
        // From now on writers mark their own late folders, and the earlier ones are in the listing.
        archive.complete_until.store(until.max(marked), SeqCst);
        if marked < until {
            let mut folders = vec![Folder::default()];
            for level in 0..levels_of_time {
                folders = subfolders(archive, folders, level, marked..until).await?;
            }
            mark_trees(archive, folders, levels_of_time).await?;
            process.store.note_marked_until(&scope, until).await?;
        }
        self.done = Some(Done { generation: state.generation(), until: until.max(marked) });
        Ok(())
    }
}

/// The folders at `level` inside `parents` that may hold times within `window`.
async fn subfolders(archive: &Archive, parents: Vec<Folder>, level: usize, window: Range<i64>) -> Result<Vec<Folder>> {
    let list =
        |parent: Folder| async move { archive.shelf.list(&parent.path).await.map(|entries| (parent, entries.folders)) };
    let mut listings = stream::iter(parents).map(list).buffered(PARALLEL_REQUESTS);
    let is_last_of_time = archive.settings.partition.levels_of_time() == Some(level + 1);
    let is_within = |calendar: &Calendar| match calendar.period() {
        Some(period) => period.start < window.end && window.start < period.end,
        None => !is_last_of_time,
    };
    let mut found = Vec::new();
    while let Some((parent, paths)) = listings.try_next().await? {
        for path in paths.into_iter().filter(|path| path != super::names::OWN_FOLDER) {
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
        let marks = stream::iter(folders).map(|folder| async move { put_marker(archive, &folder.path).await });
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
    archive.shelf.create(&format!("{folder}{MARKER}"), &[]).await.map(drop)
}
