//! What we read of a table's `metadata.json`.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{Error, ErrorKind, Result};

pub(super) const FORMAT_VERSION: u32 = 2;
pub(super) const MAIN: &str = "main";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Metadata {
    pub format_version: u32,
    pub table_uuid: String,
    pub location: String,
    pub last_sequence_number: i64,
    pub last_updated_ms: i64,
    pub last_column_id: i32,
    pub current_schema_id: i32,
    /// They stay JSON, so that a new schema keeps all that we do not know of the old one.
    pub schemas: Vec<Value>,
    pub default_spec_id: i32,
    pub partition_specs: Vec<Spec>,
    #[serde(deserialize_with = "null_as_empty")]
    pub properties: BTreeMap<String, String>,
    pub current_snapshot_id: Option<i64>,
    #[serde(deserialize_with = "null_as_empty")]
    pub snapshots: Vec<Snapshot>,
    #[serde(deserialize_with = "null_as_empty")]
    pub refs: BTreeMap<String, Reference>,
    #[serde(deserialize_with = "null_as_empty")]
    pub statistics: Vec<StatisticsFile>,
    #[serde(deserialize_with = "null_as_empty")]
    pub partition_statistics: Vec<StatisticsFile>,
    /// Without a catalog: the number of the file, and all of its text.
    #[serde(skip)]
    pub version: u64,
    #[serde(skip)]
    pub text: Bytes,
}

fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Spec {
    pub spec_id: i32,
    pub fields: Vec<SpecField>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct SpecField {
    pub source_id: i32,
    pub field_id: i32,
    pub name: String,
    pub transform: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Snapshot {
    pub snapshot_id: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_snapshot_id: Option<i64>,
    pub sequence_number: i64,
    pub timestamp_ms: i64,
    pub manifest_list: String,
    pub schema_id: Option<i32>,
    #[serde(deserialize_with = "null_as_empty")]
    pub summary: Summary,
}

/// The numbers are text, as the specification has them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Summary {
    pub operation: String,
    /// What the properties of the job that made the snapshot begin with. None for another writer's.
    #[serde(rename = "shardmux.job", skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_deserializing)]
    pub added_data_files: String,
    #[serde(skip_deserializing)]
    pub added_records: String,
    #[serde(skip_deserializing)]
    pub added_files_size: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_data_files: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_records: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_files_size: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_delete_files: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_position_deletes: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_equality_deletes: Option<String>,
}

/// A branch or a tag.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Reference {
    pub snapshot_id: i64,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_snapshots_to_keep: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_snapshot_age_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_ref_age_ms: Option<i64>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct StatisticsFile {
    pub snapshot_id: i64,
}

/// It has the kind of an outage, since the job can go on once someone has repaired the table.
pub(super) fn damaged(what: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Store, format_args!("the table's {what} is unreadable: {cause}"))
}

/// For a table that is sound, and that we cannot write.
pub(super) fn unsupported(problem: impl std::fmt::Display) -> Error {
    Error::setting("sink", problem)
}

impl Metadata {
    pub fn parse(text: Bytes, version: u64) -> Result<Self> {
        let parsed: Self = serde_json::from_slice(&text).map_err(|cause| damaged("metadata", cause))?;
        Ok(Self { version, text, ..parsed })
    }

    pub fn require_our_format(&self) -> Result<()> {
        if self.format_version != FORMAT_VERSION {
            let found = self.format_version;
            return Err(unsupported(format_args!("the table has format version {found}, and shardmux writes only 2")));
        }
        if self.properties.contains_key("encryption.key-id") {
            return Err(unsupported("the table is encrypted (encryption.key-id), and shardmux cannot encrypt files"));
        }
        Ok(())
    }

    pub fn schema(&self) -> Result<&Value> {
        let current = self
            .schemas
            .iter()
            .find(|schema| schema["schema-id"].as_i64().unwrap_or(0) == i64::from(self.current_schema_id));
        current.ok_or_else(|| damaged("metadata", "its current schema is missing"))
    }

    pub fn spec(&self) -> Result<&Spec> {
        let default = self.partition_specs.iter().find(|spec| spec.spec_id == self.default_spec_id);
        default.ok_or_else(|| damaged("metadata", "its default partition spec is missing"))
    }

    /// The id of the current snapshot. Some writers have -1 for none.
    pub fn head_id(&self) -> Option<i64> {
        self.refs.get(MAIN).map(|main| main.snapshot_id).or(self.current_snapshot_id).filter(|id| *id != -1)
    }

    pub fn snapshot(&self, id: i64) -> Option<&Snapshot> {
        self.snapshots.iter().rev().find(|snapshot| snapshot.snapshot_id == id)
    }

    pub fn head(&self) -> Result<Option<&Snapshot>> {
        let missing = || damaged("metadata", "its current snapshot is missing");
        self.head_id().map(|id| self.snapshot(id).ok_or_else(missing)).transpose()
    }

    /// The snapshot `id` and its ancestors, newest first, as far as none has expired.
    pub fn lineage(&self, id: Option<i64>) -> impl Iterator<Item = &Snapshot> {
        let by_id: HashMap<_, _> = self.snapshots.iter().map(|snapshot| (snapshot.snapshot_id, snapshot)).collect();
        let first = id.and_then(|id| by_id.get(&id).copied());
        std::iter::successors(first, move |child| by_id.get(&child.parent_snapshot_id?).copied())
            .take(self.snapshots.len())
    }

    /// The main branch at another snapshot, with its own settings for expiry.
    pub fn main_moved_to(&self, snapshot_id: i64) -> Reference {
        Reference { snapshot_id, kind: "branch".into(), ..self.refs.get(MAIN).cloned().unwrap_or_default() }
    }

    pub fn data_folder(&self) -> String {
        self.folder("write.data.path", "data")
    }

    pub fn metadata_folder(&self) -> String {
        self.folder("write.metadata.path", "metadata")
    }

    fn folder(&self, property: &str, usual: &str) -> String {
        match self.properties.get(property) {
            Some(folder) => folder.trim_end_matches('/').into(),
            None => format!("{}/{usual}", self.location.trim_end_matches('/')),
        }
    }

    pub fn number_property(&self, name: &str) -> Option<i64> {
        self.properties.get(name)?.trim().parse().ok()
    }
}
