//! Where records go. A sink implements one of three traits, and each trait has a driver.
//!
//! | Trait | Gets | Settles |
//! |---|---|---|
//! | [`Sink`] | Batches on any worker, in key order | By returning |
//! | [`ShardSink`] | One shard's records in order, between open and close | When it says so |
//! | [`TransactionalSink`] | Records of many shards, in one transaction | By committing them with their positions |
//!
//! [`AnySink`] hands one to a job. A sink that is chosen by `sink.type` also has [`SinkSettings`], which build it.

mod any;
pub mod aws;
mod checkpoints;
mod context;
mod diversion;
mod driver;
mod factory;
mod gate;
mod metrics;
mod progress;
mod shard;
mod shard_driver;
mod sideline;
mod slice;
mod supervisor;
mod transactional;

pub(crate) use context::AwsAccess;
pub(crate) use driver::{Connection, Delivery, ReplayPlan};

pub use crate::dmux::{Failure, Sink};
pub use crate::fetcher::{AckToken, SessionId, ShardHandle};
pub use crate::memory::MemoryCost;
pub use crate::sideline::ParkedKey;
pub use crate::state::{EarlierRecords, SinkState, files};
pub use any::AnySink;
pub use checkpoints::{CheckpointTracker, OutOfRangeCheckpoint};
pub use context::{JobSignals, SinkContext};
pub use factory::{Location, SinkFactory, SinkProfile, SinkSettings, SinkType};
pub use metrics::{Counter, Metrics};
pub use progress::{Completeness, JobProgress};
pub use shard::{CloseReason, ShardSink, ShardSinkOptions};
pub use sideline::{RecordParts, SinkSideline};
pub use slice::Slice;
pub use transactional::{Commit, Move, ParkedCounts, Staged, Transaction, TransactionalOptions, TransactionalSink};
