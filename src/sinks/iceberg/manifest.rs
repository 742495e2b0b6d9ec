//! Manifests: the Avro files that list data files.

use apache_avro::types::Value as Avro;
use apache_avro::{AvroResult, Reader, Schema, Writer};
use bytes::Bytes;

use super::avro::{self, list_type, map_type, member, nullable, optional, record, record_type, required, whole};
use super::data_file::{ColumnMetrics, DataFile};
use super::datum::Datum;
use super::layout::Layout;
use super::locations::unique_name;
use super::manifest_list::{ListedManifest, PartitionRange};
use super::metadata::{FORMAT_VERSION, damaged};
use crate::Result;
use crate::util::digest;

/// What the name of each of our manifests begins with.
pub(super) const NAME_PREFIX: &str = "shardmux-manifest-";
const EXISTING: i32 = 0;
const ADDED: i32 = 1;

/// How the manifests of one layout are written.
pub(super) struct ManifestFormat {
    schema: Schema,
    partition_schema: Schema,
    partition_names: Vec<String>,
    header: Vec<(&'static str, String)>,
    spec_id: i32,
    /// Has a digest of the Avro schema, so that a name tells whether the entries can be copied as they are.
    name_prefix: String,
}

/// A manifest that has no name and no sequence number yet, since each try of a commit has its own.
pub(super) struct NewManifest {
    pub content: Bytes,
    pub listed: ListedManifest,
}

/// Avro takes only letters, digits and `_`. Readers go by the field's id.
fn avro_name(name: &str, id: i32) -> String {
    let is_valid = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    if is_valid { name.into() } else { format!("field_{id}") }
}

fn entry_type(partition: serde_json::Value) -> serde_json::Value {
    let file = [
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", partition),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
        optional(108, "column_sizes", map_type(117, "long")),
        optional(109, "value_counts", map_type(119, "long")),
        optional(110, "null_value_counts", map_type(121, "long")),
        optional(125, "lower_bounds", map_type(126, "bytes")),
        optional(128, "upper_bounds", map_type(129, "bytes")),
        optional(132, "split_offsets", list_type(133, "long")),
    ];
    let entry = [
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", record_type("r2", file)),
    ];
    record_type("manifest_entry", entry)
}

/// Without a sequence number, an entry takes that of the commit.
fn entry(status: i32, snapshot_id: i64, sequence_number: Option<i64>, file: Avro) -> Avro {
    record([
        ("status", Avro::Int(status)),
        ("snapshot_id", nullable(Some(Avro::Long(snapshot_id)))),
        ("sequence_number", nullable(sequence_number.map(Avro::Long))),
        ("file_sequence_number", nullable(sequence_number.map(Avro::Long))),
        ("data_file", file),
    ])
}

fn unreadable(cause: impl std::fmt::Display) -> crate::Error {
    damaged("manifest", cause)
}

impl ManifestFormat {
    pub fn new(layout: &Layout) -> Result<Self> {
        let fields = &layout.partition_fields;
        let names: Vec<_> = fields.iter().map(|field| avro_name(&field.name, field.id)).collect();
        let types = fields.iter().zip(&names).map(|(field, name)| optional(field.id, name, field.avro_type.clone()));
        let partition = record_type("r102", types);
        let entry = entry_type(partition.clone());
        let header = vec![
            ("schema", layout.schema.to_string()),
            ("schema-id", layout.schema["schema-id"].as_i64().unwrap_or(0).to_string()),
            ("partition-spec", serde_json::json!(layout.spec.fields).to_string()),
            ("partition-spec-id", layout.spec.spec_id.to_string()),
            ("format-version", FORMAT_VERSION.to_string()),
            ("content", "data".into()),
        ];
        Ok(Self {
            schema: Schema::parse(entry.clone()).map_err(unreadable)?,
            partition_schema: Schema::parse(partition).map_err(unreadable)?,
            partition_names: names,
            header,
            spec_id: layout.spec.spec_id,
            name_prefix: format!("{NAME_PREFIX}{}-", &digest(&entry.to_string())[..8]),
        })
    }

    pub fn new_name(&self) -> String {
        format!("{}{}.avro", self.name_prefix, unique_name())
    }

    /// Another writer's manifest may have fields that we would drop, so that writer must merge it.
    pub fn can_merge(&self, manifest: &ListedManifest) -> bool {
        manifest.spec_id == self.spec_id && manifest.name().starts_with(&self.name_prefix)
    }

    pub fn write_added(&self, files: &[DataFile], snapshot_id: i64) -> Result<NewManifest> {
        let mut builder = self.builder(snapshot_id)?;
        for file in files {
            builder.add(&entry(ADDED, snapshot_id, None, self.file_value(file).map_err(unreadable)?))?;
            builder.listed.added_files += 1;
            builder.listed.added_rows += file.records;
        }
        builder.finish()
    }

