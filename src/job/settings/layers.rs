//! Lays the variables over the file, and the flags over both.

use std::path::PathBuf;

use config::{Config, ConfigError};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys;
use super::sink::SinkTypes;
use crate::util::schema::Keys;
use crate::util::{Error, ErrorKind, Result};

/// Where a job's settings come from, beside the file's content.
#[derive(Default)]
pub(crate) struct Layers {
    pub file: Option<PathBuf>,
    pub reads_variables: bool,
    /// By their dotted keys. Later ones win.
    pub flags: Vec<(String, Value)>,
    /// The value of `--sink`.
    pub sink_flag: Option<String>,
    pub sink_types: SinkTypes,
}

impl Layers {
    pub fn is_for_client(&self) -> bool {
        self.sink_flag.as_ref().is_some_and(|flag| flag.split(':').next() == Some("client"))
    }

    pub(super) fn merge(&self, known: &Keys, file: Map<String, Value>) -> Result<Map<String, Value>> {
        let mut tree = keys::normalize(known, "", file)?;
        if self.reads_variables {
            tree = merge(tree, keys::from_variables(known)?)?;
        }
        if let Some(flag) = &self.sink_flag {
            let table = self.sink_types.table_for_flag(flag)?;
            // The keys of a sink that `--sink` replaces must not be taken for slips.
            let named_before = self.sink_types.type_of(tree.get("sink").unwrap_or(&Value::Null))?;
            if named_before.is_some_and(|before| table["type"] != before.name) {
                tree.remove("sink");
            }
            tree = merge(tree, table.into_iter().map(|(key, value)| (format!("sink.{key}"), value)))?;
        }
        if self.reads_variables {
            tree = merge(tree, keys::overrides(known)?)?;
        }
        // A program's keys are not checked by a parser of flags.
        keys::normalize(known, "", merge(tree, self.flags.clone())?)
    }
}

fn merge(
    lower: Map<String, Value>,
    overrides: impl IntoIterator<Item = (String, Value)>,
) -> Result<Map<String, Value>> {
    let convert = |value: Value| config::Value::deserialize(value).map_err(|cause| ConfigError::Foreign(cause.into()));
    let merged = || {
        let mut layers = Config::builder();
        for (key, value) in lower {
            layers = layers.set_default(key, convert(value)?)?;
        }
        for (key, value) in overrides {
            layers = layers.set_override(key, convert(value)?)?;
        }
        layers.build()?.try_deserialize()
    };
    merged().map_err(|cause| Error::new(ErrorKind::Settings, cause))
}
