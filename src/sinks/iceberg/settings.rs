//! The keys of the Iceberg sink.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::schema::RESCUED;
use crate::sinks::columns::{self, Column};
use crate::sinks::http::Endpoint;
use crate::util::duration;
use crate::util::lenient::{self, Scalar};
use crate::{Error, Result};

/// An upload has at most 10,000 parts, and each part but the last has at least 8 MiB.
const LARGEST_ROLL_SIZE: usize = 4 << 30;
const SMALLEST_ROLL_SIZE: usize = 1 << 10;

/// Not `Debug`, since the catalog's URL may hold a password.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct IcebergSettings {
    pub(super) path: String,
    pub(super) catalog: Option<String>,
    #[serde(deserialize_with = "lenient::some_text")]
    pub(super) warehouse: Option<String>,
    pub(super) table: String,
    pub(super) sigv4: Option<String>,
    pub(super) token_file: Option<PathBuf>,
    pub(super) job: String,
    #[serde(deserialize_with = "columns::deserialize")]
    #[schemars(with = "Vec<serde_json::Value>")]
    pub(super) columns: Vec<Column>,
    #[serde(deserialize_with = "lenient::list")]
    pub(super) partition_by: Vec<String>,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub(super) commit_interval: Duration,
    #[serde(deserialize_with = "lenient::bytes")]
    #[schemars(with = "Scalar")]
    pub(super) roll_size: usize,
    #[serde(deserialize_with = "lenient::whole")]
    pub(super) keep_snapshots: usize,
}

impl Default for IcebergSettings {
    fn default() -> Self {
        Self {
            path: String::new(),
            catalog: None,
            warehouse: None,
            table: String::new(),
            sigv4: None,
            token_file: None,
            job: String::new(),
            columns: Vec::new(),
            partition_by: vec!["hour(_time)".into()],
            commit_interval: Duration::from_mins(1),
            roll_size: 128 << 20,
            keep_snapshots: 1000,
        }
    }
}

pub(super) struct TableName {
    pub namespace: Vec<String>,
    pub name: String,
}

impl IcebergSettings {
    pub(super) fn table_name(&self) -> Result<TableName> {
        let mut namespace: Vec<_> = self.table.trim().split('.').map(str::to_owned).collect();
        let is_sound = namespace.iter().all(|part| !part.is_empty() && !part.contains(char::is_control));
        match namespace.pop() {
            Some(name) if is_sound && !namespace.is_empty() => Ok(TableName { namespace, name }),
            _ => Err(Error::setting("sink.table", "must be namespace.name, such as shop.orders")),
        }
    }

    pub(super) fn check_values(&self) -> Result<()> {
        match &self.catalog {
            Some(url) => self.check_catalog(url)?,
            None => self.check_without_catalog()?,
        }
        if self.path.starts_with("~/") {
            return Err(Error::setting("sink.path", "~ is only known to a shell; write the full path"));
        }
        if self.path.contains("://") && !self.path.starts_with("s3://") {
            return Err(Error::setting("sink.path", "must be a folder or s3://bucket/prefix"));
        }
        if !(SMALLEST_ROLL_SIZE..=LARGEST_ROLL_SIZE).contains(&self.roll_size) {
            return Err(Error::setting("sink.roll_size", "must be from 1KiB to 4GiB (a bare number counts bytes)"));
        }
        if self.keep_snapshots == 0 {
            return Err(Error::setting("sink.keep_snapshots", "must be at least 1"));
        }
        if self.job.len() > 200 || self.job.contains(char::is_control) {
            return Err(Error::setting("sink.job", "must be a name of at most 200 bytes"));
        }
        if self.columns.iter().any(|column| column.name.eq_ignore_ascii_case(RESCUED)) {
            return Err(Error::setting("sink.columns", "the name _rescued is taken, for records that do not fit"));
        }
        Ok(())
    }

    fn check_catalog(&self, url: &str) -> Result<()> {
        Endpoint::parse("sink.catalog", url)?;
        self.table_name()?;
        if self.sigv4.is_some() && self.token_file.is_some() {
            return Err(Error::setting("sink.sigv4", "and sink.token_file are both set; keep one"));
        }
        Ok(())
    }

    fn check_without_catalog(&self) -> Result<()> {
        let keys_of_a_catalog = [
            ("sink.table", !self.table.is_empty()),
            ("sink.warehouse", self.warehouse.is_some()),
            ("sink.sigv4", self.sigv4.is_some()),
            ("sink.token_file", self.token_file.is_some()),
        ];
        if let Some((key, _)) = keys_of_a_catalog.iter().find(|(_, is_set)| *is_set) {
            return Err(Error::setting(key, "needs sink.catalog; without a catalog, sink.path alone names the table"));
        }
        if self.path.is_empty() {
            return Err(Error::setting(
                "sink.path",
                "is needed; give a folder or s3://bucket/prefix, or set sink.catalog",
            ));
        }
        Ok(())
    }
}
