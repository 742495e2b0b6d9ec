//! Small objects that a sink keeps in its job's state.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::format::Stored;
use super::names::numbered;
use super::store::StateStore;
use crate::util::Result;

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct SinkValue<T>(T);

impl<T> Stored for SinkValue<T> {}

/// Only its number counts.
#[derive(Serialize)]
struct HighWaterMark {}

impl Stored for HighWaterMark {}

/// One sink's folder in the state. Names are paths within it, of letters, digits and `/`.
#[derive(Clone, Debug)]
pub struct SinkState {
    store: StateStore,
    folder: &'static str,
}

impl StateStore {
    /// The folder of the sink with this `sink.type`.
    pub fn sink_state(&self, sink_type: &'static str) -> SinkState {
        SinkState { store: self.clone(), folder: sink_type }
    }
}

impl SinkState {
    /// Stores `proposal`, which must be a struct, unless another process has been first. Gives what is stored.
    pub async fn get_or_create<T: Serialize + DeserializeOwned + Sync>(&self, name: &str, proposal: T) -> Result<T> {
        let name = numbered(&format!("{}/{name}", self.folder), 0);
        Ok(self.store.get_or_create(&name, SinkValue(proposal)).await?.0)
    }

    /// The highest number that [`raise`](Self::raise) has stored under `name`.
    pub async fn highest(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.store.numbers(&format!("{}/{name}", self.folder)).await?.pop())
    }

    /// Stores `number`, and removes all but the highest.
    pub async fn raise(&self, name: &str, number: u64) -> Result<()> {
        let folder = format!("{}/{name}", self.folder);
        self.store.create(&numbered(&folder, number), &HighWaterMark {}).await?;
        let mut lower = self.store.numbers(&folder).await?;
        lower.pop();
        self.store.prune(&folder, &lower).await
    }
}
