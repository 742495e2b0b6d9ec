//! A job's stored state: snapshots, generations, start times and parked records.

mod archive;
mod bucket;
mod conditional;
mod decodings;
mod deletions;
mod format;
mod generation;
mod loader;
mod members;
mod names;
mod objects;
pub(crate) mod parked;
pub(crate) mod replays;
mod series;
mod start;
mod store;
mod writer;

pub(crate) use bucket::Bucket;
pub(crate) use conditional::{Found, create_and_verify};
pub(crate) use loader::Loader;
pub(crate) use members::{Census, new_member_id};
pub(crate) use names::digest;
pub(crate) use series::{ListPage, Naming, list_ends_of_series};
pub use store::{StateStore, Storage};
pub(crate) use writer::{Members, Writer};
