//! One model of a job's health, for the table, the JSON, `--check` and the admin server.

mod commands;
pub(crate) mod model;
mod own;
mod problems;
mod shard;
mod view;

pub(crate) use commands::Commands;
pub(crate) use model::JobStatus;
pub(crate) use own::OwnStatus;
pub(crate) use shard::{ShardStatus, WITHHELD};
pub(crate) use view::JobView;
