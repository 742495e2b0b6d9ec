//! From a record to typed values, for every sink that has columns.
//!
//! `source.rs` says what a column takes, `fields.rs` finds that in a record, and `field.rs` reads it as a type.
//! No value is cut, rounded or guessed. One that does not fit is a [`Misfit`], and the sink decides what follows.
#![cfg_attr(not(all(feature = "iceberg", feature = "postgres")), allow(dead_code, unused_imports))]

mod column_type;
mod dynamodb;
mod field;
mod fields;
mod inference;
mod misfits;
mod number;
mod settings;
mod source;
mod value;

pub(crate) use column_type::{ColumnType, Member, TableType};
pub(crate) use dynamodb::Change;
pub(crate) use field::{Field, Misfit};
pub(crate) use fields::{FieldReader, Row};
pub(crate) use inference::{InferredColumn, Sample};
pub(crate) use misfits::MisfitCounter;
pub(crate) use settings::{Column, deserialize};
pub(crate) use source::{OWN_NAMES, Source};
pub(crate) use value::Value;

#[cfg(test)]
mod tests;
