//! The archive as a shard sink. A record is *accepted* once it is in an open file, and *settled* once that file is stored.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::batch::{FILE_OVERHEAD, route};
use super::buffer_pool::{Accounts, Advice, BufferPermit, BufferPool};
use super::markers::SuccessMarker;
use super::moved::FormerChains;
use super::shared::Archive;
use super::writer::{SharedWriter, WeakWriter, Writer, WriterGuard};
use crate::sink::{Failure, JobProgress, ShardHandle, ShardSink, ShardSinkOptions, SinkContext, Slice};
use crate::util::{Watched, backoff, retry_for, time};
use crate::{Error, ErrorKind, Result};

const SLICE_BYTES: usize = 1 << 20;
/// A slice with more partitions is added in parts, so that memory can be freed between them.
const FOLDERS_AT_ONCE: usize = 128;

impl Archive {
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
    buffers: BufferPool<WeakWriter>,
}

impl ArchiveSink {
    /// Open files may take `buffer_bytes`.
    pub fn new(archive: Archive, buffer_bytes: usize, job: &SinkContext<'_>) -> Self {
        let buffers = Arc::new(Watched::new(Accounts::new(buffer_bytes)));
        let measured = buffers.clone();
        job.metrics
            .gauge("archive_open_bytes", "The memory of open files.", move || measured.read(Accounts::used) as f64);

        Self { archive: Arc::new(archive), buffers }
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
        let writer = Writer::open(self.archive.clone(), self.buffers.clone(), shard.clone(), rescheduled.clone());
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
            let _permit = self.make_room(bytes + routes.len() * FILE_OVERHEAD).await.map_err(as_failure)?;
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
