//! The `sink` table. Its `type` picks a sink, which reads its own keys and passes over those of the others.

use serde::Deserialize;
use serde_json::{Value, json};

use super::archive::ArchiveSettings;
use super::http::HttpSettings;
use super::kcl::KclSettings;
use super::lambda::LambdaSettings;
use super::lines::FileSettings;
use crate::model::lenient::{choice, read_table};
use crate::model::schema::Schema;
use crate::model::{Error, Result};

choice! {
    enum SinkType {
        #[default]
        Stdout = "stdout",
        Null = "null",
        File = "file",
        Http = "http", Kcl = "kcl", Lambda = "lambda",
        Archive = "archive",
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
    Kcl(KclSettings),
    Lambda(LambdaSettings),
    Archive(ArchiveSettings),
}

impl SinkSettings {
    /// The keys of all sinks together.
    pub fn schema() -> Schema {
        Schema::of::<Chosen>()
            .and(Schema::of::<FileSettings>())
            .and(Schema::of::<HttpSettings>())
            .and(Schema::of::<KclSettings>())
            .and(Schema::of::<LambdaSettings>())
            .and(Schema::of::<ArchiveSettings>())
    }

    pub fn read(table: &Value) -> Result<Self> {
        let signs = [("endpoint", SinkType::Http), ("path", SinkType::File), ("function", SinkType::Lambda)];

        let implied = || {
            signs.into_iter().find(|(key, _)| table.get(key).is_some()).map(|(_, sink_type)| match sink_type {
                SinkType::File if speaks_of_an_archive(table) => SinkType::Archive,
                _ => sink_type,
            })
        };
        Ok(match read_table::<Chosen>("sink.", table)?.sink_type.or_else(implied) {
            None if table.get("command").is_some() => {
                return Err(Error::setting("sink.type", "must say whether sink.command is \"kcl\" or \"lambda\""));
            }
            None => Self::Unset,
            Some(SinkType::Stdout) => Self::Stdout,
            Some(SinkType::Null) => Self::Null,
            Some(SinkType::Archive) => Self::Archive(read_table::<ArchiveSettings>("sink.", table)?.checked()?),
            Some(SinkType::Kcl) => Self::Kcl(read_table::<KclSettings>("sink.", table)?.checked()?),
            Some(SinkType::Lambda) => Self::Lambda(read_table::<LambdaSettings>("sink.", table)?.checked()?),
            Some(SinkType::File) => Self::File(read_table::<FileSettings>("sink.", table)?.checked()?),
            Some(SinkType::Http) => Self::Http(read_table::<HttpSettings>("sink.", table)?.checked()?.into()),
        })
    }

    /// The keys of `dmux` whose default depends on the sink.
    pub fn dmux_defaults(&self) -> Value {
        match self {
            Self::Http(_) => json!({"size": 32}),
            Self::Lambda(_) => json!({"size": 4, "batch_size": 100, "batch_per_key": 0}),
            // A worker waits while a child works, so there is one for each shard.
            Self::Kcl(_) => json!({"size": 4096}),
            // A worker waits while a file is stored.
            Self::Archive(_) => json!({"size": 32}),
            _ => json!({}),
        }
    }

    /// Why the sink can have no sideline, if it cannot.
    pub fn sideline_obstacle(&self) -> Option<&'static str> {
        match self {
            Self::Kcl(_) => Some("a KCL processor takes its shard in order, and refuses no record"),
            Self::Archive(_) => Some("an archive takes each shard in order, and refuses no record"),
            _ => None,
        }
    }

    /// Whether each worker needs a file handle.
    pub fn holds_connections(&self) -> bool {
        matches!(self, Self::Http(_) | Self::Lambda(_))
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self, Self::Unset | Self::Stdout)
    }
}

/// Whether `sink.path` cannot be meant as a file of lines.
fn speaks_of_an_archive(table: &Value) -> bool {
    let own_keys = ["compression", "partition", "roll_size", "roll_interval", "columns"];
    table["path"].as_str().is_some_and(|path| path.starts_with("s3://"))
        || matches!(table["format"].as_str(), Some("raw" | "parquet"))
        || own_keys.iter().any(|key| table.get(key).is_some())
}
