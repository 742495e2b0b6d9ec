use std::ops::Range;
use std::sync::Arc;

use super::Output;
use crate::codec::lines::{RecordWriter, event_line, write_record};
use crate::dmux::{Failure, Sink};
use crate::model::{Event, Record, Run};

/// Small enough for the buffer to stay in the processor's cache.
const WRITE_BYTES: usize = 128 << 10;
/// A buffer that one huge record has stretched is not kept.
const LARGEST_KEPT_BUFFER: usize = 1 << 20;

#[derive(Debug)]
pub(crate) struct LineSink {
    output: Arc<Output>,
    buffer: Vec<u8>,
    syncs_each_write: bool,
}

impl Clone for LineSink {
    fn clone(&self) -> Self {
        Self { output: self.output.clone(), buffer: Vec::new(), ..*self }
    }
}

impl LineSink {
    pub fn new(output: Arc<Output>) -> Self {
        Self { output, buffer: Vec::new(), syncs_each_write: false }
    }

    /// For a replay, which has no snapshot to sync before.
    pub fn durable(output: Arc<Output>) -> Self {
        Self { syncs_each_write: true, ..Self::new(output) }
    }

    /// `put` adds the line at a place to the buffer, or nothing.
    async fn write(
        &mut self,
        places: Range<usize>,
        put: impl Fn(usize, &mut Vec<u8>) + Send + 'static,
    ) -> Result<(), Failure> {
        let output = self.output.clone();
        let mut buffer = std::mem::take(&mut self.buffer);
        let syncs = self.syncs_each_write;
        let write = tokio::task::spawn_blocking(move || {
            for place in places.clone() {
                put(place, &mut buffer);
                if buffer.len() >= WRITE_BYTES || place + 1 == places.end {
                    output.write(&buffer)?;
                    buffer.clear();
                }
            }
            if syncs { output.sync().map(|()| buffer) } else { Ok(buffer) }
        });
        let buffer = write.await.map_err(std::io::Error::from).flatten();
        let buffer =
            buffer.map_err(|cause| Failure::fatal(format_args!("cannot write to {}: {cause}", self.output.name)))?;
        self.buffer = if buffer.capacity() <= LARGEST_KEPT_BUFFER { buffer } else { Vec::new() };
        Ok(())
    }

    async fn write_event(&mut self, event: &Event) -> Result<(), Failure> {
        let line = event_line(event);
        self.write(0..1, move |_, buffer| buffer.extend(&line)).await
    }
}

impl Sink<Run> for LineSink {
    async fn consume(&mut self, run: &Run) -> Result<(), Failure> {
        let page = run.page.clone();
        let writer = RecordWriter::for_shard_of(run.page.record(0));
        let put = move |index, buffer: &mut Vec<u8>| {
            if !page.record(index).entry().is_dropped {
                writer.write(buffer, page.record(index));
                buffer.push(b'\n');
            }
        };
        self.write(run.range.clone(), put).await
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        self.write_event(event).await
    }
}

impl Sink<Record> for LineSink {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let records = records.to_vec();
        let (places, put) = (0..records.len(), move |index: usize, buffer: &mut Vec<u8>| {
            write_record(buffer, records[index].raw());
            buffer.push(b'\n');
        });
        self.write(places, put).await
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        self.write_event(event).await
    }

    fn batch_share(&self, record: &Record) -> f32 {
        record.data().len() as f32 / LARGEST_KEPT_BUFFER as f32
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct NullSink;

impl<T: Sync> Sink<T> for NullSink {
    async fn consume(&mut self, _item: &T) -> Result<(), Failure> {
        Ok(())
    }
}
