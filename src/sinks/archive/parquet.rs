//! Parquet files. Rows wait in plain columns, and become a row group at 4 MiB, or sooner if memory is short.

use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{self, LogicalType, Repetition, TimeUnit};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::metadata::{KeyValue, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

use super::blocks::Blocks;
use super::body::{Body, HUGE_RECORD, Size};
use super::columns::{Cell, Column, ColumnType, OWN_COLUMNS, Types};
use super::parquet_huge::{Chunk, encode_chunk};
use super::settings::Compression;
use super::times::time_of;
use crate::RawRecord;
use crate::codec::event_time::TimeReader;
use crate::codec::lines::RecordWriter;
use crate::sink::files::{FileStore, StoredFile};

pub(super) const ROW_GROUP_BYTES: usize = 4 << 20;
/// About what the writer keeps of each column of each row group, for the footer.
const METADATA_BYTES: usize = 1 << 10;
const LARGEST_FOOTER: u64 = 32 << 20;
/// A value's level, and its number or its end.
const CELL_BYTES: usize = 10;
/// A page is cut only between two calls of the writer, which each take at most so many values.
const VALUES_AT_ONCE: usize = 128;

/// The types of [`OWN_COLUMNS`]. None stands for bytes.
const OWN_TYPES: [Option<ColumnType>; 7] = [
    Some(ColumnType::String),
    Some(ColumnType::String),
    Some(ColumnType::String),
    Some(ColumnType::Int64),
    Some(ColumnType::String),
    Some(ColumnType::Timestamp),
    None,
];

/// What all files of one archive share.
pub(super) struct Table {
    schema: Arc<Type>,
    properties: Arc<WriterProperties>,
    columns: Vec<Column>,
    times: TimeReader,
}

impl Table {
    pub fn new(columns: &[Column], compression: Compression, times: TimeReader) -> Result<Arc<Self>> {
        let typed = columns.iter().map(|column| (column.name.as_str(), Some(column.kind)));
        let fields = OWN_COLUMNS.into_iter().zip(OWN_TYPES).chain(typed).map(|(name, kind)| field(name, kind));
        let schema = Type::group_type_builder("record").with_fields(fields.collect::<Result<_>>()?).build()?;
        let properties = WriterProperties::builder()
            .set_compression(match compression {
                Compression::Zstd => {
                    basic::Compression::ZSTD(basic::ZstdLevel::try_new(zstd::DEFAULT_COMPRESSION_LEVEL)?)
                }
                Compression::Gzip => basic::Compression::GZIP(basic::GzipLevel::default()),
                Compression::None => basic::Compression::UNCOMPRESSED,
            })
            .set_write_batch_size(VALUES_AT_ONCE)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_column_statistics_enabled("data".into(), EnabledStatistics::None)
            .set_column_dictionary_enabled("data".into(), false)
            .set_column_dictionary_enabled("sequence".into(), false);
        Ok(Arc::new(Self {
            schema: schema.into(),
            properties: properties.build().into(),
            columns: columns.into(),
            times,
        }))
    }
}

fn field(name: &str, kind: Option<ColumnType>) -> Result<Arc<Type>> {
    let (physical, logical) = match kind {
        None => (basic::Type::BYTE_ARRAY, None),
        Some(ColumnType::String) => (basic::Type::BYTE_ARRAY, Some(LogicalType::String)),
        Some(ColumnType::Int64) => (basic::Type::INT64, None),
        Some(ColumnType::Double) => (basic::Type::DOUBLE, None),
        Some(ColumnType::Boolean) => (basic::Type::BOOLEAN, None),
        Some(ColumnType::Timestamp) => (basic::Type::INT64, Some(LogicalType::timestamp(true, TimeUnit::MILLIS))),
    };
    let field = Type::primitive_type_builder(name, physical).with_repetition(Repetition::OPTIONAL);
    field.with_logical_type(logical).build().map(Arc::new)
}

/// The types of a stored file's `sink.columns`. There are none where its footer cannot be read.
pub(super) async fn read_column_types(file_store: &FileStore, file: &StoredFile) -> crate::util::Result<Types> {
    // A file ends in its footer, the footer's length, and `PAR1`.
    let footer_end = file.size.saturating_sub(8);
    let tail = file_store.read(&file.path, footer_end..file.size.max(1)).await?.unwrap_or_default();
    let length = tail.first_chunk().map_or(0, |length| u64::from(u32::from_le_bytes(*length)));
    if !(1..=footer_end.min(LARGEST_FOOTER)).contains(&length) {
        return Ok(Types::new());
    }
    let footer = file_store.read(&file.path, footer_end - length..footer_end).await?.unwrap_or_default();
    let Ok(schema) = ParquetMetaDataReader::decode_schema(&footer) else { return Ok(Types::new()) };
    let mut types = Types::new();
    for column in schema.columns().iter().filter(|column| !OWN_COLUMNS.contains(&column.name())) {
        let kind = match column.physical_type() {
            basic::Type::INT64 if column.logical_type_ref().is_some() => ColumnType::Timestamp,
            basic::Type::INT64 => ColumnType::Int64,
            basic::Type::DOUBLE => ColumnType::Double,
            basic::Type::BOOLEAN => ColumnType::Boolean,
            _ => ColumnType::String,
        };
        types.insert(column.name().to_lowercase(), kind.to_string());
    }
    Ok(types)
}

/// One column of the rows that wait. Beside `levels` it uses only the fields of its type.
#[derive(Default)]
struct Cells {
    /// 1 for a value, and 0 for a null.
    levels: Vec<i16>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// Stands for all of these in a row group of one huge record.
    encoded: Option<Chunk>,
    wholes: Vec<i64>,
    doubles: Vec<f64>,
    booleans: Vec<bool>,
}

impl Cells {
    fn push(&mut self, cell: Option<Cell<'_>>) {
        self.levels.push(cell.is_some().into());
        match cell {
            None => {}
            Some(Cell::Bytes(bytes)) => self.push_bytes(bytes),
            Some(Cell::Text(text)) => self.push_bytes(text.as_bytes()),
            Some(Cell::Whole(number)) => self.wholes.push(number),
            Some(Cell::Double(number)) => self.doubles.push(number),
            Some(Cell::Boolean(flag)) => self.booleans.push(flag),
        }
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len());
    }

    fn write(self, column: &mut SerializedColumnWriter<'_>, physical: basic::Type) -> Result<usize> {
        let levels = Some(&self.levels[..]);
        match physical {
            basic::Type::INT64 => column.typed::<Int64Type>().write_batch(&self.wholes, levels, None),
            basic::Type::DOUBLE => column.typed::<DoubleType>().write_batch(&self.doubles, levels, None),
            basic::Type::BOOLEAN => column.typed::<BoolType>().write_batch(&self.booleans, levels, None),
            _ => {
                let mut rest = Bytes::from(self.bytes);
                let mut start = 0;
                let value = |end: &usize| ByteArray::from(rest.split_to(end - std::mem::replace(&mut start, *end)));
                let values: Vec<_> = self.ends.iter().map(value).collect();
                column.typed::<ByteArrayType>().write_batch(&values, levels, None)
            }
        }
    }
}

