//! What knows a table's current metadata, and swaps it atomically.

use std::sync::Arc;

use async_trait::async_trait;

use super::metadata::{Metadata, Snapshot, Spec};
use super::new_columns::NewSchema;
use super::positions::PropertyChanges;
use crate::{Error, Result};

pub(super) enum Change {
    Schema(NewSchema),
    Append { snapshot: Box<Snapshot>, properties: PropertyChanges },
}

pub(super) enum Outcome {
    Done,
    /// Another writer was first. The change is certainly not in the table.
    Outdated,
    /// The change is certainly not in the table.
    Refused(Error),
    /// The change may be in the table, or may yet land.
    Unknown(Error),
}

/// A failure that may heal has the kind `Store`.
#[async_trait]
pub(super) trait Catalog: Send + Sync {
    /// For messages.
    fn table_name(&self) -> String;

    /// None if there is no such table.
    async fn load(&self) -> Result<Option<Arc<Metadata>>>;

    /// It is no error if another writer has just created the table.
    async fn create(&self, schema: &NewSchema, spec: &Spec) -> Result<()>;

    /// Makes `change` only if what it builds on is still as in `base`.
    async fn commit(&self, base: &Metadata, change: &Change) -> Outcome;

    /// For `shardmux check`: tries what a load does not, and changes no table.
    async fn probe(&self) -> Result<()> {
        Ok(())
    }
}
