//! The tasks that carry out the `rules`: discovery for the process, a coordinator for each subtask, one for each shard.

mod builder;
mod by_shard;
mod clock;
mod control;
mod coordinator;
mod discovery;
mod diversion;
mod expander;
mod feed;
mod handle;
mod health;
mod hooks;
mod lane;
mod launcher;
mod leases;
mod pager;
mod preflight;
mod process;
mod readers;
mod reset_watch;
mod saver;
mod settings;
mod shard_sink;
mod shard_state;
mod shard_table;
mod shard_task;
mod source;
mod stamper;
mod subtask;
mod timekeeper;
mod tracker;
mod unpacker;
mod viewer;
mod waits;

pub use builder::FetcherBuilder;
pub(crate) use control::{Control, Phase};
pub(crate) use discovery::first_listings;
pub use handle::FetcherHandle;
pub(crate) use handle::SubtaskReport;
pub use hooks::{Deserializer, WatermarkAssigner, WatermarkTracker};
pub(crate) use launcher::{Launched, Launcher};
pub(crate) use preflight::patiently;
pub(crate) use process::Process;
pub use settings::{OutOfRange, SnapshotSettings, SourceSettings, WatermarkSettings};
pub(crate) use shard_sink::{OpenShard, ShardSink, Slice};
pub(crate) use shard_state::ShardReport;
pub use source::{Fetched, Fetcher};
pub(crate) use subtask::SubtaskHandle;

#[cfg(all(test, feature = "emulator"))]
mod tests;
