//! Writes one session of one shard: it fills a batch, stores the batch's files, and only then settles its records.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use futures_util::stream::FuturesOrdered;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard, OwnedSemaphorePermit};

use super::batch::{Batch, Routes, SealedFile};
use super::buffer_pool::BufferPool;
use super::chain::{Head, find_head};
use super::markers::mark_late_partition;
use super::names::{chain_prefix, file_path};
use super::shared::Archive;
use crate::sink::files::PARALLEL_REQUESTS;
use crate::sink::{SessionId, ShardHandle, Slice};
use crate::util::time;
use crate::{Error, ErrorKind, Result};

/// Work on fewer bytes is not worth a thread of its own.
const SMALL_WORK: usize = 64 << 10;
/// Packing fewer bytes gains little, and costs compression.
const WORTH_PACKING: usize = 64 << 10;

pub(super) type SharedWriter = Arc<Mutex<Writer>>;
pub(super) type WeakWriter = Weak<Mutex<Writer>>;

/// What has come of the attempt to store a file.
enum Outcome {
    Stored,
    /// Another writer has taken the number, with a file that covers all of ours.
    Covered,
    /// Another writer has taken the number, with a file that ends sooner.
    Overtaken,
}

struct KnownHead {
    head: Head,
    _room: OwnedSemaphorePermit,
}

/// Invariant: the batch takes no record while a file is `sealed`, so a chain has one file on its way at most. And a
/// sealed file never changes, so a request that lands late stores what its retry would have.
pub(super) struct Writer {
    archive: Arc<Archive>,
    buffers: BufferPool<WeakWriter>,
    shard: ShardHandle,
    stem: String,
    batch: Batch,
    sealed: Vec<SealedFile>,
    /// The files that the last batch stored, by folder. Each spares a listing and a read.
    heads: BTreeMap<String, KnownHead>,
    /// Set while a sealed batch waits.
    sealed_at: Option<Instant>,
    /// Why the last attempt to store failed.
    last_error: Option<Error>,
    is_over: bool,
    /// Tells the shard's timer that [`due`](Self::due) has changed.
    rescheduled: Arc<Notify>,
}

impl Writer {
    pub fn open(
        archive: Arc<Archive>,
        buffers: BufferPool<WeakWriter>,
        shard: ShardHandle,
        rescheduled: Arc<Notify>,
    ) -> SharedWriter {
        let stem = archive.layout.stem_of(shard.shard().stream(), shard.shard().id(), shard.generation());
        Arc::new_cyclic(|weak| {
            buffers.update_quietly(|accounts| accounts.open(shard.session_id(), weak.clone()));
            Mutex::new(Self {
                archive,
                buffers,
                shard,
                stem,
                batch: Batch::default(),
                sealed: Vec::new(),
                heads: BTreeMap::new(),
                sealed_at: None,
                last_error: None,
                is_over: false,
                rescheduled,
            })
        })
    }

    fn id(&self) -> SessionId {
        self.shard.session_id()
    }

    fn note_memory(&self) {
        let memory = self.batch.memory() + self.sealed.iter().map(SealedFile::bytes).sum::<usize>();
        self.buffers.update(|accounts| accounts.set(self.id(), memory));
    }

    /// When the files are to be stored, if there are any.
    pub fn due(&self) -> Option<Instant> {
        self.sealed_at.or(self.batch.begun.map(|begun| time::later(begun, self.archive.settings.roll_interval)))
    }

    /// How many sealed files are yet to be stored.
    pub fn waiting_files(&self) -> usize {
        self.sealed.len()
    }

    /// Gives up all that is not stored.
    pub fn end(&mut self) {
        self.is_over = true;
        self.batch = Batch::default();
        self.sealed.clear();
        self.sealed_at = None;
        self.note_memory();
    }

