//! The Iceberg sink as settings name it.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::catalog::Catalog;
use super::file_catalog::FileCatalog;
use super::file_set::Limits;
use super::locations::{Locations, absolute_location};
use super::positions::PositionKeys;
use super::rest_catalog::RestCatalog;
use super::rest_client::RestClient;
use super::settings::IcebergSettings;
use super::sink::IcebergSink;
use super::table::Table;
use crate::Result;
use crate::sink::{AnySink, Location, SinkContext, SinkFactory, SinkProfile, SinkSettings};
use crate::util::retry_briefly;

/// Fetched records and open files each get at least this much, whatever `source.max_buffer` is.
const LEAST_SHARE: usize = 8 << 20;

impl SinkSettings for IcebergSettings {
    const TYPE: &'static str = "iceberg";
    const FLAG_FORMS: &'static [&'static str] = &["iceberg:FOLDER", "iceberg:s3://bucket/prefix"];

    fn validate(&self) -> Result<()> {
        self.check_values()
    }

    fn is_implied_by(table: &Value) -> bool {
        table.get("catalog").is_some()
    }

    fn table_for_flag(flag: &str) -> Option<Value> {
        flag.strip_prefix("iceberg:").map(|path| json!({"path": path}))
    }
}

impl IcebergSettings {
    async fn table(&self, context: &SinkContext<'_>) -> Result<Table> {
        let needs_aws = self.catalog.is_some() || self.path.starts_with("s3://");
        let aws = if needs_aws { Some(context.aws().await?) } else { None };
        let locations = Arc::new(Locations::new(aws.cloned()));
        let catalog: Box<dyn Catalog> = match self.catalog.as_ref().zip(aws) {
            Some((url, aws)) => Box::new(RestCatalog::new(RestClient::new(url, self, aws)?, self)?),
            None => Box::new(FileCatalog::new(
                absolute_location(&self.path)?,
                locations.clone(),
                PositionKeys::of_job(&self.job),
                self.keep_snapshots,
            )?),
        };
        Table::new(self, catalog, locations, context)
    }
}

#[async_trait]
impl SinkFactory for IcebergSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        let table = self.table(context).await?;
        retry_briefly(|| table.open()).await?;
        let budget = context.source.max_buffer;
        // The rest of the budget is for what encoding takes and frees, which the allocator gives back late.
        let limits = Limits { memory: (budget / 2).max(LEAST_SHARE), roll_size: self.roll_size };
        let for_fetching = (budget / 8).max(LEAST_SHARE).min(budget);
        let sink = IcebergSink::new(table, limits, self.commit_interval);
        Ok(AnySink::transactional(sink).with_fetch_budget(for_fetching))
    }

    async fn check(&self, context: &SinkContext<'_>) -> Result<String> {
        self.table(context).await?.check().await
    }

    /// The catalog's address is left out, since the same table may get another.
    fn location(&self) -> Result<Location> {
        Ok(Location::Storage(match (&self.catalog, &self.warehouse) {
            (None, _) => absolute_location(&self.path)?,
            (Some(_), None) => self.table.trim().into(),
            (Some(_), Some(warehouse)) => format!("{} in {warehouse}", self.table.trim()),
        }))
    }

    fn profile(&self) -> SinkProfile {
        SinkProfile {
            why_no_sideline: Some("an Iceberg table refuses no record, and keeps those that do not fit in _rescued"),
            ..SinkProfile::default()
        }
    }
}
