//! A table in a REST catalog, such as Glue's or that of S3 Tables.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use http::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::catalog::{Catalog, Change, Outcome};
use super::locations::absolute_location;
use super::metadata::{FORMAT_VERSION, MAIN, Metadata, Snapshot, Spec, damaged};
use super::new_columns::NewSchema;
use super::rest_client::RestClient;
use super::settings::{IcebergSettings, TableName};
use crate::{Error, ErrorKind, Result};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub(super) struct RestCatalog {
    client: RestClient,
    warehouse: Option<String>,
    table: TableName,
    /// For a new table. Without it the catalog chooses.
    location: Option<String>,
    /// The route of the namespaces, which has the catalog's prefix.
    namespaces: OnceCell<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    defaults: BTreeMap<String, Value>,
    overrides: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct Loaded {
    metadata: Metadata,
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

impl RestCatalog {
    pub fn new(client: RestClient, settings: &IcebergSettings) -> Result<Self> {
        Ok(Self {
            client,
            warehouse: settings.warehouse.clone(),
            table: settings.table_name()?,
            location: if settings.path.is_empty() { None } else { Some(absolute_location(&settings.path)?) },
            namespaces: OnceCell::new(),
        })
    }

    async fn namespaces_route(&self) -> Result<&String> {
        let ask = || async {
            let query =
                self.warehouse.as_ref().map_or_else(String::new, |name| format!("?warehouse={}", escaped(name)));
            let reply = self.client.call(&format!("config{query}"), None).await?;
            if !reply.status.is_success() {
                return Err(reply.error("the request for its configuration (check sink.catalog and sink.warehouse)"));
            }
            let config: Config = serde_json::from_slice(&reply.body)
                .map_err(|_| Error::setting("sink.catalog", "does not answer like an Iceberg REST catalog"))?;
            // The catalog has escaped its prefix itself.
            Ok(match config.overrides.get("prefix").or(config.defaults.get("prefix")).and_then(Value::as_str) {
                Some(prefix) if !prefix.is_empty() => format!("{}/namespaces", prefix.trim_matches('/')),
                _ => "namespaces".into(),
            })
        };
        self.namespaces.get_or_try_init(ask).await
    }

    async fn tables_route(&self) -> Result<String> {
        Ok(format!("{}/{}/tables", self.namespaces_route().await?, escaped(&self.table.namespace.join("\u{1f}"))))
    }

    async fn table_route(&self) -> Result<String> {
        Ok(format!("{}/{}", self.tables_route().await?, escaped(&self.table.name)))
    }

    /// Creates each level. A role that may only create tables is refused here, so the caller reports a failure only later.
    async fn create_namespace(&self) -> Result<()> {
        let mut outcome = Ok(());
        for levels in 1..=self.table.namespace.len() {
            let request = json!({"namespace": self.table.namespace[..levels], "properties": {}});
            let reply = self.client.call(self.namespaces_route().await?, Some(&request)).await?;
            let is_there = reply.status.is_success() || reply.status == StatusCode::CONFLICT;
            outcome = if is_there { Ok(()) } else { Err(reply.error("the creation of the namespace")) };
        }
        outcome
    }

    /// A proxy may send a commit twice, and the second then meets the first. So a 409 alone does not prove a failure.
    async fn judge_conflict(&self, snapshot: &Snapshot) -> Outcome {
        match self.load().await {
            Ok(Some(now)) if now.snapshot(snapshot.snapshot_id).is_some() => Outcome::Done,
            // Snapshots expire oldest first, so ours cannot have come and gone while its parent is there.
            Ok(Some(now)) if snapshot.parent_snapshot_id.is_none_or(|parent| now.snapshot(parent).is_some()) => {
                Outcome::Outdated
            }
            Ok(_) => Outcome::Unknown(Error::new(ErrorKind::Store, "the table has changed during a commit")),
            Err(error) => Outcome::Unknown(error),
        }
    }
}

fn commit_request(table: &TableName, base: &Metadata, change: &Change) -> Value {
    let mut requirements = vec![json!({"type": "assert-table-uuid", "uuid": base.table_uuid})];
    let mut updates = Vec::new();
    match change {
        Change::Schema(NewSchema { json, last_column_id }) => {
            requirements.push(json!({"type": "assert-current-schema-id", "current-schema-id": base.current_schema_id}));
            requirements
                .push(json!({"type": "assert-last-assigned-field-id", "last-assigned-field-id": base.last_column_id}));
            updates.push(json!({"action": "add-schema", "schema": json, "last-column-id": last_column_id}));
            updates.push(json!({"action": "set-current-schema", "schema-id": -1}));
        }
        Change::Append { snapshot, properties } => {
            requirements.push(json!({"type": "assert-ref-snapshot-id", "ref": MAIN, "snapshot-id": base.head_id()}));
            updates.push(json!({"action": "add-snapshot", "snapshot": snapshot}));
            let mut main = json!(base.main_moved_to(snapshot.snapshot_id));
            main["action"] = "set-snapshot-ref".into();
            main["ref-name"] = MAIN.into();
            updates.push(main);
            updates.push(json!({"action": "set-properties", "updates": properties.updates}));
            if !properties.removals.is_empty() {
                updates.push(json!({"action": "remove-properties", "removals": properties.removals}));
            }
        }
    }
    json!({"identifier": {"namespace": table.namespace, "name": table.name}, "requirements": requirements, "updates": updates})
}

#[async_trait]
impl Catalog for RestCatalog {
    fn table_name(&self) -> String {
        format!("{}.{}", self.table.namespace.join("."), self.table.name)
    }

    async fn load(&self) -> Result<Option<Arc<Metadata>>> {
        let reply = self.client.call(&self.table_route().await?, None).await?;
        match reply.status {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => {
                let loaded: Loaded = serde_json::from_slice(&reply.body).map_err(|cause| damaged("metadata", cause))?;
                Ok(Some(loaded.metadata.into()))
            }
            _ => Err(reply.error("the request for the table")),
        }
    }

    async fn create(&self, schema: &NewSchema, spec: &Spec) -> Result<()> {
        let namespace = self.create_namespace().await;
        let mut request = json!({
            "name": self.table.name, "schema": schema.json, "partition-spec": spec, "stage-create": false,
            "properties": {"format-version": FORMAT_VERSION.to_string()},
        });
        if let Some(location) = &self.location {
            request["location"] = location.as_str().into();
        }
        let reply = self.client.call(&self.tables_route().await?, Some(&request)).await?;
        match reply.status {
            status if status.is_success() || status == StatusCode::CONFLICT => Ok(()),
            StatusCode::NOT_FOUND if namespace.is_err() => namespace,
            _ if self.location.is_none() => {
                Err(reply.error("the creation of the table (Glue needs sink.path for that)"))
            }
            _ => Err(reply.error("the creation of the table")),
        }
    }

    async fn commit(&self, base: &Metadata, change: &Change) -> Outcome {
        let route = match self.table_route().await {
            Ok(route) => route,
            Err(error) => return Outcome::Refused(error),
        };
        let reply = match self.client.call(&route, Some(&commit_request(&self.table, base, change))).await {
            Ok(reply) => reply,
            Err(error) => return Outcome::Unknown(error),
        };
        match (reply.status.as_u16(), change) {
            (200..300, _) => Outcome::Done,
            (409, Change::Append { snapshot, .. }) => self.judge_conflict(snapshot).await,
            (409, Change::Schema(_)) => Outcome::Outdated,
            (400 | 401 | 403 | 404 | 419, _) => Outcome::Refused(reply.error("a commit")),
            _ => Outcome::Unknown(reply.error("a commit")),
        }
    }
}
