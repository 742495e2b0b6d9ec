use std::time::Duration;

use serde::Deserialize;

use crate::sinks::children::Program;
use crate::util::{Error, Result, backoff, duration};

#[derive(Deserialize)]
#[serde(default)]
pub(crate) struct LambdaSettings {
    pub command: Option<Program>,
    pub function: Option<String>,
    #[serde(deserialize_with = "duration::deserialize")]
    pub timeout: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    pub retry_interval: Duration,
}

impl Default for LambdaSettings {
    fn default() -> Self {
        Self { command: None, function: None, timeout: Duration::from_mins(1), retry_interval: backoff::FIRST }
    }
}

impl LambdaSettings {
    pub fn checked(self) -> Result<Self> {
        duration::require_period("sink.timeout", self.timeout)?;
        let is_name = |name: &str| {
            name.starts_with(|first: char| first != '.')
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:$".contains(&byte))
        };
        match (&self.command, &self.function) {
            (None, None) => Err(Error::setting("sink.command", "or sink.function is needed for a Lambda handler")),
            (Some(_), Some(_)) => Err(Error::setting("sink.command", "and sink.function are both set; keep one")),
            (_, Some(name)) if !is_name(name) => {
                Err(Error::setting("sink.function", "must be a function's name or ARN"))
            }
            _ => Ok(self),
        }
    }
}
