//! The archive as a shard sink. A record is *taken* once it is in an open file, and *settled* once that file is stored.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::batch::{Added, FILE_OVERHEAD, route};
use super::body::Template;
use super::layout::{Layout, Rules};
use super::markers::SuccessMarker;
use super::moved::{FormerChains, FormerRules};
use super::room::{Accounts, Advice, BufferPermit, BufferPool};
use super::writer::{SharedWriter, WeakWriter, Writer, WriterGuard};
use super::{ArchiveSettings, FileStore, column_types};
use crate::dmux::{Dmux, DmuxHandle, Failure};
use crate::fetcher::{
    Fetcher, FetcherHandle, OpenShard, ShardSink, Slice, SourceSettings, WatermarkSettings, retry_briefly,
};
use crate::record::CloseReason;
use crate::state::{StateStore, retry_for};
use crate::util::{Error, ErrorKind, Result, WarningLimit, Watched, backoff, time};

const SLICE_BYTES: usize = 1 << 20;
/// A slice with more partitions is added in parts, so that memory can be freed between them.
const FOLDERS_AT_ONCE: usize = 128;
/// Pages and open files each get at least this much, whatever `source.max_buffer` is.
const LEAST_SHARE: usize = 8 << 20;
const MOST_KNOWN_HEADS: usize = 16_384;

/// How often a shard is asked whether reading waits for its files, in a job where it can.
const WAIT_CHECK: Duration = Duration::from_millis(100);

/// What an archive needs to know of its job.
pub(crate) struct JobSettings<'a> {
    pub store: &'a StateStore,
    pub source: &'a SourceSettings,
    pub watermarks: &'a WatermarkSettings,
    pub drain_timeout: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct ArchiveCounts {
    pub files: AtomicU64,
    pub bytes: AtomicU64,
    pub null_values: AtomicU64,
    pub late_records: AtomicU64,
}

/// What all shards of the process share.
pub(super) struct Archive {
    pub settings: ArchiveSettings,
    pub file_store: FileStore,
    pub layout: Layout,
    /// Only under a layout of format 2.
    former_rules: Option<FormerRules>,
    pub template: Template,
    pub encoders: Handle,
    pub room: BufferPool<WeakWriter>,
    pub room_for_heads: Arc<Semaphore>,

    pub counts: ArchiveCounts,
    /// The partitions that end by this time are complete.
    pub complete_until: AtomicI64,
    /// Those that begin earlier lack records that went to another sink, and get no marker.
    pub marked_from: AtomicI64,
    pub store: StateStore,
    /// Set once the archive knows the types of this process's columns.
    has_column_types: OnceCell<()>,
    pub drain_timeout: Duration,
    fetcher: OnceLock<FetcherHandle>,
    store_warnings: WarningLimit,
    null_warnings: WarningLimit,
    late_warnings: WarningLimit,
}

impl Archive {
    pub fn count(&self, &Added { null_values, late_records }: &Added) {
        if null_values > 0 {
            let total = self.counts.null_values.fetch_add(null_values, Relaxed) + null_values;
            self.null_warnings
                .warn(format_args!("values that are missing or do not fit sink.columns are null: {total} so far"));
        }
        if late_records > 0 {
            self.counts.late_records.fetch_add(late_records, Relaxed);
            self.late_warnings
                .warn(format_args!("{late_records} late records go into partitions that are marked complete"));
        }
    }

    pub async fn record_column_types(&self) -> Result<()> {
        self.has_column_types
            .get_or_try_init(|| column_types::record(&self.file_store, &self.settings.columns))
            .await?;
        Ok(())
    }

    /// Waits until `bytes` may be added, and stores other shards' files if that is what it takes.
    async fn make_room(&self, bytes: usize) -> Result<BufferPermit<WeakWriter>> {
        loop {
            match self.room.until(|accounts| accounts.admit(bytes)).await {
                Advice::GoOn => return Ok(BufferPermit::Reserved(self.room.clone(), bytes)),
                Advice::FreeMemory(id, writer) => {
                    let _permit = BufferPermit::Freeing(self.room.clone(), id);
                    match writer.upgrade() {
                        Some(writer) => WriterGuard::take(writer).await.free_memory().await?,
                        None => tokio::task::yield_now().await,
                    }
                }
            }
        }
    }

