//! One Parquet file in memory. Rows are *loose* in plain columns as they are added, and are then *packed* as a row group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::Result;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::TypePtr;

use super::huge::{Chunk, encode_chunk};
use super::leaves::{Leaf, Levels, leaf_count, push};
use crate::sinks::blocks::Blocks;
use crate::sinks::columns::Value;

/// A page is cut only between two calls of the writer, which should each take at most so many values.
pub(crate) const VALUES_AT_ONCE: usize = 128;
/// About what the writer keeps of each column of each row group, for the footer.
const METADATA_BYTES: usize = 1 << 10;

pub(crate) struct ParquetWriter {
    schema: TypePtr,
    file: SerializedFileWriter<Blocks>,
    leaves: Vec<Leaf>,
    /// The leaves of each column.
    columns: Vec<Range<usize>>,
    /// They stand for their leaves in a row group of one huge record.
    huge_chunks: BTreeMap<usize, Chunk>,
}

pub(crate) struct FinishedFile {
    /// All that [`ParquetWriter::take_packed`] has not given.
    pub chunks: Vec<Bytes>,
    pub size: usize,
    pub metadata: ParquetMetaData,
}

impl ParquetWriter {
    pub fn new(schema: TypePtr, properties: Arc<WriterProperties>) -> Result<Self> {
        let mut leaves = Vec::new();
        let mut columns = Vec::new();
        for field in schema.get_fields() {
            let first = leaves.len();
            leaves.resize_with(first + leaf_count(field), Leaf::default);
            columns.push(first..leaves.len());
        }
        let file = SerializedFileWriter::new(Blocks::default(), schema.clone(), properties)?;
        Ok(Self { schema, file, leaves, columns, huge_chunks: BTreeMap::new() })
    }

    /// A row has one value for each column.
    pub fn push(&mut self, column: usize, value: &Value<'_>) {
        let leaves = &mut self.leaves[self.columns[column].clone()];
        push(leaves, &self.schema.get_fields()[column], value, Levels::default());
    }

    /// For a column of text or bytes, without a copy. The row must be packed alone.
    pub fn push_huge(&mut self, column: usize, value: &[u8]) -> Result<()> {
        let leaf = self.columns[column].start;
        self.huge_chunks.insert(leaf, encode_chunk(self.file.schema_descr().column(leaf), value)?);
        Ok(())
    }

    pub fn loose_bytes(&self) -> usize {
        self.leaves.iter().map(Leaf::used_bytes).sum()
    }

    /// What the buffers of the loose bytes take.
    pub fn loose_memory(&self) -> usize {
        self.leaves.iter().map(Leaf::memory).sum()
    }

    /// The size of the file so far.
    pub fn packed_bytes(&self) -> usize {
        self.file.bytes_written()
    }

    /// The packed bytes that are still in memory.
    pub fn held_bytes(&self) -> usize {
        self.file.inner().len()
    }

    pub fn footer_bytes(&self) -> usize {
        self.file.flushed_row_groups().len() * self.leaves.len() * METADATA_BYTES
    }

    pub fn pack(&mut self) -> Result<()> {
        if self.loose_bytes() == 0 && self.huge_chunks.is_empty() {
            return Ok(());
        }
        let descriptors = self.file.schema_descr().columns().to_vec();
        let mut group = self.file.next_row_group()?;
        for (index, (leaf, descriptor)) in self.leaves.iter_mut().zip(descriptors).enumerate() {
            if let Some(Chunk { bytes, summary }) = self.huge_chunks.remove(&index) {
                group.append_column(&bytes, summary)?;
                continue;
            }
            let mut column = group.next_column()?.expect("the schema has a column for each leaf");
            std::mem::take(leaf).write(&mut column, &descriptor)?;
            column.close()?;
        }
        group.close()?;
        Ok(())
    }

    /// Takes the start of the file out of memory, for a caller that streams it.
    pub fn take_packed(&mut self) -> Vec<Bytes> {
        self.file.inner_mut().take_full()
    }

    /// The note goes into the footer.
    pub fn add_note(&mut self, key: &str, text: &str) {
        self.file.append_key_value_metadata(KeyValue::new(key.into(), text.to_owned()));
    }

    pub fn finish(mut self) -> Result<FinishedFile> {
        self.pack()?;
        let metadata = self.file.finish()?;
        let chunks = std::mem::take(self.file.inner_mut()).into_chunks();
        Ok(FinishedFile { chunks, size: self.file.bytes_written(), metadata })
    }
}
