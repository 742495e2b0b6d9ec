//! The `CREATE TABLE` for a sample of records.

use super::names::{LONGEST_NAME, TableName, quote};
use super::sql_type::SqlType;
use crate::sinks::columns::{ColumnType, InferredColumn, Sample, Source};

const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

/// Later records may be unlike the sample, so fractions get `numeric`, and nested values `jsonb`.
fn type_of(column: &InferredColumn) -> String {
    match &column.kind {
        ColumnType::List(_) => SqlType::json().sql(),
        kind if column.is_number && *kind != ColumnType::Int64 => "numeric".into(),
        kind => SqlType::of_column(kind).sql(),
    }
}

/// In lower case, which a query need not quote. A column takes its field in any case.
fn name_of(field: &str) -> String {
    quote(&field.to_ascii_lowercase())
}

pub(crate) fn create_table(table: &TableName, sample: &Sample) -> String {
    let mut lines = Vec::new();
    if sample.key_names.is_empty() {
        lines.extend(["_key text".to_owned(), "_time timestamptz".to_owned()]);
    }
    let mut is_whole = sample.objects > 0 && !sample.lacks_fields;
    for column in sample.columns() {
        let name = column.name.to_ascii_lowercase();
        let is_usable = (1..=LONGEST_NAME).contains(&name.len())
            && !name.contains(char::is_control)
            && !SYSTEM_COLUMNS.contains(&name.as_str())
            && Source::for_name(&name).is_in_data();
        if is_usable {
            lines.push(format!("{} {}", name_of(&name), type_of(&column)));
        } else {
            tracing::warn!("no column can have the name {:?}, so that field is only in _data", column.name);
            is_whole = false;
        }
    }
    if !is_whole {
        lines.push(format!("_data {}", if sample.objects > 0 { "jsonb" } else { "bytea" }));
    }
    if !sample.key_names.is_empty() {
        let keys: Vec<_> = sample.key_names.iter().map(|name| name_of(name)).collect();
        lines.push(format!("PRIMARY KEY ({})", keys.join(", ")));
    }
    format!("CREATE TABLE {table} (\n    {}\n);", lines.join(",\n    "))
}
