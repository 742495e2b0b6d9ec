//! The HTTP sink as settings name it.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::settings::HttpSettings;
use super::sink::HttpSink;
use crate::Result;
use crate::sink::{AnySink, Location, SinkContext, SinkFactory, SinkProfile, SinkSettings};

impl SinkSettings for HttpSettings {
    const TYPE: &'static str = "http";
    const FLAG_FORMS: &'static [&'static str] = &["http://URL", "https://URL"];

    fn validate(&self) -> Result<()> {
        self.check_values()
    }

    fn is_implied_by(table: &Value) -> bool {
        table.get("endpoint").is_some()
    }

    fn table_for_flag(flag: &str) -> Option<Value> {
        (flag.starts_with("http:") || flag.starts_with("https:")).then(|| json!({"endpoint": flag}))
    }
}

#[async_trait]
impl SinkFactory for HttpSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        let sink = HttpSink::new(self, context).await?;
        let memory_cost = sink.memory_cost();
        Ok(AnySink::keyed(sink).with_memory_cost(memory_cost))
    }

    async fn check(&self, context: &SinkContext<'_>) -> Result<String> {
        HttpSink::new(self, context).await?.check().await
    }

    fn location(&self) -> Result<Location> {
        let endpoint = self.endpoint()?;
        Ok(Location::Address { whole: endpoint.url(), shown: endpoint.origin })
    }

    fn profile(&self) -> SinkProfile {
        SinkProfile { workers: Some(32), holds_connections: true, ..SinkProfile::default() }
    }
}