    async fn begin_files(&mut self, routes: &Routes) -> Result<()> {
        let archive = self.archive.clone();
        let stem = self.stem.clone();
        let missing = routes.keys().filter(|folder| !self.batch.has(folder));
        let wanted: Vec<_> = missing.map(|folder| (folder.clone(), self.heads.remove(folder))).collect();
        let find = |(folder, known): (String, Option<KnownHead>)| {
            let archive = archive.clone();
            let prefix = chain_prefix(&folder, &stem);
            async move {
                match known {
                    Some(known) => Ok((folder, known.head)),
                    None => find_head(&archive.file_store, &prefix, archive.settings.encoding())
                        .await
                        .map(|head| (folder, head)),
                }
            }
        };
        let found: Vec<_> = stream::iter(wanted).map(find).buffer_unordered(PARALLEL_REQUESTS).try_collect().await?;
        found
            .into_iter()
            .try_for_each(|(folder, head)| self.batch.begin_file(folder, head, &archive.template))
            .map_err(unencodable)
    }

    async fn store_sealed(&mut self) -> Result<()> {
        if !self.sealed.is_empty() {
            let archive = self.archive.clone();
            let (is_owned, ()) = tokio::try_join!(self.shard.confirm_ownership(&archive.store), async {
                archive.layout.check_is_current(&archive.file_store).await?;
                archive.record_column_types().await
            })?;
            // A change of layout relies on this: a write that lands late has only records from before the takeover.
            if !is_owned {
                self.end();
                return Ok(());
            }
        }
        let mut outcomes = store_files(&self.archive, &self.stem, &self.sealed).await.into_iter();
        let mut failure = None;
        let mut is_overtaken = false;
        for file in std::mem::take(&mut self.sealed) {
            match outcomes.next() {
                Some(Ok(Outcome::Stored)) => self.remember_head(file),
                Some(Ok(Outcome::Covered)) => {}
                Some(Ok(Outcome::Overtaken)) => is_overtaken = true,
                Some(Err(error)) => {
                    failure.get_or_insert(error);
                    self.sealed.push(file);
                }
                None => self.sealed.push(file),
            }
        }
        if is_overtaken {
            // A packed file cannot lose its first records, so they are all read again.
            self.shard.rewind("another process has just archived some of its records");
            self.end();
            return Ok(());
        }
        failure.map_or(Ok(()), Err)
    }

    fn remember_head(&mut self, stored: SealedFile) {
        if let Ok(_room) = self.archive.room_for_heads.clone().try_acquire_owned() {
            let head = Head { number: stored.number, end: Some(stored.end) };
            self.heads.insert(stored.folder, KnownHead { head, _room });
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.buffers.update(|accounts| accounts.close(self.id()));
    }
}

fn unencodable(cause: anyhow::Error) -> Error {
    Error::new(ErrorKind::Panic, format_args!("cannot encode a file of the archive: {cause:#}"))
}

/// The outcomes of the first of `files`. After a failure no more are started, so an outage costs few requests.
async fn store_files(archive: &Archive, stem: &str, files: &[SealedFile]) -> Vec<Result<Outcome>> {
    let attempts: Vec<_> = files.iter().map(|file| store_file(archive, stem, file)).collect();
    let mut unstarted = attempts.into_iter();
    let mut running: FuturesOrdered<_> = unstarted.by_ref().take(PARALLEL_REQUESTS).collect();
    let mut outcomes = Vec::new();
    let mut has_failed = false;
    while let Some(outcome) = running.next().await {
        has_failed |= outcome.is_err();
        outcomes.push(outcome);
        if !has_failed {
            running.extend(unstarted.next());
        }
    }
    outcomes
}

async fn store_file(archive: &Archive, stem: &str, file: &SealedFile) -> Result<Outcome> {
    let encoding = archive.settings.encoding();
    let prefix = chain_prefix(&file.folder, stem);
    let path = file_path(&prefix, file.number, encoding.extension());
    let outcome = if archive.file_store.create(&path, &file.chunks).await? {
        archive.counts.files.add(1);
        archive.counts.bytes.add(file.bytes() as u64);
        Outcome::Stored
    } else {
        // It may be our own file, whose answer was lost.
        let head = find_head(&archive.file_store, &prefix, encoding).await?;
        if head.number < file.number {
            return Err(Error::new(
                ErrorKind::Store,
                format_args!("{}/{path} has just been removed", archive.file_store.name),
            ));
        }
        if head.end.as_ref() >= Some(&file.end) { Outcome::Covered } else { Outcome::Overtaken }
    };
    // The marker may have passed this period before the folder was there.
    if (archive.marked_from.load(SeqCst)..archive.complete_until.load(SeqCst)).contains(&file.timestamp) {
        mark_late_partition(archive, &file.folder).await?;
    }
    Ok(outcome)
}

/// A [`Writer`] under its lock, which can go to another thread with it. So work that has begun is always finished,
/// even if its caller is cancelled.
pub(super) struct WriterGuard(OwnedMutexGuard<Writer>);

impl WriterGuard {
    pub async fn take(writer: SharedWriter) -> Self {
        Self(writer.lock_owned().await)
    }

