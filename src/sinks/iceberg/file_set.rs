//! The data files that are open for the next commit, one for each partition. It does no I/O, and hands out what to store.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::Result;

use super::data_file::DataFile;
use super::layout::Layout;
use super::locations::unique_name;
use super::partition::Partition;
use crate::RawRecord;
use crate::sinks::blocks::HUGE_RECORD;
use crate::sinks::columns::Value;
use crate::sinks::parquet::{FinishedFile, ParquetWriter};

/// A smaller file goes up in one request.
const PART_BYTES: usize = 8 << 20;
const ROW_GROUP_BYTES: usize = 16 << 20;
/// About what an open file takes before its first row, and for each of its columns.
const FILE_OVERHEAD: usize = 16 << 10;
const COLUMN_OVERHEAD: usize = 1 << 10;
/// About what a row takes beside its record.
const CELL_BYTES: usize = 24;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub memory: usize,
    pub roll_size: usize,
}

/// The next bytes of a file.
pub(super) struct Part {
    pub location: String,
    pub chunks: Vec<Bytes>,
}

pub(super) struct ClosedFile {
    pub file: DataFile,
    /// What no earlier part had.
    pub rest: Vec<Bytes>,
}

/// The parts come first, in their order.
#[derive(Default)]
pub(super) struct Output {
    pub parts: Vec<Part>,
    pub closed: Vec<ClosedFile>,
}

struct OpenFile {
    location: String,
    writer: ParquetWriter,
    /// The number of the last row that it took.
    last_row: u64,
}

impl OpenFile {
    fn memory(&self) -> usize {
        FILE_OVERHEAD + self.writer.loose_memory() + self.writer.held_bytes() + self.writer.footer_bytes()
    }

    fn add(&mut self, values: &[Value<'_>], is_huge: bool) -> Result<()> {
        if is_huge {
            self.writer.pack()?;
        }
        for (column, value) in values.iter().enumerate() {
            match value {
                Value::Text(text) if text.len() > HUGE_RECORD => self.writer.push_huge(column, text.as_bytes())?,
                Value::Bytes(bytes) if bytes.len() > HUGE_RECORD => self.writer.push_huge(column, bytes)?,
                _ => self.writer.push(column, value),
            }
        }
        if is_huge { self.writer.pack() } else { Ok(()) }
    }
}

pub(super) struct FileSet {
    layout: Arc<Layout>,
    limits: Limits,
    open: BTreeMap<Partition, OpenFile>,
    output: Output,
    rows: u64,
    /// About how much was added since the sizes were last looked at.
    unchecked_bytes: usize,
}

impl FileSet {
    pub fn new(layout: Arc<Layout>, limits: Limits) -> Self {
        Self { layout, limits, open: BTreeMap::new(), output: Output::default(), rows: 0, unchecked_bytes: 0 }
    }

    pub fn add<'a>(&mut self, records: impl Iterator<Item = RawRecord<'a>>) -> Result<Output> {
        let layout = self.layout.clone();
        let check_after = (self.limits.roll_size / 8).min(self.limits.memory / 64);
        for record in records {
            let is_huge = record.data().len() > HUGE_RECORD;
            layout.with_row(record, |partition, values| {
                self.unchecked_bytes += record.data().len() + values.len() * CELL_BYTES;
                self.file_of(partition, values.len())?.add(values, is_huge)
            })?;
            if self.unchecked_bytes >= check_after {
                self.keep_limits()?;
            }
        }
        Ok(std::mem::take(&mut self.output))
    }

    pub fn close_all(&mut self) -> Result<Output> {
        while let Some((partition, file)) = self.open.pop_first() {
            self.close(partition, file)?;
        }
        Ok(std::mem::take(&mut self.output))
    }

    fn file_of(&mut self, partition: Partition, columns: usize) -> Result<&mut OpenFile> {
        self.rows += 1;
        if !self.open.contains_key(&partition) {
            let most_open = self.limits.memory / 2 / (FILE_OVERHEAD + columns * COLUMN_OVERHEAD);
            if self.open.len() >= most_open.max(2) {
                self.close_first_by(|file| file.last_row)?;
            }
            let writer =
                ParquetWriter::new(self.layout.parquet_schema.clone(), self.layout.parquet_properties.clone())?;
            // A partition's values are users' text, so they stay out of the path. The day keeps a folder small.
            let today = jiff::Timestamp::now().strftime("%F");
            let location = format!("{}/{today}/{}.parquet", self.layout.data_folder, unique_name());
            self.open.insert(partition.clone(), OpenFile { location, writer, last_row: 0 });
        }
        let file = self.open.get_mut(&partition).expect("it was just opened");
        file.last_row = self.rows;
        Ok(file)
    }

    fn keep_limits(&mut self) -> Result<()> {
        self.unchecked_bytes = 0;
        let Limits { memory, roll_size } = self.limits;
        for file in self.open.values_mut() {
            if file.writer.loose_bytes() >= ROW_GROUP_BYTES.min(roll_size / 2).min(memory / 8) {
                file.writer.pack()?;
            }
        }
        let full: Vec<_> = self.open.extract_if(.., |_, file| file.writer.packed_bytes() >= roll_size).collect();
        for (partition, file) in full {
            self.close(partition, file)?;
        }
        for file in self.open.values_mut().filter(|file| file.writer.held_bytes() >= PART_BYTES) {
            self.output.parts.push(Part { location: file.location.clone(), chunks: file.writer.take_packed() });
        }
        while self.open.values().map(OpenFile::memory).sum::<usize>() > memory {
            self.free_memory()?;
        }
        Ok(())
    }

    /// Packing makes a smaller row group, and closing a smaller file. So closing comes last.
    fn free_memory(&mut self) -> Result<()> {
        let loose: usize = self.open.values().map(|file| file.writer.loose_bytes()).sum();
        match self.open.values_mut().max_by_key(|file| file.writer.loose_bytes()) {
            Some(file) if loose > self.limits.memory / 8 => file.writer.pack(),
            _ => self.close_first_by(|file| std::cmp::Reverse(file.memory())),
        }
    }

    fn close_first_by<K: Ord>(&mut self, key: impl Fn(&OpenFile) -> K) -> Result<()> {
        let first = self.open.iter().min_by_key(|(_, file)| key(file)).map(|(partition, _)| partition.clone());
        match first.and_then(|partition| self.open.remove_entry(&partition)) {
            Some((partition, file)) => self.close(partition, file),
            None => Ok(()),
        }
    }

    fn close(&mut self, partition: Partition, file: OpenFile) -> Result<()> {
        let FinishedFile { chunks, size, metadata } = file.writer.finish()?;
        let file = DataFile::new(file.location, partition, size, &metadata);
        self.output.closed.push(ClosedFile { file, rest: chunks });
        Ok(())
    }
}
