//! `sink.command`: a program and its arguments, which no shell ever sees.

use std::process::Stdio;

use schemars::JsonSchema;
use serde::de::{Deserialize, Deserializer, Error as _};
use serde_json::Value;
use tokio::process::Command;

use super::reaper::Reaper;
use crate::sink::Location;
use crate::util::lenient::Scalar;
use crate::{Error, Result};

/// Not `Debug`, since an argument may be a secret.
#[derive(Clone, JsonSchema)]
#[schemars(with = "Vec<String>", description = "A program and its arguments.")]
pub(crate) struct Program {
    name: String,
    arguments: Vec<String>,
}

impl<'de> Deserialize<'de> for Program {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let words: Option<Vec<Scalar>> = match Value::deserialize(deserializer)? {
            Value::String(text) if text.trim_start().starts_with('[') => serde_json::from_str(&text).ok(),
            Value::String(text) => {
                Some(text.split_terminator(',').map(|word| Scalar::Text(word.trim().into())).collect())
            }
            list => serde_json::from_value(list).ok(),
        };
        let mut words = words.iter().flatten().map(Scalar::to_string);
        let missing = || D::Error::custom("must be a list of words, such as [\"python3\", \"app.py\"]");
        Ok(Self { name: words.next().filter(|name| !name.is_empty()).ok_or_else(missing)?, arguments: words.collect() })
    }
}

impl Program {
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.name);
        command.args(&self.arguments).kill_on_drop(true);
        // They may hold the admin token, and would steer a shardmux that the child runs.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SHARDMUX_")) {
            command.env_remove(name);
        }
        command
    }

    /// The arguments may hold secrets, so only the program's name is shown.
    pub fn location(&self) -> Location {
        Location::Address {
            shown: self.name.clone(),
            whole: serde_json::json!([self.name, self.arguments]).to_string(),
        }
    }

    pub fn last_argument(&self) -> Option<&str> {
        self.arguments.last().map(String::as_str)
    }

    /// Starts it and kills it at once. Only that tells whether its interpreter and its format will do.
    pub fn try_start(&self) -> Result<String> {
        let start = || {
            let reaper = Reaper::start()?;
            let mut command = self.command();
            command
                .process_group(reaper.group.as_raw_pid())
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            command.spawn().map(drop)
        };
        let name = &self.name;
        let advice = match name {
            _ if std::path::Path::new(name).is_file() && !name.contains('/') => {
                "write ./ before a program in this folder"
            }
            _ if name.contains(' ') => "no shell splits it, so give each word by itself",
            _ => {
                "it must be executable, on PATH or given by its path, and a script's first line must name an interpreter"
            }
        };
        start().map_err(|cause| {
            Error::setting("sink.command", format_args!("cannot start {name:?}: {cause}; {advice}"))
        })?;
        Ok(format!("{name:?} can be started"))
    }
}
