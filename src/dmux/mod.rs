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

mod distributor;
mod fixed;
mod gate;
mod handle;
mod outlets;
mod ready;
mod retry;
mod settings;
mod sideline;
mod sink;
mod source;
mod stage;

pub use distributor::{Distributor, Fnv1a, Hash, Hasher, KeyOrdered, RoundRobin};
pub use fixed::FixedBatchSource;
pub(crate) use handle::Stats;
pub use handle::{Dmux, DmuxHandle};
pub use settings::{DistributorType, DmuxSettings, SidelineSettings};
pub use sideline::{Cause, Sideline};
pub(crate) use sink::Verdict;
pub use sink::{Failure, Sink};
pub use source::{BatchId, Flow, Item, Source};
