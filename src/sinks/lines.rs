use std::sync::Arc;

use super::Output;
use crate::codec::lines::{RecordWriter, event_line, write_record};
use crate::dmux::{Failure, Sink};
use crate::model::{Event, Record, Run};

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

    async fn write(&mut self, fill: impl FnOnce(&mut Vec<u8>) + Send + 'static) -> Result<(), Failure> {
        let (output, mut buffer, syncs) =
            (self.output.clone(), std::mem::take(&mut self.buffer), self.syncs_each_write);
        let write = tokio::task::spawn_blocking(move || {
            buffer.clear();
            fill(&mut buffer);
            output.write(&buffer).and_then(|()| if syncs { output.sync() } else { Ok(()) }).map(|()| buffer)
        });
        let buffer = write.await.map_err(std::io::Error::from).flatten();
        let buffer =
            buffer.map_err(|cause| Failure::fatal(format_args!("cannot write to {}: {cause}", self.output.name)))?;
        self.buffer = if buffer.len() <= LARGEST_KEPT_BUFFER { buffer } else { Vec::new() };
        Ok(())
    }

    async fn write_event(&mut self, event: &Event) -> Result<(), Failure> {
        let line = event_line(event);
        self.write(move |buffer| buffer.extend(line)).await
    }
}

impl Sink<Run> for LineSink {
    async fn consume(&mut self, run: &Run) -> Result<(), Failure> {
        let (page, range) = (run.page.clone(), run.range.clone());
        self.write(move |buffer| {
            let writer = RecordWriter::for_shard_of(page.record(0));
            for record in range.map(|index| page.record(index)).filter(|record| !record.entry().is_dropped) {
                writer.write(buffer, record);
                buffer.push(b'\n');
            }
        })
        .await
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
        self.write(move |buffer| {
            for record in &records {
                write_record(buffer, record.raw());
                buffer.push(b'\n');
            }
        })
        .await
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
