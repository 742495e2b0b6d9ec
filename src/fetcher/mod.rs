//! Reads streams: discovery for the process, a coordinator for each subtask, and a task for each shard.

mod builder;
mod clock;
mod control;
mod discovery;
mod goal;
mod handle;
mod health;
mod hooks;
mod launcher;
mod lease;
mod preflight;
mod settings;
pub(crate) mod shard;
mod source;
mod subtask;

pub use builder::FetcherBuilder;
pub(crate) use clock::Clock;
pub(crate) use control::{Control, Phase};
pub(crate) use discovery::first_listings;
pub(crate) use goal::{ARRIVAL_DISORDER_MS, Arrivals};
pub use handle::FetcherHandle;
pub(crate) use handle::SubtaskReport;
pub(crate) use health::Health;
pub use hooks::{Deserializer, WatermarkAssigner, WatermarkTracker};
pub(crate) use launcher::{Launched, Launcher};
pub(crate) use lease::Lease;
pub(crate) use settings::FetcherSettings;
pub use settings::{OutOfRange, SnapshotSettings, SourceSettings, WatermarkSettings};
pub(crate) use shard::consumer::{REVOCATION_GRACE, ShardConsumer, ShardInbox, StopCause, StopSignal};
pub(crate) use shard::feed::{Queued, ShardMessage};
pub use shard::handle::{SessionId, ShardHandle};
pub use shard::ledger::AckToken;
pub use shard::loss::OnDataLoss;
pub(crate) use shard::loss::fit_start_to_retention;
pub(crate) use shard::state::{ShardReport, SinkWait};
pub use source::{Fetched, Fetcher};
pub use subtask::assigner::{Assigner, ShardAssigner};
pub(crate) use subtask::completion::on_time_settled_before;
pub(crate) use subtask::destination::DestinationPositions;
pub(crate) use subtask::handle::{RECORD_WEIGHT, SubtaskHandle, replaced_by_reset};
pub use subtask::lineage::Lineage;
pub(crate) use subtask::ownership::DestinationView;

#[cfg(all(test, feature = "emulator"))]
mod tests;
pub(crate) use shard::stall::Settling;
