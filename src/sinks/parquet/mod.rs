//! Writes Parquet files from typed values, for the archive and for Iceberg.
#![cfg_attr(not(feature = "iceberg"), allow(dead_code, unused_imports))]

mod huge;
mod leaves;
mod schema;
mod writer;

pub(super) use leaves::has_forbidden_null;
pub(super) use schema::{FieldHead, field};
pub(super) use writer::{FinishedFile, ParquetWriter, VALUES_AT_ONCE};
