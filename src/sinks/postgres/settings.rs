//! The keys of the PostgreSQL sink.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::names::TableName;
use super::url::ServerUrl;
use crate::sinks::columns::{self, Column};
use crate::util::duration;
use crate::util::lenient::{self, Scalar, choice};
use crate::{Error, Result};

choice! {
    pub(super) enum Mode {
        #[default]
        Insert = "insert",
        Upsert = "upsert",
    }
}

/// Not `Debug`, since the URL may hold a password.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct PostgresSettings {
    pub(super) url: String,
    pub(super) table: String,
    pub(super) job: String,
    pub(super) mode: Mode,
    pub(super) statement: Option<String>,
    #[serde(deserialize_with = "columns::deserialize")]
    #[schemars(with = "Vec<serde_json::Value>")]
    pub(super) columns: Vec<Column>,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub(super) commit_interval: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub(super) timeout: Duration,
    pub(super) password_file: Option<PathBuf>,
    #[serde(deserialize_with = "lenient::flag")]
    pub(super) iam: bool,
}

impl Default for PostgresSettings {
    fn default() -> Self {
        Self {
            url: String::new(),
            table: String::new(),
            job: String::new(),
            mode: Mode::default(),
            statement: None,
            columns: Vec::new(),
            commit_interval: Duration::from_millis(200),
            timeout: Duration::from_mins(1),
            password_file: None,
            iam: false,
        }
    }
}

impl PostgresSettings {
    pub(super) fn server(&self) -> Result<ServerUrl> {
        ServerUrl::parse(&self.url, |name| std::env::var(name).ok())
            .map_err(|problem| Error::setting("sink.url", problem))
    }

    pub(super) fn table_name(&self) -> Result<TableName> {
        TableName::parse(&self.table).map_err(|problem| Error::setting("sink.table", problem))
    }

    pub(super) fn check_values(&self) -> Result<()> {
        self.server()?;
        self.table_name()?;
        duration::require_period("sink.timeout", self.timeout)?;
        if self.job.len() > 200 || self.job.contains(char::is_control) {
            return Err(Error::setting("sink.job", "must be a name of at most 200 bytes"));
        }
        if self.iam && self.password_file.is_some() {
            return Err(Error::setting("sink.iam", "and sink.password_file are both set; keep one"));
        }
        let Some(statement) = &self.statement else { return Ok(()) };
        if self.mode == Mode::Upsert {
            return Err(Error::setting("sink.statement", "takes the place of sink.mode; keep one"));
        }
        if !statement.to_lowercase().contains("batch") || statement.contains('\0') {
            return Err(Error::setting("sink.statement", "must be SQL that reads the relation `batch`"));
        }
        match self.columns.iter().find(|column| column.kind.is_none() && column.source.is_in_data()) {
            Some(Column { name, .. }) => {
                Err(Error::setting("sink.columns", format_args!("{name:?} needs a type, for sink.statement")))
            }
            None => Ok(()),
        }
    }
}
