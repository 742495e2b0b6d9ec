//! The epochs of a job's `source.decode`. A job that has never decoded anything stores none.

use std::sync::Arc;

use super::StateStore;
use super::names::{DECODINGS, SNAPSHOTS, SUBTASKS, numbered};
use crate::record::Decoding;
use crate::util::Result;

impl StateStore {
    /// Lets a new job begin with `steps` as its epoch 0. Call it before the first claim.
    pub(crate) async fn begin_decoding(&self, steps: &Arc<str>) -> Result<()> {
        if !steps.is_empty() && self.list_ends(SUBTASKS, SNAPSHOTS).await?.is_empty() {
            self.create(&numbered(DECODINGS, 0), &Decoding { epoch: 0, steps: steps.clone() }).await?;
        }
        Ok(())
    }

    /// The epoch to read `steps` in: that of `latest` if it has them, and else a new one.
    pub(crate) async fn get_or_create_decoding(&self, steps: &Arc<str>, mut latest: Decoding) -> Result<Decoding> {
        while latest.steps != *steps {
            let next = Decoding { epoch: latest.epoch + 1, steps: steps.clone() };
            latest = self.get_or_create(&numbered(DECODINGS, next.epoch), next).await?;
            if latest.steps == *steps {
                tracing::warn!(
                    "source.decode has changed, so some records may come again, and offsets move on by a trillion"
                );
            }
        }
        Ok(latest)
    }
}
