//! Parquet's typed columns: which there are, and what of a record's JSON fits into each.
#![cfg_attr(not(feature = "parquet"), allow(dead_code))]

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::body::HUGE_RECORD;
use crate::codec::event_time::TimeReader;
use crate::codec::pointer::{Pointer, text_of};
use crate::util::lenient;
use crate::util::lenient::choice;

const MOST_COLUMNS: usize = 1000;
/// The years 1 to 9999, in epoch milliseconds. Their first and last days often stand for "never" and "for ever".
const YEARS: RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

/// Every Parquet file begins with these columns.
pub(super) const OWN_COLUMNS: [&str; 7] = ["stream", "shard", "sequence", "subsequence", "key", "timestamp", "data"];

/// By the column's name in lower case, since query engines do not tell names apart by case.
pub(super) type Types = BTreeMap<String, String>;

choice! {
    pub(super) enum ColumnType {
        #[default]
        String = "string",
        Int64 = "int64",
        Double = "double",
        Boolean = "boolean",
        Timestamp = "timestamp",
    }
}

#[derive(Clone, Debug)]
pub(super) struct Column {
    pub name: String,
    pointer: Pointer,
    pub kind: ColumnType,
}

#[derive(Debug, PartialEq)]
pub(super) enum Cell<'a> {
    Bytes(&'a [u8]),
    Text(Cow<'a, str>),
    /// A whole number, or a time in epoch milliseconds.
    Whole(i64),
    Double(f64),
    Boolean(bool),
}

impl Column {
    /// None if the value is missing or does not fit. Producers often quote numbers, so quotes make no difference.
    pub fn read<'a>(&self, data: &'a [u8], times: &TimeReader) -> Option<Cell<'a>> {
        let json = self.pointer.find(data)?;
        // The column `data` has the value all the same.
        if json.len() > HUGE_RECORD {
            return None;
        }
        match (self.kind, json) {
            (ColumnType::String, Cow::Borrowed(json)) => text_of(json).map(Cell::Text),
            (ColumnType::String, Cow::Owned(json)) => Some(Cell::Text(text_of(&json)?.into_owned().into())),
            (ColumnType::Int64, json) => whole_number(&text_of(&json)?).map(Cell::Whole),
            (ColumnType::Double, json) => {
                text_of(&json)?.parse().ok().filter(|number: &f64| number.is_finite()).map(Cell::Double)
            }
            (ColumnType::Boolean, json) => boolean(&text_of(&json)?).map(Cell::Boolean),
            (ColumnType::Timestamp, json) => times.read(&json).filter(|time| YEARS.contains(time)).map(Cell::Whole),
        }
    }
}

fn boolean(text: &str) -> Option<bool> {
    match text {
        _ if text == "1" || text.eq_ignore_ascii_case("true") => Some(true),
        _ if text == "0" || text.eq_ignore_ascii_case("false") => Some(false),
        _ => None,
    }
}

/// Also `3.0` and `1e3`, as far as a double holds whole numbers exactly.
fn whole_number(text: &str) -> Option<i64> {
    let is_exact = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    text.parse().ok().or_else(|| text.parse().ok().filter(is_exact).map(|number: f64| number as i64))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Given {
    name: String,
    pointer: String,
    #[serde(rename = "type")]
    kind: ColumnType,
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Column>, D::Error> {
    let documents = lenient::documents(deserializer)?;
    if documents.len() > MOST_COLUMNS {
        return Err(D::Error::custom(format_args!("may name at most {MOST_COLUMNS} columns")));
    }
    let mut names: BTreeSet<String> = OWN_COLUMNS.map(Into::into).into();
    let numbered = documents.iter().zip(1..).map(|(document, number): (_, usize)| {
        parse(document, &mut names).map_err(|problem| D::Error::custom(format_args!("column {number}: {problem}")))
    });
    numbered.collect()
}

/// `names` are in lower case, since Athena and DuckDB do not tell names apart by case.
fn parse(document: &str, names: &mut BTreeSet<String>) -> Result<Column, String> {
    let Given { name, pointer, kind } = serde_json::from_str(document)
        .and_then(serde_json::from_value)
        .map_err(|cause| format!("{cause}; write {{name = \"cents\", pointer = \"/cents\", type = \"int64\"}}"))?;
    if name.is_empty() || name.contains(char::is_control) {
        return Err(format!("{name:?} cannot be a column's name"));
    }
    if !names.insert(name.to_lowercase()) {
        return Err(format!("the name {name:?} is taken; every file has {}", OWN_COLUMNS.join(", ")));
    }
    let pointer =
        Pointer::parse(&pointer).ok_or_else(|| format!("{pointer:?} is no JSON pointer such as \"/cents\""))?;
    Ok(Column { name, pointer, kind })
}
