//! A job's stored state: snapshots, generations, start times and parked records.

mod archive;
mod bucket;
mod bucket_region;
mod conditional;
mod decodings;
mod deletions;
mod format;
mod generation;
mod identity;
mod loader;
mod members;
mod names;
mod objects;
pub(crate) mod parked;
mod register;
pub(crate) mod replays;
mod retry;
mod series;
mod start;
mod store;
mod until;
mod writer;

pub(crate) use bucket::Bucket;
pub(crate) use conditional::{Found, create_and_verify};
pub(crate) use loader::Loader;
pub(crate) use members::{Census, new_member_id};
pub(crate) use names::digest;
pub(crate) use objects::resolve_path;
pub(crate) use retry::retry_for;
pub(crate) use series::{ListPage, Naming, list_ends_of_series};
pub use store::{StateStore, Storage};
pub(crate) use until::SharedUntil;
pub(crate) use writer::{Members, Writer};
