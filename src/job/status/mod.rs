//! One model of a job's health, for the table, the JSON, `--check` and the admin server.

pub(crate) mod model;
mod problems;
mod view;

pub(crate) use model::{JobStatus, ShardStatus};
pub(crate) use problems::WITHHELD;
pub(crate) use view::JobView;
