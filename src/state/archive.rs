//! What a job with an archive keeps beside its snapshots: who it is, and how far its partitions are marked complete.

use serde::{Deserialize, Serialize};

use super::StateStore;
use super::format::Stored;
use super::names::{digest, numbered};
use crate::util::Result;

#[derive(Serialize, Deserialize)]
struct Identity {
    job: String,
}

impl Stored for Identity {}

/// Its number is the time.
#[derive(Serialize)]
struct Bookmark {}

impl Stored for Bookmark {}

fn bookmark_folder(scope: &str) -> String {
    format!("archive/marked/{}", digest(scope))
}

impl StateStore {
    /// What an archive knows this job by. The first to ask makes it up.
    pub(crate) async fn job_id(&self) -> Result<String> {
        let proposal = Identity { job: format!("{:032x}", fastrand::u128(..)) };
        Ok(self.get_or_create(&numbered("archive/job", 0), proposal).await?.job)
    }

    /// All partitions of `scope` that end by this time have their markers.
    pub(crate) async fn marked_until(&self, scope: &str) -> Result<Option<i64>> {
        Ok(self.numbers(&bookmark_folder(scope)).await?.last().and_then(|time| (*time).try_into().ok()))
    }

    pub(crate) async fn note_marked_until(&self, scope: &str, time: i64) -> Result<()> {
        let Ok(number) = time.try_into() else { return Ok(()) };
        let folder = bookmark_folder(scope);
        self.create(&numbered(&folder, number), &Bookmark {}).await?;
        let mut earlier = self.numbers(&folder).await?;
        earlier.pop();
        self.prune(&folder, &earlier).await
    }
}
