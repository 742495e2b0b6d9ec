//! What the fetcher may still do with records that wait in the stage: purge them, and move them in memory.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use tokio::sync::oneshot;

use super::sideline::Sideline;
use crate::record::ShardSession;

/// Asks the stage to drop the items of cancelled sessions. It is dropped once none of them is in flight any more.
pub(crate) type PurgeRequest = oneshot::Sender<()>;

#[async_trait]
pub(crate) trait SourceControl<T: Sync>: Send + Sync {
    /// The session that `item`, and with it its whole batch, belongs to.
    fn session_of(&self, item: &T) -> Arc<ShardSession>;

    /// Gets all the unsettled items of a batch, in order, and may swap them for copies that hold less memory.
    fn repack(&self, _items: &mut [T]) {}

    /// Asks for items beyond the byte budget, or with `false` for an end to that. Keys that all fail may fill it.
    fn read_further(&self, _is_needed: bool) {}

    /// The keys that earlier runs have parked, for a stage that parks none itself.
    fn stored_sideline(&self) -> Option<Arc<dyn Sideline<T>>> {
        None
    }

    /// The stage starts no more deliveries, and waits for those in flight until `deadline`.
    fn begin_stop(&self, deadline: Instant);

    /// It is false, for one, while another process may have the shards. It is asked at the last moment before deliveries start.
    fn allows_delivery(&self) -> bool;

    async fn next_purge(&self) -> PurgeRequest;
}

/// Keeps [`SourceControl`] out of the public interface.
pub struct SourceControlHandle<T: Sync>(pub(crate) Arc<dyn SourceControl<T>>);
