//! How a record becomes a row, under one schema and partition spec of a table.

use std::collections::BTreeSet;
use std::sync::Arc;

use parquet::basic::{Compression, GzipLevel, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::{ColumnPath, Type, TypePtr};

use super::metadata::{Metadata, Spec, unsupported};
use super::partition::{Partition, PartitionField};
use super::schema::{RESCUED, SchemaField, writable_columns};
use crate::codec::event_time::TimeReader;
use crate::sinks::blocks::HUGE_RECORD;
use crate::sinks::columns::{Column, ColumnType, Field, FieldReader, Misfit, MisfitCounter, Source, TableType, Value};
use crate::sinks::parquet::{VALUES_AT_ONCE, has_forbidden_null};
use crate::{RawRecord, Result};

const BINARY: ColumnType = ColumnType::Table(TableType::Binary);
const OUTCOME: &str = "it is null, and the record is kept in _rescued";

/// What the job brings to every layout.
pub(super) struct RowRules {
    pub columns: Vec<Column>,
    pub times: TimeReader,
    pub dynamodb_streams: BTreeSet<String>,
    pub misfits: MisfitCounter,
}

pub(super) struct Layout {
    pub table_uuid: String,
    pub schema: serde_json::Value,
    pub spec: Spec,
    pub partition_fields: Vec<PartitionField>,
    pub parquet_schema: TypePtr,
    pub parquet_properties: Arc<WriterProperties>,
    pub data_folder: String,
    columns: Vec<SchemaField>,
    reader: FieldReader,
    rescued: usize,
    /// The columns that take the whole record, but for `_rescued`.
    whole_record: Vec<usize>,
    rules: Arc<RowRules>,
}

impl Layout {
    /// Refuses what we cannot write. `schema` is the table's, or one that it is about to get.
    pub fn new(metadata: &Metadata, schema: &serde_json::Value, rules: Arc<RowRules>) -> Result<Self> {
        let columns = writable_columns(schema, &rules.columns)?;
        let rescued = columns.iter().position(|column| column.name.eq_ignore_ascii_case(RESCUED));
        let rescued = rescued.filter(|index| columns[*index].kind == BINARY && columns[*index].parquet.is_optional());
        let rescued = rescued.ok_or_else(|| unsupported("the table's column _rescued must be binary and optional"))?;
        let mut sources: Vec<_> = columns.iter().map(|column| source_of(column, &columns, &rules.columns)).collect();
        sources[rescued] = Source::Data;
        for (column, source) in columns.iter().zip(&sources) {
            if !column.parquet.is_optional() && !always_fits(source, &column.kind) {
                let problem = format!("the table's column {:?} is required, but a record may lack it", column.name);
                return Err(unsupported(format_args!("{problem}; make it optional")));
            }
        }
        let takes_all = |index: &usize| *index != rescued && matches!(sources[*index], Source::Data);
        let spec = metadata.spec()?.clone();
        let fields = columns.iter().map(|column| column.parquet.clone()).collect();
        Ok(Self {
            table_uuid: metadata.table_uuid.clone(),
            schema: schema.clone(),
            partition_fields: spec
                .fields
                .iter()
                .map(|field| PartitionField::bind(field, &columns))
                .collect::<Result<_>>()?,
            spec,
            parquet_schema: Type::group_type_builder("table").with_fields(fields).build().map_err(unsupported)?.into(),
            parquet_properties: writer_properties(metadata, &columns, &sources).into(),
            data_folder: metadata.data_folder(),
            whole_record: (0..columns.len()).filter(takes_all).collect(),
            reader: FieldReader::new(sources),
            columns,
            rescued,
            rules,
        })
    }

    /// Lends `take` the record's partition, and a value for each column.
    pub fn with_row<R>(&self, record: RawRecord<'_>, take: impl FnOnce(Partition, &[Value<'_>]) -> R) -> R {
        let is_change = self.rules.dynamodb_streams.contains(record.shard().stream());
        self.reader.read(record, is_change, |row| {
            let mut values = Vec::with_capacity(self.columns.len());
            let mut has_misfit = false;
            for (index, (column, field)) in self.columns.iter().zip(&row.fields).enumerate() {
                let value = if index == self.rescued { Ok(Value::Null) } else { self.value_of(column, field) };
                values.push(self.rules.misfits.judge(&column.name, value, OUTCOME).unwrap_or_else(|| {
                    has_misfit = true;
                    // The only required column that can misfit is the event time.
                    if column.parquet.is_optional() { Value::Null } else { Value::Whole(record.arrival() * 1000) }
                }));
            }
            for field in &self.partition_fields {
                if let Some(index) = field.overlong_column(&values)
                    && self.columns[index].parquet.is_optional()
                {
                    self.rules.misfits.note(&self.columns[index].name, Misfit("is too long for a partition"), OUTCOME);
                    has_misfit = true;
                    values[index] = Value::Null;
                }
            }
            if has_misfit || (self.whole_record.is_empty() && !row.is_object()) {
                values[self.rescued] = Value::Bytes(record.data().into());
            }
            take(self.partition_fields.iter().map(|field| field.value_of(&values)).collect(), &values)
        })
    }

    fn value_of<'a>(&self, column: &SchemaField, field: &'a Field<'_>) -> Result<Value<'a>, Misfit> {
        // Only the whole record can be written without copies.
        let is_too_large = match field {
            Field::Json(json) => json.len() > HUGE_RECORD,
            Field::Data(data) => data.len() > HUGE_RECORD && column.kind != ColumnType::String && column.kind != BINARY,
            _ => false,
        };
        if is_too_large {
            return Err(Misfit("is larger than 16 MiB"));
        }
        let value = Value::read(field, &column.kind, &self.rules.times)?;
        if has_forbidden_null(&column.parquet, &value) {
            return Err(Misfit("lacks a part that the table requires"));
        }
        Ok(value)
    }
}

