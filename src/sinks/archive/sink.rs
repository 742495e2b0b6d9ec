//! The archive as a shard sink. A record is *accepted* once it is in an open file, and *settled* once that file is stored.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::batch::{Added, FILE_OVERHEAD, route};
use super::body::Template;
use super::buffer_pool::{Accounts, Advice, BufferPermit, BufferPool};
use super::layout::{Layout, Rules};
use super::markers::SuccessMarker;
use super::moved::{FormerChains, FormerRules};
use super::writer::{SharedWriter, WeakWriter, Writer, WriterGuard};
use super::{ArchiveSettings, column_types};
use crate::sink::files::FileStore;
use crate::sink::{
    Counter, Failure, JobProgress, Metrics, ShardHandle, ShardSink, ShardSinkOptions, SinkContext, Slice,
};
use crate::util::{WarningLimit, Watched, backoff, retry_briefly, retry_for, time};
use crate::{Error, ErrorKind, Result, StateStore};

const SLICE_BYTES: usize = 1 << 20;
/// A slice with more partitions is added in parts, so that memory can be freed between them.
const FOLDERS_AT_ONCE: usize = 128;
const MOST_KNOWN_HEADS: usize = 16_384;

pub(super) struct ArchiveCounts {
    pub files: Counter,
    pub bytes: Counter,
    null_values: Counter,
    late_records: Counter,
}

impl ArchiveCounts {
    fn new(metrics: &Metrics) -> Self {
        Self {
            files: metrics.counter("archive_files", "Files stored in the archive."),
            bytes: metrics.counter("archive_bytes", "Bytes stored in the archive."),
            null_values: metrics.counter("archive_null_values", "Values of sink.columns that are null."),
            late_records: metrics.counter("archive_late_records", "Records for a partition that was complete."),
        }
    }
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
    pub buffers: BufferPool<WeakWriter>,
    pub room_for_heads: Arc<Semaphore>,
    pub counts: ArchiveCounts,
    /// The partitions that end by this time are complete.
    pub complete_until: AtomicI64,
    /// Those that begin earlier lack records that went to another sink, and get no marker.
    pub marked_from: AtomicI64,
    pub store: StateStore,
    /// Set once the archive knows the types of this process's columns.
    has_column_types: OnceCell<()>,
    drain_timeout: Duration,
    store_warnings: WarningLimit,
    null_warnings: WarningLimit,
    late_warnings: WarningLimit,
}

impl Archive {
    pub fn count(&self, &Added { null_values, late_records }: &Added) {
        if null_values > 0 {
            let total = self.counts.null_values.add(null_values);
            self.null_warnings
                .warn(format_args!("values that are missing or do not fit sink.columns are null: {total} so far"));
        }
        if late_records > 0 {
            self.counts.late_records.add(late_records);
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
            match self.buffers.until(|accounts| accounts.admit(bytes)).await {
                Advice::GoOn => return Ok(BufferPermit::Reserved(self.buffers.clone(), bytes)),
                Advice::FreeMemory(id, writer) => {
                    let _permit = BufferPermit::Freeing(self.buffers.clone(), id);
                    match writer.upgrade() {
                        Some(writer) => WriterGuard::take(writer).await.free_memory().await?,
                        None => tokio::task::yield_now().await,
                    }
                }
            }
        }
    }

    /// Stores a shard's files, however long that takes. It fails only with what no retry can fix.
    async fn roll_with_retries(&self, writer: &SharedWriter) -> Result<()> {
        let mut failures = 0;
        let mut waited_before = usize::MAX;
        loop {
            match WriterGuard::take(writer.clone()).await.roll().await {
                Err(error) if can_heal(&error) => self.store_warnings.warn(format_args!("{error}; trying again")),
                Err(error) => return Err(error),
                Ok(_) => return Ok(()),
            }
            // Among many files some request nearly always fails, so only attempts that store nothing lengthen the wait.
            let waiting = writer.lock().await.waiting_files();
            failures = if waiting < waited_before { 1 } else { failures + 1 };
            waited_before = waiting;
            sleep(backoff::usual(failures)).await;
        }
    }

