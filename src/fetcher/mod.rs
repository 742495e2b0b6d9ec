//! Reads streams: discovery for the process, a coordinator for each subtask, and a task for each shard.

mod builder;
mod by_shard;
mod clock;
mod control;
mod discovery;
mod diversion;
mod goal;
mod handle;
mod health;
mod hooks;
mod launcher;
mod lease;
mod preflight;
mod process;
mod settings;
pub(crate) mod shard;
mod shard_sink;
mod source;
mod subtask;

pub use builder::FetcherBuilder;
pub(crate) use control::{Control, Phase};
pub(crate) use discovery::first_listings;
pub(crate) use goal::cutter::ARRIVAL_DISORDER_MS;
pub use handle::FetcherHandle;
pub(crate) use handle::SubtaskReport;
pub use hooks::{Deserializer, WatermarkAssigner, WatermarkTracker};
pub(crate) use launcher::{Launched, Launcher};
pub(crate) use lease::Lease;
pub(crate) use preflight::retry_briefly;
pub(crate) use process::Process;
pub use settings::{OutOfRange, SnapshotSettings, SourceSettings, WatermarkSettings};
pub(crate) use shard::ledger::AckToken;
pub use shard::loss::OnDataLoss;
pub(crate) use shard::loss::fit_start_to_retention;
pub(crate) use shard::state::ShardReport;
pub(crate) use shard_sink::{OpenShard, ShardSink, Slice};
pub use source::{Fetched, Fetcher};
pub use subtask::assigner::{Assigner, ShardAssigner};
pub(crate) use subtask::completion::on_time_settled_before;
pub(crate) use subtask::handle::{RECORD_WEIGHT, SubtaskHandle};
pub use subtask::lineage::Lineage;

#[cfg(all(test, feature = "emulator"))]
mod tests;
