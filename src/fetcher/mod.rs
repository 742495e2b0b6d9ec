//! One subtask's reader: discovery, assignment, lineage, shard tasks, ledgers, watermarks and snapshots.

mod assigner;
mod budget;
mod builder;
mod clock;
mod coordinator;
mod discovery;
mod event_time;
mod handle;
mod hooks;
mod ledger;
mod lineage;
mod pacer;
mod plan;
mod settings;
mod shard_task;
mod shared;
mod source;
mod stamper;
mod startup;
mod tracker;
mod unpacker;

pub use assigner::{Assigner, ShardAssigner};
pub use builder::FetcherBuilder;
pub(crate) use discovery::first_listings;
pub use handle::FetcherHandle;
pub use hooks::{Deserializer, WatermarkAssigner, WatermarkTracker};
pub use settings::{Lineage, OnDataLoss, OutOfRange, SnapshotSettings, SourceSettings, WatermarkSettings};
pub(crate) use shared::ShardReport;
pub(crate) use source::Runs;
pub use source::{Fetched, Fetcher};
