use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::sinks::children::Program;
use crate::util::lenient::Scalar;
use crate::util::{backoff, duration};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct LambdaSettings {
    pub command: Option<Program>,
    pub function: Option<String>,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub timeout: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub retry_interval: Duration,
}

impl Default for LambdaSettings {
    fn default() -> Self {
        Self { command: None, function: None, timeout: Duration::from_mins(1), retry_interval: backoff::FIRST }
    }
}