pub(super) struct ParquetFile {
    table: Arc<Table>,
    writer: SerializedFileWriter<Blocks>,
    waiting: Vec<Cells>,
    loose_bytes: usize,
}

impl ParquetFile {
    pub fn new(table: Arc<Table>) -> Result<Self> {
        let writer = SerializedFileWriter::new(Blocks::default(), table.schema.clone(), table.properties.clone())?;
        let waiting = table.schema.get_fields().iter().map(|_| Cells::default()).collect();
        Ok(Self { table, writer, waiting, loose_bytes: 0 })
    }
}

impl Body for ParquetFile {
    fn add(&mut self, record: RawRecord<'_>, _json: &RecordWriter) -> anyhow::Result<u64> {
        let is_huge = record.data().len() > HUGE_RECORD;
        if is_huge {
            self.pack()?;
        }
        let own = [
            Some(Cell::Text(record.shard().stream().into())),
            Some(Cell::Text(record.shard().id().into())),
            Some(Cell::Text(record.sequence().into())),
            Some(Cell::Whole(record.subsequence().into())),
            record.key().map(|key| Cell::Text(key.into())),
            Some(Cell::Whole(time_of(record))),
            Some(Cell::Bytes(record.data())),
        ];
        let mut nulls = 0;
        let typed = self.table.columns.iter().map(|column| column.read(record.data(), &self.table.times));
        let cells = own.into_iter().chain(typed.inspect(|cell| nulls += u64::from(cell.is_none())));
        self.loose_bytes = 0;
        for (index, (cell, column)) in cells.zip(&mut self.waiting).enumerate() {
            match cell {
                Some(Cell::Bytes(data)) if is_huge => {
                    column.encoded = Some(encode_chunk(self.writer.schema_descr().column(index), data)?);
                }
                cell => column.push(cell),
            }
            self.loose_bytes += column.bytes.len() + column.levels.len() * CELL_BYTES;
        }
        if is_huge || self.loose_bytes >= ROW_GROUP_BYTES {
            self.pack()?;
        }
        Ok(nulls)
    }

    fn size(&self) -> Size {
        let metadata = self.writer.flushed_row_groups().len() * self.waiting.len() * METADATA_BYTES;
        let of_column =
            |cells: &Cells| size_of::<Cells>() + cells.bytes.capacity() + cells.levels.capacity() * CELL_BYTES;
        Size {
            packed: self.writer.bytes_written() + metadata,
            loose: self.loose_bytes,
            loose_memory: self.waiting.iter().map(of_column).sum(),
        }
    }

    fn pack(&mut self) -> anyhow::Result<()> {
        if std::mem::take(&mut self.loose_bytes) == 0 {
            return Ok(());
        }
        let mut group = self.writer.next_row_group()?;
        for (cells, field) in self.waiting.iter_mut().zip(self.table.schema.get_fields()) {
            if let Some(Chunk { bytes, summary }) = cells.encoded.take() {
                group.append_column(&bytes, summary)?;
                continue;
            }
            let mut column = group.next_column()?.expect("the schema has a column for each of these");
            std::mem::take(cells).write(&mut column, field.get_physical_type())?;
            column.close()?;
        }
        group.close()?;
        Ok(())
    }

    /// `stamp` goes into the footer, behind all that comes from records.
    fn finish(mut self: Box<Self>, stamp: &str) -> anyhow::Result<Vec<Bytes>> {
        self.pack()?;
        self.writer.append_key_value_metadata(KeyValue::new("shardmux".into(), stamp.to_owned()));
        Ok(self.writer.into_inner()?.into_chunks())
    }
}
