//! A job's stored state: snapshots, generations, start times and parked records.

mod bucket;
mod format;
mod generation;
mod loader;
mod names;
mod objects;
pub(crate) mod parked;
pub(crate) mod replays;
mod start;
mod store;
mod writer;

pub(crate) use loader::Loader;
pub use store::{StateStore, Storage};
pub(crate) use writer::Writer;