    /// Stores a shard's files, however long that takes. It fails only with what no retry can fix.
    async fn roll_with_retries(&self, writer: &SharedWriter) -> Result<WriterGuard> {
        let mut failures = 0;
        let mut waited_before = usize::MAX;
        loop {
            match WriterGuard::take(writer.clone()).await.roll().await {
                Err(error) if can_heal(&error) => self.store_warnings.warn(format_args!("{error}; trying again")),
                outcome => return outcome,
            }
            // Among many files some request nearly always fails, so only attempts that store nothing lengthen the wait.
            let waiting = writer.lock().await.waiting_files();
            failures = if waiting < waited_before { 1 } else { failures + 1 };
            waited_before = waiting;
            sleep(backoff::usual(failures)).await;
        }
    }

    /// Stores one shard's files at `roll_interval`, or as soon as reading waits for them.
    async fn roll_in_time(self: Arc<Self>, shard: OpenShard, writer: SharedWriter, rescheduled: Arc<Notify>) {
        let Some(fetcher) = self.fetcher.get() else { return };
        let settings = &fetcher.process.settings;
        let can_wait = settings.goal().is_some() || settings.watermarks.max_lookahead.is_some();
        loop {
            let due = writer.lock().await.due();
            match due {
                None => rescheduled.notified().await,
                Some(due) if due > time::now() && !shard.waits_for_settling() => {
                    let check_at = if can_wait { due.min(time::now() + WAIT_CHECK) } else { due };
                    tokio::select! {
                        biased;
                        () = time::reached(Some(check_at)) => {}
                        () = rescheduled.notified() => {}
                    }
                }
                Some(_) => {
                    if let Err(error) = self.roll_with_retries(&writer).await {
                        return fetcher.stop_with_error(error);
                    }
                }
            }
        }
    }
}

fn can_heal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Store | ErrorKind::Sink)
}

fn as_failure(error: Error) -> Failure {
    if can_heal(&error) { Failure::outage(error) } else { Failure::fatal(error) }
}

#[derive(Clone)]
pub(crate) struct ArchiveSink {
    archive: Arc<Archive>,
    pages_bytes: usize,
}

impl ArchiveSink {
    /// Agrees on the layout with what the archive holds. Call it before a subtask starts.
    pub async fn open(
        settings: &ArchiveSettings,
        file_store: FileStore,
        job: &JobSettings<'_>,
        encoders: Handle,
    ) -> Result<Self> {
        retry_briefly(|| column_types::check(&file_store, &settings.columns)).await?;
        let layout = Layout::agree(&file_store, job.store, Rules::of(settings, job)).await?;
        let template = Template::new(settings, job.watermarks.time_reader()?)
            .map_err(|cause| Error::setting("sink.columns", cause))?;
        let budget = job.source.max_buffer;
        // The rest of the budget is for what encoding takes and frees, which the allocator gives back late.
        let files_bytes = (budget / 2).max(LEAST_SHARE);
        let pages_bytes = (budget / 8).max(LEAST_SHARE).min(budget);

        let mut settings = settings.clone();
        settings.partition.letters = layout.letters;
        let mut former_rules = None;
        if layout.is_of_format_2() {
            former_rules = FormerRules::new(&settings.partition, job.watermarks.check()?);
        }
        let archive = Archive {
            settings,
            file_store,
            layout,
            former_rules,
            template,
            encoders,
            room: Arc::new(Watched::new(Accounts::new(files_bytes))),
            room_for_heads: Arc::new(Semaphore::new(MOST_KNOWN_HEADS)),

            counts: ArchiveCounts::default(),
            complete_until: AtomicI64::new(i64::MIN),
            marked_from: AtomicI64::new(i64::MAX),
            store: job.store.clone(),
            has_column_types: OnceCell::new(),
            drain_timeout: job.drain_timeout,
            fetcher: OnceLock::new(),
            store_warnings: WarningLimit::default(),
            null_warnings: WarningLimit::default(),
            late_warnings: WarningLimit::default(),
        };
        Ok(Self { archive: Arc::new(archive), pages_bytes })
    }

    /// Tries the path and the layout, and fixes neither.
    pub async fn check(settings: &ArchiveSettings, file_store: &FileStore, job: &JobSettings<'_>) -> Result<String> {
        file_store.probe().await?;
        Layout::propose(file_store, job.store, &Rules::of(settings, job)).await?;
        column_types::check(file_store, &settings.columns).await?;
        Ok(format!("the archive {} supports conditional writes, and its layout matches the settings", file_store.name))
    }

    /// The fetcher's part of `source.max_buffer`.
    pub fn pages_bytes(&self) -> usize {
        self.pages_bytes
    }

    pub fn counts(&self) -> &ArchiveCounts {
        &self.archive.counts
    }

