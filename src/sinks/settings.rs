//! The `sink` table. Its `type` picks a sink, which reads its own keys and passes over those of the others.

use serde::Deserialize;
use serde_json::Value;

use super::http::HttpSettings;
use super::lines::FileSettings;
use crate::model::Result;
use crate::model::lenient::{choice, read_table};
use crate::model::schema::Schema;

const HTTP_WORKERS: usize = 32;

choice! {
    enum SinkType {
        #[default]
        Stdout = "stdout",
        Null = "null",
        File = "file",
        Http = "http",
    }
}

#[derive(Deserialize)]
struct Chosen {
    #[serde(rename = "type")]
    sink_type: Option<SinkType>,
}

/// Not `Debug`, since endpoints and headers hold secrets.
#[derive(Default)]
pub(crate) enum SinkSettings {
    /// No sink is named, which means stdout.
    #[default]
    Unset,
    Stdout,
    Null,
    File(FileSettings),
    Http(Box<HttpSettings>),
}

impl SinkSettings {
    /// The keys of all sinks together.
    pub fn schema() -> Schema {
        Schema::of::<Chosen>().and(Schema::of::<FileSettings>()).and(Schema::of::<HttpSettings>())
    }

    pub fn read(table: &Value) -> Result<Self> {
        let implied = || match (table.get("endpoint"), table.get("path")) {
            (Some(_), _) => Some(SinkType::Http),
            (None, Some(_)) => Some(SinkType::File),
            (None, None) => None,
        };
        Ok(match read_table::<Chosen>("sink.", table)?.sink_type.or_else(implied) {
            None => Self::Unset,
            Some(SinkType::Stdout) => Self::Stdout,
            Some(SinkType::Null) => Self::Null,
            Some(SinkType::File) => Self::File(read_table::<FileSettings>("sink.", table)?.checked()?),
            Some(SinkType::Http) => Self::Http(read_table::<HttpSettings>("sink.", table)?.checked()?.into()),
        })
    }

    /// The default of `dmux.size`.
    pub fn usual_workers(&self) -> usize {
        if matches!(self, Self::Http(_)) { HTTP_WORKERS } else { 1 }
    }

    /// Whether each worker needs a file handle.
    pub fn holds_connections(&self) -> bool {
        matches!(self, Self::Http(_))
    }

    pub fn needs_aws(&self) -> bool {
        matches!(self, Self::Http(http) if http.sigv4.is_some())
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self, Self::Unset | Self::Stdout)
    }
}