fn source_of(column: &SchemaField, all: &[SchemaField], entries: &[Column]) -> Source {
    let differs_only_in_case = |entry: &&Column| {
        entry.name.to_lowercase() == column.name.to_lowercase() && !all.iter().any(|other| other.name == entry.name)
    };
    let entry = entries.iter().find(|entry| entry.name == column.name);
    let entry = entry.or_else(|| entries.iter().find(differs_only_in_case));
    entry.map_or_else(|| Source::for_name(&column.name), |entry| entry.source.clone())
}

/// A value that does not fit must become null. So a column may be required only where that cannot happen.
fn always_fits(source: &Source, kind: &ColumnType) -> bool {
    match source {
        Source::Stream | Source::Shard | Source::Sequence => *kind == ColumnType::String,
        Source::Subsequence => matches!(kind, ColumnType::Int64 | ColumnType::Table(TableType::Int32)),
        Source::Time => matches!(kind, ColumnType::Table(TableType::Timestamp { .. })),
        Source::Data => *kind == BINARY,
        Source::Key | Source::Field(_) | Source::Pointer(_) => false,
    }
}

fn writer_properties(metadata: &Metadata, columns: &[SchemaField], sources: &[Source]) -> WriterProperties {
    let codec = metadata.properties.get("write.parquet.compression-codec").map(|codec| codec.to_lowercase());
    let compression = match codec.as_deref() {
        Some("gzip") => Compression::GZIP(GzipLevel::default()),
        Some("uncompressed") => Compression::UNCOMPRESSED,
        _ => Compression::ZSTD(ZstdLevel::default()),
    };
    let mut properties = WriterProperties::builder()
        .set_compression(compression)
        .set_write_batch_size(VALUES_AT_ONCE)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    for (column, source) in columns.iter().zip(sources) {
        let path = ColumnPath::new(vec![column.name.clone()]);
        if matches!(source, Source::Data | Source::Sequence) {
            properties = properties.set_column_dictionary_enabled(path.clone(), false);
        }
        // Bounds would copy the start of payloads into the metadata, and no query would gain from them.
        if matches!(source, Source::Data) {
            properties = properties.set_column_statistics_enabled(path, EnabledStatistics::None);
        }
    }
    properties.build()
}
