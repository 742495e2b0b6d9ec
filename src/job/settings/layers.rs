//! Lays the variables over the file, and the flags over both.

use config::{Config, ConfigError};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys;
use crate::sinks::SinkSettings;
use crate::util::schema::Schema;
use crate::util::{Error, ErrorKind, Result};

#[derive(Debug, Default)]
pub(crate) struct Flags(Vec<(&'static str, Value)>);

impl Flags {
    pub fn with(mut self, key: &'static str, value: &Option<String>) -> Self {
        self.0.extend(value.clone().map(|value| (key, value.into())));
        self
    }

    pub fn with_list(mut self, key: &'static str, list: &[String]) -> Self {
        self.0.extend((!list.is_empty()).then(|| (key, list.into())));
        self
    }

    pub fn with_streams(self, streams: &[String]) -> Self {
        self.with_list("source.streams", streams)
    }

    pub fn with_sink(mut self, sink: &Option<String>) -> Result<Self> {
        let Some(sink) = sink.as_deref() else { return Ok(self) };
        let (kind, place) = match sink.split_once(':') {
            None if matches!(sink, "stdout" | "null") => (sink, None),
            Some(("file", path)) => ("file", Some(("sink.path", path.strip_prefix("//").unwrap_or(path)))),
            Some(("archive", path)) => ("archive", Some(("sink.path", path))),
            Some(("s3", _)) => ("archive", Some(("sink.path", sink))),
            Some(("http" | "https", _)) => ("http", Some(("sink.endpoint", sink))),
            _ => {
                return Err(Error::setting(
                    "sink.type",
                    "--sink takes stdout, null, file:PATH, archive:FOLDER, or a URL that starts with s3://, http:// or https://",
                ));
            }
        };
        self.0.extend(place.into_iter().chain([("sink.type", kind)]).map(|(key, value)| (key, value.into())));
        Ok(self)
    }
}

pub(crate) fn layered(schema: &Schema, file: Map<String, Value>, flags: Flags) -> Result<Map<String, Value>> {
    let merged = |lower, overrides: Vec<(String, Value)>| {
        merge(lower, overrides.into_iter()).map_err(|cause| Error::new(ErrorKind::Settings, cause))
    };
    let mut lower = merged(keys::normalize(schema, "", file)?, keys::from_variables(schema)?.into_iter().collect())?;
    // The keys of a sink that `--sink` replaces must not be taken for slips.
    if let Some((_, chosen)) = flags.0.iter().find(|(key, _)| *key == "sink.type")
        && let Some(sink) = lower.get("sink")
        && SinkSettings::names_another_type(sink, chosen)?
    {
        lower.remove("sink");
    }
    merged(lower, flags.0.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
}

fn merge(
    file: Map<String, Value>,
    overrides: impl Iterator<Item = (String, Value)>,
) -> Result<Map<String, Value>, ConfigError> {
    let convert = |value: Value| config::Value::deserialize(value).map_err(|cause| ConfigError::Foreign(cause.into()));
    let mut layers = Config::builder();
    for (key, value) in file {
        layers = layers.set_default(key, convert(value)?)?;
    }
    for (key, value) in overrides {
        layers = layers.set_override(key, convert(value)?)?;
    }
    layers.build()?.try_deserialize()
}
