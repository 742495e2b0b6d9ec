//! For a sink that keeps the positions itself. Its own outrank those in the snapshots.

use std::sync::Arc;

use async_trait::async_trait;

use super::ownership::DestinationView;
use crate::record::StreamStart;
use crate::source::Listed;
use crate::state::JobState;
use crate::util::Result;

#[async_trait]
pub(crate) trait DestinationPositions: Send + Sync {
    /// Comes before a subtask reads anything, and needs only the state's store. `listings` and `starts` go together.
    async fn prepare(&self, state: &JobState, listings: &[Arc<Listed>], starts: &[StreamStart]) -> Result<()>;

    /// Reads the positions, and puts them in the place of those in `state`.
    async fn apply_to(&self, state: &mut JobState) -> Result<DestinationView>;

    /// Waits until [`DestinationView::restores`] is above `seen`, and gives it. It is safe to cancel.
    async fn restored_after(&self, seen: u64) -> u64;
}
