//! KCL record processors, over the MultiLangDaemon protocol: one child for each shard.

mod checkpoints;
mod dialect;
mod messages;
mod processor;
pub(crate) mod sink;

pub(crate) use sink::{KclSettings, KclSink};
