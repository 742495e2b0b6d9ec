//! The `sink` table. Its `type` picks a sink, which reads its own keys. Those of another sink are refused.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::archive::ArchiveSettings;
use super::http::HttpSettings;
use super::kcl::KclSettings;
use super::lambda::LambdaSettings;
use super::lines::FileSettings;
use crate::state::{Address, DestinationId, digest, resolve_path};
use crate::util::lenient::{choice, read_table};
use crate::util::schema::Schema;
use crate::util::{Error, Result};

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

impl SinkType {
    const ALL: [Self; 7] = [Self::Stdout, Self::Null, Self::File, Self::Http, Self::Kcl, Self::Lambda, Self::Archive];

    fn schema(self) -> Schema {
        match self {
            Self::Stdout | Self::Null => Schema::default(),
            Self::File => Schema::of::<FileSettings>(),
            Self::Http => Schema::of::<HttpSettings>(),
            Self::Kcl => Schema::of::<KclSettings>(),
            Self::Lambda => Schema::of::<LambdaSettings>(),
            Self::Archive => Schema::of::<ArchiveSettings>(),
        }
    }

    /// The type that the `sink` table names or implies, if any.
    fn of_table(table: &Value) -> Result<Option<Self>> {
        let has = |key: &str| table.get(key).is_some();
        Ok(match read_table::<Chosen>("sink.", table)?.sink_type {
            Some(named) => Some(named),
            None if has("endpoint") => Some(Self::Http),
            None if has("path") && speaks_of_an_archive(table) => Some(Self::Archive),
            None if has("path") => Some(Self::File),
            None if has("function") => Some(Self::Lambda),
            None => None,
        })
    }
}

/// A key that its sink never sees would send the records somewhere else than its author thinks.
fn refuse_foreign_keys(table: &Value, chosen: Option<SinkType>) -> Result<()> {
    let own = Schema::of::<Chosen>().and(chosen.unwrap_or_default().schema());
    let mut keys = table.as_object().into_iter().flat_map(|table| table.keys());
    let Some(key) = keys.find(|key| own.get(key).is_none()) else { return Ok(()) };
    let owners = SinkType::ALL.into_iter().filter(|other| other.schema().get(key).is_some());
    let owners = owners.map(|owner| owner.to_string()).collect::<Vec<_>>().join(" or ");
    let problem = match chosen {
        Some(chosen) => {
            format!("but the sink is {chosen}; remove the key, or the keys of the sink that you do not mean")
        }
        None => {
            "but no sink is chosen, so records would go to stdout; set sink.type, sink.endpoint or sink.path".into()
        }
    };
    Err(Error::setting(&format!("sink.{key}"), format_args!("is a key of the {owners} sink, {problem}")))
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
        SinkType::ALL.into_iter().map(SinkType::schema).fold(Schema::of::<Chosen>(), Schema::and)
    }

    /// Whether `table` describes a sink of another type than the one that is named by `chosen`.
    pub fn names_another_type(table: &Value, chosen: &Value) -> Result<bool> {
        Ok(SinkType::of_table(table)?.is_some_and(|named| *chosen != named.to_string()))
    }

    pub fn read(table: &Value) -> Result<Self> {
        let chosen = SinkType::of_table(table)?;
        if chosen.is_none() && table.get("command").is_some() {
            return Err(Error::setting("sink.type", "must say whether sink.command is \"kcl\" or \"lambda\""));
        }
        refuse_foreign_keys(table, chosen)?;
        Ok(match chosen {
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

    /// What the state knows this sink by.
    pub fn destination_id(&self) -> Result<DestinationId> {
        let plain = |shown: String| Address { digest: digest(&shown), shown };
        let (sink_type, place, address) = match self {
            Self::Unset | Self::Stdout => (SinkType::Stdout, None, None),
            Self::Null => (SinkType::Null, None, None),
            Self::File(file) => (SinkType::File, None, Some(plain(absolute(&file.path)))),
            Self::Http(http) => {
                let endpoint = http.endpoint()?;
                (SinkType::Http, None, Some(Address { digest: digest(&endpoint.url()), shown: endpoint.origin }))
            }
            Self::Kcl(kcl) => (SinkType::Kcl, None, Some(kcl.program()?.address())),
            Self::Lambda(lambda) => {
                let command = lambda.command.as_ref().map(|program| program.address());
                (SinkType::Lambda, None, command.or_else(|| lambda.function.clone().map(plain)))
            }
            Self::Archive(archive) if archive.path.contains("://") => {
                (SinkType::Archive, Some(archive.path.trim_end_matches('/').into()), None)
            }
            Self::Archive(archive) => {
                let folder = resolve_path(archive.path.as_ref()).unwrap_or_else(|_| archive.path.clone().into());
                (SinkType::Archive, Some(absolute(&folder)), None)
            }
        };
        Ok(DestinationId { sink_type: sink_type.to_string(), place, address })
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
    pub fn why_no_sideline(&self) -> Option<&'static str> {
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

/// Links are not followed, since `/dev/stdout` leads somewhere else in each run.
fn absolute(path: &Path) -> String {
    std::path::absolute(path).unwrap_or_else(|_| path.into()).to_string_lossy().into()
}

/// Whether `sink.path` cannot be meant as a file of lines.
fn speaks_of_an_archive(table: &Value) -> bool {
    let own_keys = ["compression", "partition", "roll_size", "roll_interval", "columns"];
    table["path"].as_str().is_some_and(|path| path.starts_with("s3://"))
        || matches!(table["format"].as_str(), Some("raw" | "parquet"))
        || own_keys.iter().any(|key| table.get(key).is_some())
}
