//! The Lambda sink as settings name it.

use super::settings::LambdaSettings;
use super::sink::LambdaSink;
use crate::sink::{AnySink, Location, MemoryCost, SinkContext, SinkFactory, SinkProfile, SinkSettings};
use crate::util::duration;
use crate::{Error, Result};
use async_trait::async_trait;
use serde_json::Value;

impl SinkSettings for LambdaSettings {
    const TYPE: &'static str = "lambda";

    fn is_implied_by(table: &Value) -> bool {
        table.get("function").is_some()
    }

    fn validate(&self) -> Result<()> {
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
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl SinkFactory for LambdaSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        // The event, and its copy on the way to the handler.
        Ok(AnySink::keyed(LambdaSink::new(self, context).await?).with_memory_cost(MemoryCost::BY_KEY.with_copies(2)))
    }

    async fn build_for_replay(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        let mut sink = LambdaSink::new(self, context).await?;
        sink.keeps_keys_apart = true;
        Ok(AnySink::keyed(sink))
    }

    async fn check(&self, context: &SinkContext<'_>) -> Result<String> {
        let sink = LambdaSink::new(self, context).await?;
        sink.check().await
    }

    fn location(&self) -> Result<Location> {
        Ok(match &self.command {
            Some(program) => program.location(),
            None => Location::address(self.function.clone().unwrap_or_default()),
        })
    }

    fn profile(&self) -> SinkProfile {
        SinkProfile { workers: Some(4), batch_size: Some(100), holds_connections: true, ..SinkProfile::default() }
    }
}
