//! Manifest lists: the Avro file of each snapshot, which names its manifests. Ours also have the job's positions.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use apache_avro::types::Value as Avro;
use apache_avro::{Reader, Schema};
use bytes::Bytes;

use super::avro::{self, list_type, member, nullable, optional, present, record, record_type, required, whole};
use super::locations::unique_name;
use super::metadata::{FORMAT_VERSION, Snapshot, damaged};
use crate::{Error, Result};

/// What the name of each of our lists begins with. The snapshot's sequence number follows.
pub(super) const NAME_PREFIX: &str = "shardmux-list-";
const POSITIONS_KEY: &str = "shardmux.positions";

#[derive(Clone, Debug, Default)]
pub(super) struct ListedManifest {
    pub location: String,
    pub length: i64,
    pub spec_id: i32,
    /// 0 for data files, and 1 for delete files.
    pub content: i32,
    pub sequence_number: i64,
    pub min_sequence_number: i64,
    pub added_snapshot_id: i64,
    pub added_files: i32,
    pub existing_files: i32,
    pub deleted_files: i32,
    pub added_rows: i64,
    pub existing_rows: i64,
    pub deleted_rows: i64,
    pub partitions: Option<Vec<PartitionRange>>,
    pub key_metadata: Option<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub(super) struct PartitionRange {
    pub contains_null: bool,
    pub contains_nan: Option<bool>,
    pub lower: Option<Vec<u8>>,
    pub upper: Option<Vec<u8>>,
}

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let range = [
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ];
    let fields = [
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", list_type(508, record_type("r508", range))),
        optional(519, "key_metadata", "bytes"),
    ];
    Schema::parse(record_type("manifest_file", fields)).expect("the schema is valid")
});

fn unreadable(cause: impl std::fmt::Display) -> Error {
    damaged("manifest list", cause)
}

pub(super) fn new_name(sequence_number: i64) -> String {
    format!("{NAME_PREFIX}{sequence_number:012}-{}.avro", unique_name())
}

pub(super) fn sequence_number_in(name: &str) -> Option<i64> {
    name.split_once(NAME_PREFIX)?.1.split_once('-')?.0.parse().ok()
}

pub(super) fn write(
    snapshot: &Snapshot,
    manifests: &[ListedManifest],
    positions: &BTreeMap<String, String>,
) -> Result<Bytes> {
    let header = [
        ("snapshot-id", snapshot.snapshot_id.to_string()),
        ("parent-snapshot-id", snapshot.parent_snapshot_id.map_or("null".into(), |id| id.to_string())),
        ("sequence-number", snapshot.sequence_number.to_string()),
        ("format-version", FORMAT_VERSION.to_string()),
        (POSITIONS_KEY, serde_json::json!(positions).to_string()),
    ];
    let mut writer = avro::writer(&SCHEMA, &header).map_err(unreadable)?;
    for manifest in manifests {
        writer.append_value_ref(&manifest.to_avro()).map_err(unreadable)?;
    }
    Ok(writer.into_inner().map_err(unreadable)?.into())
}

pub(super) fn read_positions(content: &[u8]) -> Result<BTreeMap<String, String>> {
    let reader = Reader::new(content).map_err(unreadable)?;
    let positions = reader.user_metadata().get(POSITIONS_KEY).ok_or_else(|| unreadable("it has lost its positions"))?;
    serde_json::from_slice(positions).map_err(unreadable)
}

/// Takes any writer's list. They name some fields differently, so it goes by their ids.
pub(super) fn read(content: &[u8]) -> Result<Vec<ListedManifest>> {
    let reader = Reader::new(content).map_err(unreadable)?;
    let Schema::Record(schema) = reader.writer_schema() else { return Err(unreadable("it holds no records")) };
    let ids: Vec<_> = schema.fields.iter().map(|field| field.custom_attributes.get("field-id")?.as_i64()).collect();
    let mut manifests = Vec::new();
    for entry in reader {
        let Avro::Record(values) = entry.map_err(unreadable)? else { continue };
        let by_id = ids.iter().zip(&values).filter_map(|(id, (_, value))| Some(((*id)?, present(value)?))).collect();
        manifests.push(ListedManifest::from_avro(&by_id).ok_or_else(|| unreadable("an entry lacks a required field"))?);
    }
    Ok(manifests)
}

fn bytes_of(value: Option<&Avro>) -> Option<Vec<u8>> {
    match value? {
        Avro::Bytes(bytes) => Some(bytes.clone()),
        _ => None,
    }
}

impl ListedManifest {
    pub fn name(&self) -> &str {
        self.location.rsplit('/').next().unwrap_or_default()
    }

    /// A table that began in format 1 has entries without a content or sequence numbers.
    fn from_avro(fields: &BTreeMap<i64, &Avro>) -> Option<Self> {
        let long = |id| whole(fields.get(&id)?);
        let int = |id| i32::try_from(long(id)?).ok();
        let Avro::String(location) = fields.get(&500)? else { return None };
        let range = |range: &Avro| PartitionRange {
            contains_null: member(range, "contains_null") != Some(&Avro::Boolean(false)),
            contains_nan: member(range, "contains_nan").map(|flag| *flag == Avro::Boolean(true)),
            lower: bytes_of(member(range, "lower_bound")),
            upper: bytes_of(member(range, "upper_bound")),
        };
        Some(Self {
            location: location.clone(),
            length: long(501)?,
            spec_id: int(502)?,
            content: int(517).unwrap_or(0),
            sequence_number: long(515).unwrap_or(0),
            min_sequence_number: long(516).unwrap_or(0),
            added_snapshot_id: long(503)?,
            added_files: int(504)?,
            existing_files: int(505)?,
            deleted_files: int(506)?,
            added_rows: long(512)?,
            existing_rows: long(513)?,
            deleted_rows: long(514)?,
            partitions: match fields.get(&507) {
                Some(Avro::Array(ranges)) => Some(ranges.iter().map(range).collect()),
                _ => None,
            },
            key_metadata: bytes_of(fields.get(&519).copied()),
        })
    }

    fn to_avro(&self) -> Avro {
        let range = |range: &PartitionRange| {
            record([
                ("contains_null", Avro::Boolean(range.contains_null)),
                ("contains_nan", nullable(range.contains_nan.map(Avro::Boolean))),
                ("lower_bound", nullable(range.lower.clone().map(Avro::Bytes))),
                ("upper_bound", nullable(range.upper.clone().map(Avro::Bytes))),
            ])
        };
        record([
            ("manifest_path", Avro::String(self.location.clone())),
            ("manifest_length", Avro::Long(self.length)),
            ("partition_spec_id", Avro::Int(self.spec_id)),
            ("content", Avro::Int(self.content)),
            ("sequence_number", Avro::Long(self.sequence_number)),
            ("min_sequence_number", Avro::Long(self.min_sequence_number)),
            ("added_snapshot_id", Avro::Long(self.added_snapshot_id)),
            ("added_files_count", Avro::Int(self.added_files)),
            ("existing_files_count", Avro::Int(self.existing_files)),
            ("deleted_files_count", Avro::Int(self.deleted_files)),
            ("added_rows_count", Avro::Long(self.added_rows)),
            ("existing_rows_count", Avro::Long(self.existing_rows)),
            ("deleted_rows_count", Avro::Long(self.deleted_rows)),
            (
                "partitions",
                nullable(self.partitions.as_ref().map(|ranges| Avro::Array(ranges.iter().map(range).collect()))),
            ),
            ("key_metadata", nullable(self.key_metadata.clone().map(Avro::Bytes))),
        ])
    }
}
