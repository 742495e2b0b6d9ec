//! Writes each shard's records in order. A record is settled once its line is written to a file, or processed by the
//! reader of a pipe or socket. A file is synced before each snapshot.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::Output;
use super::output::WRITE_BYTES;
use super::unread::Unread;
use crate::codec::lines::{ESCAPED_AT_ONCE, RecordWriter, event_line};
use crate::sink::{CloseReason, Failure, JobProgress, ShardHandle, ShardSink, ShardSinkOptions, Sink, Slice};
use crate::{Error, ErrorKind, Event, Record, Result};

/// A buffer that one huge record has stretched is not kept.
const LARGEST_KEPT_BUFFER: usize = 1 << 20;
/// A file takes lines at once, so fewer and larger calls serve it best.
const FILE_SLICE_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct LineSink {
    output: Arc<Output>,
    /// Only for a pipe or a socket.
    unread: Option<Arc<Unread>>,
    /// At most one for each worker. One for each shard would take too much memory.
    spare_buffers: Mutex<Vec<Vec<u8>>>,
}

impl LineSink {
    pub fn new(output: Arc<Output>) -> Self {
        let unread = Unread::watch(&output);
        Self { output, unread, spare_buffers: Mutex::default() }
    }

    async fn write_lines(&self, slice: &Slice) -> Result<(), Failure> {
        let mut buffer = self.spare_buffers.lock().pop().unwrap_or_default();
        let is_small = self.output.is_pipe() && slice.records().all(|record| record.data().len() <= ESCAPED_AT_ONCE);
        let mut buffer = if is_small {
            let writer = RecordWriter::for_shard(slice.shard());
            for record in slice.records() {
                writer.write(&mut buffer, record);
                buffer.push(b'\n');
            }
            match self.output.write_at_once(&buffer) {
                Some(written) => written.map(|()| buffer).map_err(|cause| unwritable(&self.output, &cause))?,
                None => blocking(&self.output, move |output| output.write(&buffer).map(|()| buffer)).await?,
            }
        } else {
            let slice = slice.clone();
            blocking(&self.output, move |output| output.write_records(slice.records(), &mut buffer).map(|()| buffer))
                .await?
        };
        buffer.clear();
        if buffer.capacity() <= LARGEST_KEPT_BUFFER {
            self.spare_buffers.lock().push(buffer);
        }
        Ok(())
    }
}

/// Runs `write` where it may block. A failed write may have left part of a line, so no failure is retried.
async fn blocking<R: Send + 'static>(
    output: &Arc<Output>,
    write: impl FnOnce(&Output) -> io::Result<R> + Send + 'static,
) -> Result<R, Failure> {
    let target = output.clone();
    let written = tokio::task::spawn_blocking(move || write(&target)).await.map_err(io::Error::from).flatten();
    written.map_err(|cause| unwritable(output, &cause))
}

fn unwritable(output: &Output, cause: &io::Error) -> Failure {
    Failure::fatal(format_args!("cannot write to {}: {cause}", output.name))
}

impl ShardSink for LineSink {
    type Shard = ShardHandle;

    /// Only the reader of a pipe can settle its lines.
    fn options(&self) -> ShardSinkOptions {
        let slice_bytes = if self.output.has_reader() { WRITE_BYTES } else { FILE_SLICE_BYTES };
        ShardSinkOptions { slice_bytes, can_flush: false, ..ShardSinkOptions::default() }
    }

    async fn open(&self, shard: ShardHandle) -> Result<ShardHandle, Failure> {
        Ok(shard)
    }

    async fn write(&self, shard: &mut ShardHandle, slice: &Slice) -> Result<(), Failure> {
        self.write_lines(slice).await?;
        match &self.unread {
            Some(unread) => unread.add(Some((shard, slice.end()))),
            None => shard.ack_through(&slice.end()),
        }
        Ok(())
    }

    async fn close(&self, _shard: &mut ShardHandle, reason: CloseReason) -> Result<(), Failure> {
        let Some(unread) = &self.unread else { return Ok(()) };
        match reason {
            CloseReason::Ended => unread.hurry(),
            CloseReason::Stopped => {
                // A reader that has gone leaves its lines unsettled, and the run says so at its end.
                unread.processed().await;
            }
            CloseReason::Revoked => {}
        }
        Ok(())
    }

    async fn event(&self, event: &Event) -> Result<(), Failure> {
        let line = event_line(event);
        blocking(&self.output, move |output| output.write(&line)).await
    }

    async fn sync(&self) -> Result<()> {
        blocking(&self.output, Output::sync).await.map_err(|failure| Error::new(ErrorKind::Sink, failure))
    }

    async fn finish(&self, _job: JobProgress, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if error.kind() != ErrorKind::Sink => Err(error),
            _ if self.output.is_closed() => Err(Error::new(
                ErrorKind::SinkClosed,
                "the reader of the pipe has gone; the next run repeats the lines that it may not have processed",
            )),
            outcome => outcome,
        }
    }
}

/// The same lines for a replay, which has no shards, and no snapshot to sync before.
#[derive(Clone, Debug)]
pub(crate) struct ReplayedLines {
    output: Arc<Output>,
    unread: Option<Arc<Unread>>,
    drain_timeout: Duration,
    /// The reader has once been waited for in vain, so the other keys do not wait for it again.
    is_given_up: Arc<AtomicBool>,
}

impl ReplayedLines {
    pub fn new(output: Arc<Output>, drain_timeout: Duration) -> Self {
        Self { unread: Unread::watch(&output), output, drain_timeout, is_given_up: Arc::default() }
    }

    /// It waits for as long as the reader keeps reading.
    async fn wait_for_reader(&self, unread: &Unread) -> Result<(), Failure> {
        unread.add(None);
        loop {
            let taken_before = unread.bytes_taken();
            match timeout(self.drain_timeout, unread.processed()).await {
                Ok(true) => return Ok(()),
                Err(_) if unread.bytes_taken() > taken_before => {}
                Ok(false) | Err(_) => {
                    self.is_given_up.store(true, Relaxed);
                    return Err(unconfirmed());
                }
            }
        }
    }
}

fn unconfirmed() -> Failure {
    Failure::fatal("a reader that has gone, or did not come back for more within drain_timeout")
}

impl Sink<Record> for ReplayedLines {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        if self.is_given_up.load(Relaxed) {
            return Err(unconfirmed());
        }
        let records = records.to_vec();
        let write = move |output: &Output| {
            output.write_records(records.iter().map(Record::raw), &mut Vec::new())?;
            output.sync()
        };
        blocking(&self.output, write).await?;
        match &self.unread {
            Some(unread) => self.wait_for_reader(unread).await,
            None => Ok(()),
        }
    }

    fn batch_share(&self, record: &Record) -> f32 {
        record.data().len() as f32 / LARGEST_KEPT_BUFFER as f32
    }
}
