//! One model of a job's health, for the table, the JSON, `--check` and the admin server.

pub(crate) mod model;
mod problems;
mod shard;
mod view;

pub(crate) use model::JobStatus;
pub(crate) use shard::{ShardStatus, WITHHELD};
pub(crate) use view::JobView;