    pub fn open_bytes(&self) -> usize {
        self.archive.room.read(Accounts::used)
    }

    /// Starts the stage, and marks partitions for as long as the fetcher runs.
    pub fn connect(&self, dmux: Dmux, fetcher: Fetcher) -> Result<DmuxHandle> {
        let handle = self.archive.fetcher.get_or_init(|| fetcher.handle()).clone();
        let marker = SuccessMarker::new(self.archive.clone(), handle);
        let stage = fetcher.connect_by_shard(dmux, self.clone(), None)?;
        tokio::spawn(marker.run());
        Ok(stage)
    }

    /// Marks what the last snapshot has completed, since no process of the job may be left to do so. It takes as long
    /// as it needs, and fails once the archive or the state has failed for `drain_timeout`.
    pub async fn mark_all(&self) -> Result<()> {
        let Some(fetcher) = self.archive.fetcher.get() else { return Ok(()) };
        let mark = || async { SuccessMarker::new(self.archive.clone(), fetcher.clone()).mark().await };
        retry_for(self.archive.drain_timeout, mark).await.map_err(|error| {
            let problem = "all records are stored, but some complete partitions have no _SUCCESS";
            Error::new(error.kind(), format_args!("{problem}: {error}; run the job again to mark them"))
        })
    }

    /// As [`mark_all`](Self::mark_all), for a stop by a signal. The next run marks the rest.
    pub async fn mark_until_stop_deadline(&self) {
        let Some(fetcher) = self.archive.fetcher.get() else { return };
        tokio::select! {
            biased;
            Ok(()) = self.mark_all() => {}
            () = fetcher.process.control.stop_deadline_passed() => {
                tracing::warn!("drain_timeout has passed, so the next run marks the partitions that are complete");
            }
        }
    }
}

impl std::fmt::Debug for ArchiveSink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ArchiveSink").field(&self.archive.file_store.name).finish()
    }
}

pub(crate) struct ArchivedShard {
    writer: SharedWriter,
    former_chains: FormerChains,
    timer: AbortOnDropHandle<()>,
}

impl ShardSink for ArchiveSink {
    type Shard = ArchivedShard;

    const HAS_INDEPENDENT_SHARDS: bool = true;

    fn slice_bytes(&self) -> usize {
        SLICE_BYTES.min(self.archive.settings.roll_size / 2)
    }

    async fn open(&mut self, shard: OpenShard) -> Result<ArchivedShard, Failure> {
        shard.hold_to_settling();
        let stem = self.archive.layout.stem_of(&shard.session.shard.key, shard.session.generation);
        let former_chains = FormerChains::new(stem, self.archive.settings.encoding());
        let rescheduled = Arc::new(Notify::new());
        let writer = Writer::open(self.archive.clone(), shard.clone(), rescheduled.clone());
        let timer = tokio::spawn(self.archive.clone().roll_in_time(shard, writer.clone(), rescheduled));
        Ok(ArchivedShard { writer, former_chains, timer: AbortOnDropHandle::new(timer) })
    }

    async fn take(&mut self, shard: &mut ArchivedShard, slice: &Slice) -> Result<(), Failure> {
        let mut next = Some(0);
        while let Some(first) = next {
            let mut routes;
            (routes, next) = route(slice, first, &self.archive.settings.partition, FOLDERS_AT_ONCE);
            if let Some(rules) = &self.archive.former_rules {
                let rerouted = shard.former_chains.reroute(&self.archive.file_store, rules, slice, routes);
                routes = rerouted.await.map_err(as_failure)?;
            }
            let bytes = routes.values().flatten().map(|place| slice.page().record(*place).data().len()).sum();
            let _permit = self.archive.make_room(bytes + routes.len() * FILE_OVERHEAD).await.map_err(as_failure)?;
            WriterGuard::take(shard.writer.clone())
                .await
                .add(slice, routes, bytes, next.is_none())
                .await
                .map_err(as_failure)?;
        }
        Ok(())
    }

    async fn close(&mut self, shard: &mut ArchivedShard, why: CloseReason) -> Result<(), Failure> {
        if why == CloseReason::Ended {
            let mut guard = WriterGuard::take(shard.writer.clone()).await.roll().await.map_err(as_failure)?;
            return if guard.writer().is_over() { Err(Failure::retry("a shard that is read again")) } else { Ok(()) };
        }
        shard.timer.abort();
        if why == CloseReason::Revoked {
            return Ok(());
        }
        self.archive.roll_with_retries(&shard.writer).await.map(drop).map_err(Failure::fatal)
    }
}