    /// Stores one shard's files at `roll_interval`.
    async fn roll_in_time(self: Arc<Self>, shard: ShardHandle, writer: SharedWriter, rescheduled: Arc<Notify>) {
        loop {
            let due = writer.lock().await.due();
            if due.is_some_and(|due| due <= time::now()) {
                if let Err(error) = self.roll_with_retries(&writer).await {
                    return shard.stop_job(error);
                }
                continue;
            }
            tokio::select! {
                biased;
                () = time::reached(due) => {}
                () = rescheduled.notified() => {}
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

pub(super) struct ArchiveSink {
    archive: Arc<Archive>,
}

impl ArchiveSink {
    /// Agrees on the layout with what the archive holds. Open files may take `buffer_bytes`.
    pub async fn new(
        settings: &ArchiveSettings,
        file_store: FileStore,
        buffer_bytes: usize,
        encoders: Handle,
        job: &SinkContext<'_>,
    ) -> Result<Self> {
        retry_briefly(|| column_types::check(&file_store, &settings.columns)).await?;
        let layout = Layout::agree(&file_store, &job.store, Rules::of(settings, job)).await?;
        let template = Template::new(settings, job.watermarks.time_reader()?)
            .map_err(|cause| Error::setting("sink.columns", cause))?;
        let buffers = Arc::new(Watched::new(Accounts::new(buffer_bytes)));
        let measured = buffers.clone();
        job.metrics
            .gauge("archive_open_bytes", "The memory of open files.", move || measured.read(Accounts::used) as f64);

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
            buffers,
            room_for_heads: Arc::new(Semaphore::new(MOST_KNOWN_HEADS)),
            counts: ArchiveCounts::new(&job.metrics),
            complete_until: AtomicI64::new(i64::MIN),
            marked_from: AtomicI64::new(i64::MAX),
            store: job.store.clone(),
            has_column_types: OnceCell::new(),
            drain_timeout: job.drain_timeout,
            store_warnings: WarningLimit::default(),
            null_warnings: WarningLimit::default(),
            late_warnings: WarningLimit::default(),
        };
        Ok(Self { archive: Arc::new(archive) })
    }
}

pub(super) struct ArchivedShard {
    writer: SharedWriter,
    former_chains: FormerChains,
    _timer: AbortOnDropHandle<()>,
}

impl ShardSink for ArchiveSink {
    type Shard = ArchivedShard;

    fn options(&self) -> ShardSinkOptions {
        let slice_bytes = SLICE_BYTES.min(self.archive.settings.roll_size / 2);
        ShardSinkOptions { slice_bytes, ..ShardSinkOptions::default() }
    }

    async fn open(&self, shard: ShardHandle) -> Result<ArchivedShard, Failure> {
        let stem = self.archive.layout.stem_of(shard.shard().stream(), shard.shard().id(), shard.generation());
        let former_chains = FormerChains::new(stem, self.archive.settings.encoding());
        let rescheduled = Arc::new(Notify::new());
        let writer = Writer::open(self.archive.clone(), shard.clone(), rescheduled.clone());
        let timer =
            tokio::spawn(self.archive.clone().roll_in_time(shard, writer.clone(), rescheduled).in_current_span());
        Ok(ArchivedShard { writer, former_chains, _timer: AbortOnDropHandle::new(timer) })
    }

    async fn write(&self, shard: &mut ArchivedShard, slice: &Slice) -> Result<(), Failure> {
        let mut next = Some(0);
        while let Some(first) = next {
            let mut routes;
            (routes, next) = route(slice, first, &self.archive.settings.partition, FOLDERS_AT_ONCE);
            if let Some(rules) = &self.archive.former_rules {
                let rerouted = shard.former_chains.reroute(&self.archive.file_store, rules, slice, routes);
                routes = rerouted.await.map_err(as_failure)?;
            }
            let bytes = routes.values().flatten().map(|offset| slice.record_at(*offset).data().len()).sum();
            let _permit = self.archive.make_room(bytes + routes.len() * FILE_OVERHEAD).await.map_err(as_failure)?;
            WriterGuard::take(shard.writer.clone())
                .await
                .add(slice, routes, bytes, next.is_none())
                .await
                .map_err(as_failure)?;
        }
        Ok(())
    }

    async fn flush(&self, shard: &mut ArchivedShard) -> Result<(), Failure> {
        self.archive.roll_with_retries(&shard.writer).await.map_err(Failure::fatal)
    }

    async fn watch(&self, job: JobProgress) {
        SuccessMarker::new(self.archive.clone(), job).run().await;
    }

    /// Marks what the last snapshot has completed, since no process of the job may be left to do so. It takes as long
    /// as it needs, and fails once the archive or the state has failed for `drain_timeout`.
    async fn finish(&self, job: JobProgress, outcome: Result<()>) -> Result<()> {
        outcome?;
        let mark = || async { SuccessMarker::new(self.archive.clone(), job.clone()).mark().await };
        retry_for(self.archive.drain_timeout, mark).await.map_err(|error| {
            let problem = "all records are stored, but some complete partitions have no _SUCCESS";
            Error::new(error.kind(), format_args!("{problem}: {error}; run the job again to mark them"))
        })
    }
}
