//! The metadata files of a table without a catalog: their names, and the text of the next one.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::catalog::Change;
use super::locations::unique_name;
use super::metadata::{FORMAT_VERSION, MAIN, Metadata, Spec};
use super::new_columns::NewSchema;
use crate::util::time;

/// So many files before the newest are never deleted. `file_catalog.rs` relies on that.
pub(super) const KEPT_VERSIONS: u64 = 100;

pub(super) fn path_of(version: u64) -> String {
    format!("metadata/v{version}.metadata.json")
}

pub(super) fn version_of(path: &str) -> Option<u64> {
    path.strip_prefix("metadata/v")?.strip_suffix(".metadata.json")?.parse().ok()
}

pub(super) fn first_text(location: &str, schema: &NewSchema, spec: &Spec) -> Bytes {
    let metadata = json!({
        "format-version": FORMAT_VERSION, "table-uuid": unique_name(), "location": location,
        "last-sequence-number": 0, "last-updated-ms": time::local_now(), "last-column-id": schema.last_column_id,
        "schemas": [schema.json], "current-schema-id": 0,
        "partition-specs": [spec], "default-spec-id": 0,
        "last-partition-id": spec.fields.last().map_or(999, |field| field.field_id),
        "sort-orders": [{"order-id": 0, "fields": []}], "default-sort-order-id": 0,
        "properties": {}, "snapshots": [], "refs": {}, "snapshot-log": [], "metadata-log": [],
    });
    metadata.to_string().into()
}

/// The members of a metadata file. Those that we do not change stay exactly as they are written.
struct Document(BTreeMap<String, Box<RawValue>>);

impl Document {
    fn set(&mut self, name: &str, value: &impl Serialize) -> serde_json::Result<()> {
        self.0.insert(name.into(), to_raw_value(value)?);
        Ok(())
    }

    fn list(&self, name: &str) -> serde_json::Result<Vec<Box<RawValue>>> {
        let list = self.0.get(name).map_or("null", |list| list.get());
        Ok(serde_json::from_str::<Option<_>>(list)?.unwrap_or_default())
    }
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LogEntry {
    snapshot_id: i64,
}

/// `base` with `change`, and without the `expired` snapshots.
pub(super) fn next_text(base: &Metadata, change: &Change, expired: &BTreeSet<i64>) -> serde_json::Result<Bytes> {
    let mut document = Document(serde_json::from_slice(&base.text)?);
    let mut now = time::local_now().max(base.last_updated_ms);
    match change {
        Change::Schema(schema) => {
            document.set("schemas", &base.schemas.iter().chain([&schema.json]).collect::<Vec<&Value>>())?;
            document.set("current-schema-id", &schema.json["schema-id"])?;
            document.set("last-column-id", &schema.last_column_id)?;
        }
        Change::Append { snapshot, properties } => {
            now = snapshot.timestamp_ms;
            let old = document.list("snapshots")?.into_iter().zip(&base.snapshots);
            let kept = old.filter(|(_, parsed)| !expired.contains(&parsed.snapshot_id)).map(|(text, _)| text);
            document.set("snapshots", &kept.chain([to_raw_value(snapshot)?]).collect::<Vec<_>>())?;

            // A log with a gap would make a query by time find the wrong snapshot.
            let mut log = document.list("snapshot-log")?;
            let ids: Vec<LogEntry> =
                log.iter().map(|entry| serde_json::from_str(entry.get())).collect::<Result<_, _>>()?;
            log.drain(..ids.iter().rposition(|entry| expired.contains(&entry.snapshot_id)).map_or(0, |last| last + 1));
            log.push(to_raw_value(&json!({"snapshot-id": snapshot.snapshot_id, "timestamp-ms": now}))?);
            document.set("snapshot-log", &log)?;

            let mut refs = base.refs.clone();
            refs.insert(MAIN.into(), base.main_moved_to(snapshot.snapshot_id));
            document.set("refs", &refs)?;
            document.set("current-snapshot-id", &snapshot.snapshot_id)?;
            document.set("last-sequence-number", &snapshot.sequence_number)?;

            let mut all: BTreeMap<_, _> = base.properties.iter().chain(&properties.updates).collect();
            for name in &properties.removals {
                all.remove(name);
            }
            document.set("properties", &all)?;
        }
    }
    let mut log = document.list("metadata-log")?;
    let previous = format!("{}/{}", base.location.trim_end_matches('/'), path_of(base.version));
    log.push(to_raw_value(&json!({"metadata-file": previous, "timestamp-ms": base.last_updated_ms}))?);
    log.drain(..log.len().saturating_sub(kept_versions(base) as usize));
    document.set("metadata-log", &log)?;
    document.set("last-updated-ms", &now)?;
    Ok(serde_json::to_vec(&document.0)?.into())
}

/// The table's own setting may ask for more.
pub(super) fn kept_versions(metadata: &Metadata) -> u64 {
    let asked = metadata.number_property("write.metadata.previous-versions-max");
    asked.map_or(0, i64::unsigned_abs).max(KEPT_VERSIONS)
}
