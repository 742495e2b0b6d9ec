//! A table's columns: from the JSON of its schema to our types and to Parquet's.

use parquet::schema::types::TypePtr;
use serde::Deserialize;
use serde_json::Value;

use super::metadata::{damaged, unsupported};
use crate::Result;
use crate::sinks::columns::{Column, ColumnType, Member, TableType};
use crate::sinks::parquet::FieldHead;

/// The column that keeps the whole of a record that does not fit.
pub(super) const RESCUED: &str = "_rescued";

const PRIMITIVES: [(&str, ColumnType); 12] = [
    ("string", ColumnType::String),
    ("long", ColumnType::Int64),
    ("double", ColumnType::Double),
    ("boolean", ColumnType::Boolean),
    ("date", ColumnType::Date),
    ("int", ColumnType::Table(TableType::Int32)),
    ("float", ColumnType::Table(TableType::Float)),
    ("binary", ColumnType::Table(TableType::Binary)),
    ("uuid", ColumnType::Table(TableType::Uuid)),
    ("time", ColumnType::Table(TableType::TimeOfDay)),
    ("timestamp", ColumnType::Table(TableType::Timestamp { has_zone: false })),
    ("timestamptz", ColumnType::Table(TableType::Timestamp { has_zone: true })),
];

/// A column, or a member of a struct.
pub(super) struct SchemaField {
    pub id: i32,
    pub name: String,
    pub kind: ColumnType,
    pub parquet: TypePtr,
    /// Empty unless it is a struct.
    pub members: Vec<SchemaField>,
}

#[derive(Deserialize)]
struct FieldJson {
    id: i32,
    name: String,
    #[serde(default)]
    required: bool,
    #[serde(rename = "type")]
    kind: Value,
}

/// The name that Iceberg has for a type that is not nested.
pub(super) fn primitive_name(kind: &ColumnType) -> Option<String> {
    match kind {
        ColumnType::Timestamp => Some("timestamptz".into()),
        ColumnType::Decimal { precision, scale } => Some(format!("decimal({precision}, {scale})")),
        _ => PRIMITIVES.iter().find(|(_, known)| known == kind).map(|(name, _)| (*name).into()),
    }
}

fn primitive(name: &str) -> Option<ColumnType> {
    if let Some(length) = name.strip_prefix("fixed[") {
        return Some(ColumnType::Table(TableType::Fixed(length.strip_suffix(']')?.trim().parse().ok()?)));
    }
    if name.starts_with("decimal") {
        return name.parse().ok();
    }
    PRIMITIVES.into_iter().find(|(known, _)| *known == name).map(|(_, kind)| kind)
}

/// The fields of a schema or of a struct. `path` names the latter in messages, and ends in a dot.
pub(super) fn read_fields(json: &Value, path: &str) -> Result<Vec<SchemaField>> {
    let fields = Vec::<FieldJson>::deserialize(&json["fields"]).map_err(|cause| damaged("schema", cause))?;
    fields.iter().map(|field| read_field(field, path)).collect()
}

/// Another writer may add a column of a type that we cannot write. If it is optional and `wanted` does not name it, our
/// files lack it, and so it reads as null.
pub(super) fn writable_columns(schema: &Value, wanted: &[Column]) -> Result<Vec<SchemaField>> {
    let fields = Vec::<FieldJson>::deserialize(&schema["fields"]).map_err(|cause| damaged("schema", cause))?;
    let mut columns = Vec::new();
    for field in fields {
        let is_needed = field.required || wanted.iter().any(|entry| entry.name.eq_ignore_ascii_case(&field.name));
        match read_field(&field, "") {
            Ok(column) => columns.push(column),
            Err(error) if is_needed => return Err(error),
            Err(_) => tracing::debug!("the column {:?} stays null, since its type cannot be written", field.name),
        }
    }
    Ok(columns)
}

fn read_field(field: &FieldJson, parent: &str) -> Result<SchemaField> {
    let path = format!("{parent}{}", field.name);
    let head = FieldHead { name: &field.name, id: Some(field.id), is_required: field.required };
    let refuse = |what: &dyn std::fmt::Display| {
        unsupported(format_args!("the table's column {path:?} is {what}, which shardmux cannot write"))
    };
    // The parts of a list or a map have their id and whether they are required beside their type.
    let part = |name: &str| {
        let id = field.kind[format!("{name}-id")].as_i64().and_then(|id| id.try_into().ok());
        let part = FieldJson {
            id: id.ok_or_else(|| damaged("schema", format_args!("{path:?} has no {name}-id")))?,
            name: name.into(),
            required: name == "key" || field.kind[format!("{name}-required")] == true,
            kind: field.kind[name].clone(),
        };
        read_field(&part, &format!("{path}."))
    };
    let mut members = Vec::new();
    let (kind, parquet) = match (field.kind.as_str(), field.kind["type"].as_str()) {
        (Some(name), _) => {
            let kind = primitive(name).ok_or_else(|| refuse(&format_args!("of the type {name:?}")))?;
            (kind.clone(), head.primitive(&kind))
        }
        (_, Some("list")) => {
            let element = part("element")?;
            (ColumnType::List(element.kind.into()), head.list(element.parquet))
        }
        (_, Some("map")) if field.kind["key"] == "string" => {
            let value = part("value")?;
            (ColumnType::Map(value.kind.into()), head.map(part("key")?.parquet, value.parquet))
        }
        (_, Some("map")) => return Err(refuse(&"a map whose keys are not strings")),
        (_, Some("struct")) => {
            members = read_fields(&field.kind, &format!("{path}."))?;
            if members.is_empty() {
                return Err(refuse(&"a struct without fields"));
            }
            let kinds = members.iter().map(|member| Member { name: member.name.clone(), kind: member.kind.clone() });
            let fields = members.iter().map(|member| member.parquet.clone());
            (ColumnType::Struct(kinds.collect()), head.group(None, fields.collect()))
        }
        _ => return Err(refuse(&"of an unknown type")),
    };
    let parquet = parquet.map_err(|cause| refuse(&format_args!("invalid in Parquet ({cause})")))?;
    Ok(SchemaField { id: field.id, name: field.name.clone(), kind, parquet, members })
}
