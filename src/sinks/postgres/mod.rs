//! Exactly once into PostgreSQL. One transaction moves the shards' positions, parks what must be parked, and writes the rows.
//!
//! 1. The table is described before and after each write, so that a column that is added or changed counts at once.
//! 2. All values are encoded before the transaction begins, so that it holds its locks only while the server works.
//! 3. Only the unnamed statement and `SET LOCAL` are used, so that a pooler may change the session between transactions.

mod batch;
mod connection;
mod create_table;
mod database;
mod factory;
mod failure;
mod names;
mod positions;
mod settings;
mod sideline;
mod sideline_table;
mod sink;
mod sql_type;
mod statements;
mod table;
mod text_array;
mod tls;
mod url;

pub(crate) use create_table::create_table;
pub(crate) use names::TableName;
pub(crate) use settings::PostgresSettings;
