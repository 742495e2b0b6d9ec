//! The schema of a table that we create, and the columns that we add to one that exists.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::metadata::Metadata;
use super::schema::{RESCUED, primitive_name};
use crate::sinks::columns::{Column, ColumnType, OWN_NAMES, Source, TableType};
use crate::{Error, Result};

pub(super) struct NewSchema {
    pub json: Value,
    pub last_column_id: i32,
}

/// It has the record's place, key and time, and `columns`, or the whole record if there are none.
pub(super) fn schema_of_new_table(columns: &[Column]) -> Result<NewSchema> {
    let mut all = Vec::new();
    for (name, source) in OWN_NAMES {
        let is_listed = columns.iter().any(|column| column.name.eq_ignore_ascii_case(name));
        if !is_listed && (columns.is_empty() || !matches!(source, Source::Data)) {
            all.push(Column { name: name.into(), source, kind: None });
        }
    }
    all.extend_from_slice(columns);
    let mut schema = NewSchema { json: json!({"type": "struct", "schema-id": 0, "fields": []}), last_column_id: 0 };
    schema.add_missing(&all, &[])?;
    Ok(schema)
}

/// None if the table has all of `columns`, and `_rescued`.
pub(super) fn schema_with_missing_columns(metadata: &Metadata, columns: &[Column]) -> Result<Option<NewSchema>> {
    // Some catalogs leave nested fields out of `last-column-id`. An id that is used twice would spoil the table.
    let last_column_id = metadata.schemas.iter().map(highest_field_id).fold(metadata.last_column_id, i32::max);
    let mut schema = NewSchema { json: metadata.schema()?.clone(), last_column_id };
    let partition_fields = metadata.partition_specs.iter().flat_map(|spec| &spec.fields);
    schema.add_missing(columns, &Vec::from_iter(partition_fields.map(|field| field.name.as_str())))?;
    let highest_id = metadata.schemas.iter().filter_map(|schema| schema["schema-id"].as_i64()).max();
    schema.json["schema-id"] = (highest_id.unwrap_or(0) + 1).into();
    Ok((schema.last_column_id > last_column_id).then_some(schema))
}

fn highest_field_id(json: &Value) -> i32 {
    let own =
        ["id", "element-id", "key-id", "value-id"].into_iter().filter_map(|key| json[key].as_i64()?.try_into().ok());
    let types = ["type", "element", "key", "value"].into_iter().filter_map(|key| json.get(key));
    let inner = types.chain(json["fields"].as_array().into_iter().flatten());
    own.chain(inner.map(highest_field_id)).max().unwrap_or(0)
}

/// Readers know a nested field by its names joined with dots, and cannot load a table in which two have the same.
fn repeated_full_name(kind: &Value, prefix: &str, seen: &mut BTreeSet<String>) -> Option<String> {
    let members = kind["fields"].as_array().into_iter().flatten();
    let members = members.filter_map(|member| Some((member["name"].as_str()?, &member["type"])));
    let parts = ["element", "key", "value"].into_iter().filter_map(|part| Some((part, kind.get(part)?)));
    members.chain(parts).find_map(|(name, inner)| {
        let full_name = format!("{prefix}{name}");
        if !seen.insert(full_name.clone()) {
            return Some(full_name);
        }
        repeated_full_name(inner, &format!("{full_name}."), seen)
    })
}

fn type_of(column: &Column) -> Result<ColumnType> {
    match (&column.kind, &column.source) {
        (Some(kind), _) => Ok(kind.clone()),
        (None, Source::Subsequence) => Ok(ColumnType::Int64),
        (None, Source::Time) => Ok(ColumnType::Timestamp),
        (None, source) if !source.is_in_data() => Ok(ColumnType::String),
        _ => Err(Error::setting(
            "sink.columns",
            format_args!("{:?} needs a type, since the table lacks it", column.name),
        )),
    }
}

impl NewSchema {
    fn add_missing(&mut self, columns: &[Column], partition_names: &[&str]) -> Result<()> {
        let refuse = |name: &str, other: &str| {
            Error::setting("sink.columns", format_args!("{name:?} is also the name of {other}; choose another"))
        };
        let mut fields = self.json["fields"].as_array().cloned().unwrap_or_default();
        let names: Vec<_> = fields.iter().filter_map(|field| field["name"].as_str()).map(str::to_lowercase).collect();
        let rescued =
            Column { name: RESCUED.into(), source: Source::Data, kind: Some(ColumnType::Table(TableType::Binary)) };
        for column in columns.iter().chain([&rescued]) {
            if names.contains(&column.name.to_lowercase()) {
                continue;
            }
            if partition_names.contains(&column.name.as_str()) {
                return Err(refuse(&column.name, "one of the table's partition fields"));
            }
            fields.push(self.field(&column.name, &type_of(column)?));
        }
        self.json["fields"] = fields.into();
        match repeated_full_name(&self.json, "", &mut BTreeSet::new()) {
            Some(name) => Err(refuse(&name, "a nested field")),
            None => Ok(()),
        }
    }

    fn next_id(&mut self) -> i32 {
        self.last_column_id += 1;
        self.last_column_id
    }

    fn field(&mut self, name: &str, kind: &ColumnType) -> Value {
        json!({"id": self.next_id(), "name": name, "required": false, "type": self.type_json(kind)})
    }

    fn type_json(&mut self, kind: &ColumnType) -> Value {
        match kind {
            ColumnType::List(element) => json!({
                "type": "list", "element-id": self.next_id(), "element-required": false, "element": self.type_json(element),
            }),
            ColumnType::Map(value) => json!({
                "type": "map", "key-id": self.next_id(), "key": "string",
                "value-id": self.next_id(), "value-required": false, "value": self.type_json(value),
            }),
            ColumnType::Struct(members) => {
                let fields: Vec<_> = members.iter().map(|member| self.field(&member.name, &member.kind)).collect();
                json!({"type": "struct", "fields": fields})
            }
            plain => primitive_name(plain).into(),
        }
    }
}
