//! Stores each record exactly once, in files. The file is the commit:
//!
//! 1. A record's partition depends on the record alone ([`partition`]), under a layout that cannot change while a
//!    record may be read again ([`layout`]).
//! 2. The files of one shard in one partition form a numbered *chain*, and each file tells where it ends ([`chain`]).
//! 3. A writer leaves out what the chain's last file covers, and stores the rest under the next number, only if that
//!    name is free ([`writer`]).
//! 4. A record is settled once a stored file covers it. Snapshots only say where reading goes on.
//!
//! Each file begins after its predecessor's end, and a number has one winner. So a kill, a lost answer or a second
//! writer can only make a chain longer.

mod batch;
mod body;
mod buffer_pool;
mod chain;
mod column_types;
mod factory;
mod layout;
mod lines;
mod markers;
mod moved;
mod names;
#[cfg(feature = "parquet")]
mod parquet;
mod partition;
mod period;
mod settings;
mod shared;
mod sink;
mod state;
mod template;
mod times;
mod writer;

pub(crate) use settings::ArchiveSettings;

#[cfg(test)]
mod tests;
