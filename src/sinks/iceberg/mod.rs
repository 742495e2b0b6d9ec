//! Appends to an Iceberg table of format 2, exactly once and without a leader.
//!
//! 1. Records are staged in one Parquet file for each partition, across all shards (`file_set.rs`, `uploads.rs`).
//! 2. A commit loads the table, and compares the positions in it with those that the files begin at (`positions.rs`).
//! 3. It adds a snapshot with the files and the new positions, only if the table is still the one that was loaded
//!    (`append.rs`). If another writer was first, it goes back to step 2.
//!
//! So a writer that was frozen finds other positions, and stores nothing. After an answer that is lost, no file is
//! deleted, and the positions tell what happened.

mod append;
mod avro;
mod catalog;
mod cleanup;
mod data_file;
mod datum;
mod expiry;
mod factory;
mod file_catalog;
mod file_set;
mod layout;
mod locations;
mod manifest;
mod manifest_list;
mod merging;
mod metadata;
mod new_columns;
mod partition;
mod positions;
mod rest_catalog;
mod rest_client;
mod schema;
mod settings;
mod sink;
mod table;
mod uploads;
mod versions;

pub(crate) use settings::IcebergSettings;

#[cfg(test)]
mod tests;
