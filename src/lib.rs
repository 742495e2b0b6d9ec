//! An Amazon Kinesis consumer with key order, watermarks, and snapshots that restore at any parallelism.
//!
//! A `Job` runs what the binary runs, with a built-in sink or with [one of your own](sink). Its parts also work alone.
//!
//! A [`Fetcher`] reads the shards of one [`Subtask`] and keeps its positions in a [`StateStore`]. A [`dmux`] stage fans
//! its records out to many workers in key order. A position moves only when the sink has taken the record.
//!
//! ```no_run
//! use shardmux::dmux::{Dmux, DmuxSettings, Failure, Sink};
//! use shardmux::{Fetcher, Record, SourceSettings, StateStore};
//!
//! #[derive(Clone)]
//! struct Billing;
//!
//! impl Sink<Record> for Billing {
//!     async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
//!         println!("{:?}: {} bytes", record.key(), record.data().len());
//!         Ok(())
//!     }
//! }
//!
//! # async fn run() -> shardmux::Result<()> {
//! let store = StateStore::folder("state")?;
//! let fetcher = Fetcher::builder(store).source(SourceSettings::for_stream("orders")).start().await?;
//! Dmux::new(DmuxSettings::with_size(64)).connect(fetcher, Billing)?.join().await
//! # }
//! ```
//!
//! Traits that return boxed futures are implemented with the re-exported [`macro@async_trait`], and hooks fail
//! with the re-exported [`anyhow`].
//!
//! # Features
//!
//! - `cli` (default): the `shardmux` binary. Turn default features off in a library.
//! - `job` (default): `Job`, with the settings, the built-in sinks and the admin server.
//! - `iceberg` (default): the Iceberg sink.
//! - `parquet` (default): Parquet files in the archive.
//! - `postgres` (default): the PostgreSQL sink.
//! - `emulator`: an embedded Kinesis endpoint for tests.

#![deny(unsafe_code)]
#![warn(missing_docs)]
// Some of the crate's own plumbing serves only the binary.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod codec;
pub mod dmux;
#[cfg(feature = "emulator")]
pub mod emulator;
mod fetcher;
mod fleet;
#[cfg(feature = "job")]
mod job;
mod memory;
mod record;
mod sideline;
pub mod sink;
#[cfg(feature = "job")]
mod sinks;
mod source;
mod state;
#[cfg(test)]
mod testing;
pub mod util;

pub use anyhow;
pub use async_trait::async_trait;
pub use aws_config::SdkConfig;
pub use fetcher::{
    Assigner, Deserializer, Fetched, Fetcher, FetcherBuilder, FetcherHandle, Lineage, OnDataLoss, OutOfRange,
    ShardAssigner, SnapshotSettings, SourceSettings, WatermarkAssigner, WatermarkSettings, WatermarkTracker,
};
pub use fleet::FleetSettings;
#[cfg(feature = "job")]
#[doc(hidden)]
pub use job::test_support;
#[cfg(feature = "job")]
pub use job::{Ending, Job, JobBuilder};
pub use record::{
    Checkpoint, Event, Position, Progress, RawRecord, Record, SequenceNumber, Shard, Snapshot, StartFrom, Subtask,
};
pub use schemars;
pub use sideline::{ParkedRecord, Selection, StoreSideline};
pub use source::decode::DecodeStep;
pub use source::{Listing, ReadError, ReadFrom, Reading, RecordPublisher, ShardReader};
pub use state::{JobState, StateStore, Storage};
pub use util::{Error, ErrorKind, Result};
