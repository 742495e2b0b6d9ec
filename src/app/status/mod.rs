//! One model of a job's health, for the table, the JSON, `--check` and the admin server.

mod model;
mod problems;
mod table;
mod view;

pub(super) use model::{JobStatus, ShardStatus};
pub(super) use table::render;
pub(super) use view::JobView;

pub(super) use problems::WITHHELD;
