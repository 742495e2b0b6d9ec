//! `sink.columns`.

use std::collections::BTreeSet;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::column_type::ColumnType;
use super::source::Source;
use crate::codec::pointer::Pointer;
use crate::util::lenient;

pub(super) const MOST_COLUMNS: usize = 1000;

#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub name: String,
    pub source: Source,
    /// None is enough for a table that has its own types.
    pub kind: Option<ColumnType>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    pointer: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Column>, D::Error> {
    let documents = lenient::documents(deserializer)?;
    if documents.len() > MOST_COLUMNS {
        return Err(D::Error::custom(format_args!("may name at most {MOST_COLUMNS} columns")));
    }
    let mut names = BTreeSet::new();
    let numbered = documents.iter().zip(1..).map(|(document, number): (_, usize)| {
        parse(document, &mut names).map_err(|problem| D::Error::custom(format_args!("column {number}: {problem}")))
    });
    numbered.collect()
}

/// `names` are in lower case, since Athena and DuckDB do not tell names apart by case.
fn parse(document: &str, names: &mut BTreeSet<String>) -> Result<Column, String> {
    let Entry { name, pointer, kind } = serde_json::from_str(document)
        .and_then(serde_json::from_value)
        .map_err(|cause| format!("{cause}; write {{name = \"cents\", pointer = \"/cents\", type = \"int64\"}}"))?;
    if name.is_empty() || name.contains(char::is_control) {
        return Err(format!("{name:?} cannot be a column's name"));
    }
    if !names.insert(name.to_lowercase()) {
        return Err(format!("the name {name:?} is taken by an earlier column"));
    }
    let source = match pointer {
        Some(text) => Source::Pointer(
            Pointer::parse(&text).ok_or_else(|| format!("{text:?} is no JSON pointer such as \"/cents\""))?,
        ),
        None => Source::for_name(&name),
    };
    Ok(Column { name, source, kind: kind.as_deref().map(str::parse).transpose()? })
}
