//! The job's table: created if it is absent, given the columns that it lacks, and asked for its positions.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::{Catalog, Change, Outcome};
use super::layout::{Layout, RowRules};
use super::locations::Locations;
use super::manifest_list;
use super::metadata::{Metadata, Spec};
use super::new_columns::{NewSchema, schema_of_new_table, schema_with_missing_columns};
use super::partition::new_spec;
use super::positions::{PositionKeys, PositionSource};
use super::schema::read_fields;
use super::settings::IcebergSettings;
use crate::sink::SinkContext;
use crate::sinks::columns::MisfitCounter;
use crate::{Error, ErrorKind, Result};

/// All members of a fleet may try to create the table, or to add a column, at once.
const MOST_TRIES: usize = 10;

pub(super) struct Table {
    pub catalog: Box<dyn Catalog>,
    pub locations: Arc<Locations>,
    pub job: PositionKeys,
    rules: Arc<RowRules>,
    partition_by: Vec<String>,
    /// As of the last `open`.
    layout: Mutex<Option<Arc<Layout>>>,
}

impl Table {
    pub fn new(
        settings: &IcebergSettings,
        catalog: Box<dyn Catalog>,
        locations: Arc<Locations>,
        context: &SinkContext<'_>,
    ) -> Result<Self> {
        let rules = RowRules {
            columns: settings.columns.clone(),
            times: context.watermarks.time_reader()?,
            dynamodb_streams: context.dynamodb_streams(),
            misfits: MisfitCounter::new(context),
        };
        Ok(Self {
            catalog,
            locations,
            job: PositionKeys::of_job(&settings.job),
            rules: rules.into(),
            partition_by: settings.partition_by.clone(),
            layout: Mutex::default(),
        })
    }

    /// For the next files. Those that are open keep theirs, since readers match columns by id.
    pub fn layout(&self) -> Arc<Layout> {
        self.layout.lock().clone().expect("the table is opened before the sink is built")
    }

    /// The current metadata, of a table that has all of the job's columns.
    pub async fn open(&self) -> Result<Arc<Metadata>> {
        for _ in 0..MOST_TRIES {
            let Some(metadata) = self.catalog.load().await? else {
                let (schema, spec) = self.new_table()?;
                tracing::info!("creating the Iceberg table {}", self.catalog.table_name());
                self.catalog.create(&schema, &spec).await?;
                continue;
            };
            let (layout, new_schema) = self.layout_for(&metadata)?;
            let Some(schema) = new_schema else {
                *self.layout.lock() = Some(layout.into());
                return Ok(metadata);
            };
            tracing::info!("adding columns to the Iceberg table {}", self.catalog.table_name());
            match self.catalog.commit(&metadata, &Change::Schema(schema)).await {
                Outcome::Done | Outcome::Outdated => {}
                Outcome::Refused(error) | Outcome::Unknown(error) => return Err(error),
            }
        }
        Err(Error::new(ErrorKind::Store, "the catalog does not show the table or the columns that were just created"))
    }

    fn new_table(&self) -> Result<(NewSchema, Spec)> {
        let schema = schema_of_new_table(&self.rules.columns)?;
        let spec = new_spec(&self.partition_by, &read_fields(&schema.json, "")?)?;
        Ok((schema, spec))
    }

    /// Also gives the schema that the table must get first, if any. So a table that we refuse stays as it is.
    fn layout_for(&self, metadata: &Metadata) -> Result<(Layout, Option<NewSchema>)> {
        metadata.require_our_format()?;
        for folder in [metadata.location.clone(), metadata.data_folder()] {
            self.locations.store_at(&folder)?;
        }
        let new_schema = schema_with_missing_columns(metadata, &self.rules.columns)?;
        let schema = new_schema.as_ref().map_or(metadata.schema()?, |schema| &schema.json);
        Ok((Layout::new(metadata, schema, self.rules.clone())?, new_schema))
    }

    pub async fn positions(&self, metadata: &Metadata) -> Result<BTreeMap<String, String>> {
        match self.job.source(metadata) {
            PositionSource::Nowhere => Ok(BTreeMap::new()),
            PositionSource::Properties => Ok(self.job.in_properties(metadata)),
            PositionSource::ManifestList(list) => manifest_list::read_positions(&self.locations.read(list).await?),
            PositionSource::Lost => {
                let problem =
                    "the table was rolled back past all of this job's snapshots, so its positions are unknown";
                let advice = "undo the rollback, or give the job a new sink.job and run `shardmux state reset`";
                Err(Error::new(ErrorKind::Sink, format_args!("{problem}; {advice}")))
            }
        }
    }

    pub async fn check(&self) -> Result<String> {
        let name = self.catalog.table_name();
        self.catalog.probe().await?;
        let Some(metadata) = self.catalog.load().await? else {
            self.new_table()?;
            return Ok(format!("the Iceberg table {name} is absent, and the first run creates it"));
        };
        let (_, new_schema) = self.layout_for(&metadata)?;
        self.positions(&metadata).await?;
        if let Some(head) = metadata.head()? {
            manifest_list::read(&self.locations.read(&head.manifest_list).await?)?;
        }
        let addition = if new_schema.is_some() { ", once the first run has added the missing columns" } else { "" };
        Ok(format!("shardmux can append to the Iceberg table {name}{addition}"))
    }
}
