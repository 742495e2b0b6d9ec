//! Parquet files. Rows wait in plain columns, and become a row group at 4 MiB, or sooner if memory is short.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic;
use parquet::errors::Result;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::Type;

use super::body::{Body, Size};
use super::settings::{Compression, OWN_COLUMNS};
use super::times::time_of;
use crate::RawRecord;
use crate::codec::event_time::TimeReader;
use crate::codec::lines::RecordWriter;
use crate::sink::SinkContext;
use crate::sink::files::{FileStore, StoredFile};
use crate::sinks::blocks::HUGE_RECORD;
use crate::sinks::columns::{Column, ColumnType, Field, FieldReader, Misfit, MisfitCounter, TableType, Value};
use crate::sinks::parquet::{ParquetWriter, VALUES_AT_ONCE, field};

pub(super) const ROW_GROUP_BYTES: usize = 4 << 20;
const LARGEST_FOOTER: u64 = 32 << 20;

/// The types of [`OWN_COLUMNS`], but for the last, which holds bytes.
const OWN_TYPES: [ColumnType; DATA_COLUMN] = [
    ColumnType::String,
    ColumnType::String,
    ColumnType::String,
    ColumnType::Int64,
    ColumnType::String,
    ColumnType::Timestamp,
];
const DATA_COLUMN: usize = 6;

struct TypedColumn {
    name: String,
    kind: ColumnType,
}

/// What all files of one archive share.
pub(super) struct Table {
    schema: Arc<Type>,
    properties: Arc<WriterProperties>,
    columns: Vec<TypedColumn>,
    reader: FieldReader,
    times: TimeReader,
    table_streams: BTreeSet<String>,
    misfits: MisfitCounter,
}

impl Table {
    pub fn new(columns: &[Column], compression: Compression, job: &SinkContext<'_>) -> anyhow::Result<Arc<Self>> {
        let reader = FieldReader::new(columns.iter().map(|column| column.source.clone()).collect());
        let typed = |column: &Column| TypedColumn {
            name: column.name.clone(),
            kind: column.kind.clone().unwrap_or(ColumnType::String),
        };
        let columns: Vec<_> = columns.iter().map(typed).collect();
        let fields = OWN_COLUMNS.iter().zip(&OWN_TYPES).map(|(name, kind)| field(name, kind));
        let fields = fields.chain([field(OWN_COLUMNS[DATA_COLUMN], &ColumnType::Table(TableType::Binary))]);
        let fields = fields.chain(columns.iter().map(|column| field(&column.name, &column.kind)));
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
            columns,
            reader,
            times: job.watermarks.time_reader()?,
            table_streams: job.dynamodb_streams(),
            misfits: MisfitCounter::new(job),
        }))
    }

    /// Adds the record's typed values to `writer`, and gives how many are null.
    fn push_typed(&self, record: RawRecord<'_>, writer: &mut ParquetWriter) -> u64 {
        if self.columns.is_empty() {
            return 0;
        }
        self.reader.read(record, self.table_streams.contains(record.shard().stream()), |row| {
            let mut nulls = 0;
            for (index, (TypedColumn { name, kind }, field)) in self.columns.iter().zip(&row.fields).enumerate() {
                let value = self.misfits.judge(name, self.value_of(field, kind), "it is null").unwrap_or(Value::Null);
                nulls += u64::from(value == Value::Null);
                writer.push(DATA_COLUMN + 1 + index, &value);
            }
            nulls
        })
    }

    fn value_of<'a>(&self, field: &'a Field<'_>, kind: &ColumnType) -> Result<Value<'a>, Misfit> {
        // The column `data` has the value all the same.
        match field {
            Field::Json(json) if json.len() > HUGE_RECORD => Err(Misfit("is larger than 16 MiB")),
            Field::Data(data) if data.len() > HUGE_RECORD => Err(Misfit("is larger than 16 MiB")),
            _ => Value::read(field, kind, &self.times),
        }
    }
}

/// The types of the `sink.columns` in a file of 0.2.0. There are none where its footer cannot be read.
pub(super) async fn read_column_types(
    file_store: &FileStore,
    file: &StoredFile,
) -> crate::Result<BTreeMap<String, String>> {
    // A file ends in its footer, the footer's length, and `PAR1`.
    let footer_end = file.size.saturating_sub(8);
    let tail = file_store.read(&file.path, footer_end..file.size.max(1)).await?.unwrap_or_default();
    let length = tail.first_chunk().map_or(0, |length| u64::from(u32::from_le_bytes(*length)));
    if !(1..=footer_end.min(LARGEST_FOOTER)).contains(&length) {
        return Ok(BTreeMap::new());
    }
    let footer = file_store.read(&file.path, footer_end - length..footer_end).await?.unwrap_or_default();
    let Ok(schema) = ParquetMetaDataReader::decode_schema(&footer) else { return Ok(BTreeMap::new()) };
    let mut types = BTreeMap::new();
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

pub(super) struct ParquetFile {
    table: Arc<Table>,
    writer: ParquetWriter,
}

impl ParquetFile {
    pub fn new(table: Arc<Table>) -> Result<Self> {
        Ok(Self { writer: ParquetWriter::new(table.schema.clone(), table.properties.clone())?, table })
    }
}

impl Body for ParquetFile {
    fn add(&mut self, record: RawRecord<'_>, _json: &RecordWriter) -> anyhow::Result<u64> {
        let is_huge = record.data().len() > HUGE_RECORD;
        if is_huge {
            self.pack()?;
            self.writer.push_huge(DATA_COLUMN, record.data())?;
        } else {
            self.writer.push(DATA_COLUMN, &Value::Bytes(record.data().into()));
        }
        let own = [
            Value::Text(record.shard().stream().into()),
            Value::Text(record.shard().id().into()),
            Value::Text(record.sequence().into()),
            Value::Whole(record.subsequence().into()),
            record.key().map_or(Value::Null, |key| Value::Text(key.into())),
            Value::Whole(time_of(record)),
        ];
        for (column, value) in own.iter().enumerate() {
            self.writer.push(column, value);
        }
        let nulls = self.table.push_typed(record, &mut self.writer);
        if is_huge || self.writer.loose_bytes() >= ROW_GROUP_BYTES {
            self.pack()?;
        }
        Ok(nulls)
    }

    fn size(&self) -> Size {
        Size {
            packed: self.writer.packed_bytes() + self.writer.footer_bytes(),
            loose: self.writer.loose_bytes(),
            loose_memory: self.writer.loose_memory(),
        }
    }

    fn pack(&mut self) -> anyhow::Result<()> {
        Ok(self.writer.pack()?)
    }

    /// `stamp` goes into the footer, behind all that comes from records.
    fn finish(mut self: Box<Self>, stamp: &str) -> anyhow::Result<Vec<Bytes>> {
        self.writer.add_note("shardmux", stamp);
        Ok(self.writer.finish()?.chunks)
    }
}
