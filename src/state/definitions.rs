//! The filters and statements under which a job has stored positions in a destination.
//!
//! Each position names the digest of those. A digest that the state does not know belongs to another job.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::format::Stored;
use super::store::StateStore;
use crate::util::Result;

const FOLDER: &str = "definitions";

#[derive(Serialize, Deserialize)]
struct Definitions {
    digests: BTreeSet<String>,
}

impl Stored for Definitions {
    const HIGHEST_FORMAT: u32 = 3;

    fn format(&self) -> u32 {
        3
    }
}

impl StateStore {
    pub(crate) async fn definitions(&self) -> Result<BTreeSet<String>> {
        let mut digests = BTreeSet::new();
        for name in self.list(FOLDER).await?.iter().filter(|name| name.ends_with(".json")) {
            if let Some(stored) = self.read::<Definitions>(name).await? {
                digests.extend(stored.digests);
            }
        }
        Ok(digests)
    }

    /// `digests` are those that the job knows when it first runs under `own`.
    pub(crate) async fn add_definitions(&self, own: &str, digests: BTreeSet<String>) -> Result<()> {
        self.get_or_create(&format!("{FOLDER}/{own}.json"), Definitions { digests }).await.map(drop)
    }
}