    async fn compute(
        self,
        bytes: usize,
        work: impl FnOnce(&mut Writer) -> anyhow::Result<()> + Send + 'static,
    ) -> Result<Self> {
        let run = move |Self(mut writer)| {
            // After an error or a panic a file may lack a record, so nothing more is stored or settled.
            let was_over = std::mem::replace(&mut writer.is_over, true);
            work(&mut writer).map_err(unencodable)?;
            writer.is_over = was_over;
            writer.note_memory();
            Ok(Self(writer))
        };
        if bytes < SMALL_WORK {
            return run(self);
        }
        let encoders = self.0.archive.encoders.clone();
        let done = encoders.spawn_blocking(move || run(self)).await;
        done.map_err(|cause| Error::panicked("encoding a file of the archive", cause))?
    }

    /// Adds the records in `routes`, which take about `bytes`. With `is_whole` they are the last of `slice`.
    pub async fn add(mut self, slice: &Slice, routes: Routes, bytes: usize, is_whole: bool) -> Result<()> {
        if let Some(last_error) = self.0.last_error.clone() {
            return Err(last_error);
        }
        if self.0.sealed_at.is_some() {
            self = self.roll().await?;
        }
        if self.0.is_over {
            return Ok(());
        }
        self.0.begin_files(&routes).await?;
        self.0.rescheduled.notify_one();

        let loose = self.0.batch.size.loose + bytes;
        let work = if loose >= self.0.archive.template.packs_at() { loose } else { bytes };
        let slice = slice.clone();
        self = self
            .compute(work, move |Writer { archive, batch, .. }| {
                archive.count(&batch.add(&slice, &routes, archive.complete_until.load(Relaxed))?);
                if is_whole {
                    batch.end = Some(slice.end());
                }
                Ok(())
            })
            .await?;

        // Only packing tells how large a file really is.
        let roll_size = self.0.archive.settings.roll_size;
        if self.0.batch.largest >= roll_size {
            self = self.pack(roll_size / 8).await?;
        }
        if self.0.batch.largest >= roll_size - roll_size / 8 {
            self.roll().await?;
        }
        Ok(())
    }

    async fn pack(self, least: usize) -> Result<Self> {
        let loose = self.0.batch.size.loose;
        self.compute(loose, move |writer| writer.batch.pack(least)).await
    }

    /// Frees memory: by packing where that frees much, and else by storing the files.
    pub async fn free_memory(self) -> Result<()> {
        if let Some(last_error) = self.0.last_error.clone() {
            return Err(last_error);
        }
        let batch = &self.0.batch;
        let packing_pays =
            batch.size.loose >= WORTH_PACKING * batch.len().max(1) && batch.size.loose_memory >= batch.size.packed;
        if packing_pays { self.pack(1).await.map(drop) } else { self.roll().await.map(drop) }
    }

    /// Tries once to store all files, and settles their records. It is safe to cancel.
    pub async fn roll(mut self) -> Result<Self> {
        if self.0.is_over || !self.0.shard.is_owned() {
            self.0.end();
            return Ok(self);
        }
        if self.0.sealed_at.is_none() {
            let loose = self.0.batch.size.loose;
            self = self
                .compute(loose, |writer| {
                    writer.sealed = writer.batch.seal()?;
                    writer.sealed_at = Some(time::now());
                    writer.heads.clear();
                    writer.rescheduled.notify_one();
                    Ok(())
                })
                .await?;
        }
        let writer = &mut *self.0;
        writer.last_error = writer.store_sealed().await.err();
        writer.note_memory();
        writer.shard.set_error(writer.last_error.as_ref());
        if let Some(last_error) = writer.last_error.clone() {
            return Err(last_error);
        }
        writer.sealed_at = None;
        if let Some(end) = writer.batch.end.take() {
            writer.shard.ack_through(&end);
        }
        Ok(self)
    }
}
