//! Fans one [`Source`] out to many workers, each with its own clone of a [`Sink`], in key order.
//!
//! ```
//! use shardmux::dmux::{Dmux, DmuxSettings, Failure, FixedBatchSource, Sink};
//!
//! #[derive(Clone)]
//! struct Print;
//!
//! impl Sink<String> for Print {
//!     async fn consume(&mut self, word: &String) -> Result<(), Failure> {
//!         println!("{word}");
//!         Ok(())
//!     }
//! }
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let words = FixedBatchSource::new(2, ["to", "be", "or"].map(String::from));
//! Dmux::new(DmuxSettings::with_size(4)).connect(words, Print)?.join().await
//! # }).unwrap();
//! ```

mod builder;
mod circuit_breaker;
mod distributor;
mod failure;
mod fixed;
mod handle;
mod item;
mod key_queues;
mod parking;
mod rate;
mod ready;
mod retry;
mod scheduler;
mod scheduler_host;
mod settings;
mod side_tasks;
mod sideline;
mod sink;
mod source;
mod source_control;
mod stage;
mod stage_host;
mod stats;
mod timers;
mod workers;

pub use builder::Dmux;
pub use distributor::{Distributor, Fnv1a, Hash, Hasher, KeyOrdered, RoundRobin};
pub use failure::Failure;
pub(crate) use failure::FailureKind;
pub use fixed::FixedBatchSource;
pub use handle::DmuxHandle;
pub use item::Item;
pub(crate) use rate::RateLimit;
pub use settings::{DistributorType, DmuxSettings, SidelineSettings};
pub(crate) use side_tasks::retry_forever;
pub use sideline::{Cause, Sideline};
pub use sink::Sink;
pub use source::{BatchId, Flow, Source};
pub(crate) use source_control::{PurgeRequest, SourceControl, SourceControlHandle};
pub(crate) use stage::{Command, Request};
pub(crate) use stage_host::{warn_of_followers, warn_of_parking};
pub(crate) use stats::Stats;
