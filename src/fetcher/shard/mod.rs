//! One shard's task: pacing, recovery, loss, building pages, and the ledger.

pub(crate) mod consumer;
pub(crate) mod context;
mod deaggregator;
pub(crate) mod feed;
pub(crate) mod handle;
pub(crate) mod ledger;
pub(crate) mod loss;
pub(crate) mod pacing;
pub(crate) mod page_builder;
pub(crate) mod payload_decoder;
mod recovery;
pub(crate) mod stall;
pub(crate) mod state;
pub(crate) mod table;
pub(crate) mod task;
pub(crate) mod throttle;
pub(crate) mod timestamps;
