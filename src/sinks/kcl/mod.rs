//! KCL record processors, over the MultiLangDaemon protocol: one child for each shard.

mod dialect;
mod messages;
mod processor;
pub(crate) mod sink;

pub(in crate::sinks) use sink::CHECKPOINT_TIMEOUT;
pub(crate) use sink::{KclSettings, start_word};
