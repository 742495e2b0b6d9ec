//! A job's stored state: snapshots, generations, start times and parked records.

mod generation;
mod job;
mod objects;
pub(crate) mod parked;
mod start;
mod store;
mod writer;

pub(crate) use generation::Generation;
pub use job::JobState;
pub(crate) use job::{Loader, merge_into};
pub(crate) use start::StreamStart;
pub use store::{StateStore, Storage};
pub(crate) use writer::Writer;