    /// One manifest with the entries of all `sources`. Each keeps the snapshot and the sequence number that added it.
    pub async fn write_merged(&self, sources: &[(ListedManifest, Bytes)], snapshot_id: i64) -> Result<NewManifest> {
        let mut builder = self.builder(snapshot_id)?;
        for (source, content) in sources {
            for old in Reader::new(&content[..]).map_err(unreadable)? {
                let old = old.map_err(unreadable)?;
                let number = |name| member(&old, name).and_then(whole);
                let sequence_number = number("sequence_number").unwrap_or(source.sequence_number);
                let added_by = number("snapshot_id").unwrap_or(source.added_snapshot_id);
                let file = member(&old, "data_file").ok_or_else(|| unreadable("an entry has no file"))?;
                builder.listed.existing_files += 1;
                builder.listed.existing_rows += member(file, "record_count").and_then(whole).unwrap_or(0);
                builder.listed.min_sequence_number = builder.listed.min_sequence_number.min(sequence_number);
                builder.add(&entry(EXISTING, added_by, Some(sequence_number), file.clone()))?;
                // A large merge takes seconds, and heartbeats share the thread.
                tokio::task::coop::consume_budget().await;
            }
        }
        builder.finish()
    }

    fn builder(&self, snapshot_id: i64) -> Result<ManifestBuilder<'_>> {
        Ok(ManifestBuilder {
            writer: avro::writer(&self.schema, &self.header).map_err(unreadable)?,
            values: self.partition_names.iter().map(|_| SeenValues::default()).collect(),
            listed: ListedManifest {
                spec_id: self.spec_id,
                added_snapshot_id: snapshot_id,
                min_sequence_number: i64::MAX,
                ..ListedManifest::default()
            },
        })
    }

    fn file_value(&self, file: &DataFile) -> AvroResult<Avro> {
        let values = file.partition.iter().map(|value| value.as_ref().map_or(Ok(Avro::Null), Datum::to_avro));
        let values = values.collect::<AvroResult<Vec<_>>>()?;
        let partition = record(self.partition_names.iter().map(String::as_str).zip(values));
        let by_column = |value_of: fn(&ColumnMetrics) -> Option<Avro>| {
            let pair =
                |column: &ColumnMetrics| Some(record([("key", Avro::Int(column.id)), ("value", value_of(column)?)]));
            nullable(Some(Avro::Array(file.columns.iter().filter_map(pair).collect())))
        };
        Ok(record([
            ("content", Avro::Int(0)),
            ("file_path", Avro::String(file.location.clone())),
            ("file_format", Avro::String("PARQUET".into())),
            ("partition", partition.resolve(&self.partition_schema)?),
            ("record_count", Avro::Long(file.records)),
            ("file_size_in_bytes", Avro::Long(file.bytes)),
            ("column_sizes", by_column(|column| Some(Avro::Long(column.bytes)))),
            ("value_counts", by_column(|column| Some(Avro::Long(column.values)))),
            ("null_value_counts", by_column(|column| column.nulls.map(Avro::Long))),
            ("lower_bounds", by_column(|column| Some(Avro::Bytes(column.bounds.as_ref()?.lower.clone())))),
            ("upper_bounds", by_column(|column| Some(Avro::Bytes(column.bounds.as_ref()?.upper.clone())))),
            (
                "split_offsets",
                nullable(Some(Avro::Array(file.split_offsets.iter().copied().map(Avro::Long).collect()))),
            ),
        ]))
    }
}

/// Of one partition field, in one manifest.
#[derive(Default)]
struct SeenValues {
    has_null: bool,
    lowest: Option<Datum>,
    highest: Option<Datum>,
}

struct ManifestBuilder<'a> {
    writer: Writer<'a, Vec<u8>>,
    values: Vec<SeenValues>,
    listed: ListedManifest,
}

impl ManifestBuilder<'_> {
    fn add(&mut self, entry: &Avro) -> Result<()> {
        if let Some(Avro::Record(fields)) = member(entry, "data_file").and_then(|file| member(file, "partition")) {
            for (seen, (_, value)) in self.values.iter_mut().zip(fields) {
                let value = Datum::from_avro(value);
                seen.has_null |= value.is_none();
                seen.lowest = seen.lowest.take().into_iter().chain(value.clone()).min();
                seen.highest = seen.highest.take().max(value);
            }
        }
        self.writer.append_value_ref(entry).map(drop).map_err(unreadable)
    }

    fn finish(self) -> Result<NewManifest> {
        let content = Bytes::from(self.writer.into_inner().map_err(unreadable)?);
        let range = |seen: &SeenValues| PartitionRange {
            contains_null: seen.has_null,
            contains_nan: Some(false),
            lower: seen.lowest.as_ref().map(Datum::to_bytes),
            upper: seen.highest.as_ref().map(Datum::to_bytes),
        };
        let partitions = Some(self.values.iter().map(range).collect());
        Ok(NewManifest { listed: ListedManifest { length: content.len() as i64, partitions, ..self.listed }, content })
    }
}
