//! The pieces of Avro schemas and values that manifests and manifest lists share.

use apache_avro::types::Value as Avro;
use apache_avro::{Codec, DeflateSettings, Schema, Writer};
use serde_json::{Value, json};

pub(super) fn required(id: i32, name: &str, kind: impl Into<Value>) -> Value {
    json!({"field-id": id, "name": name, "type": kind.into()})
}

pub(super) fn optional(id: i32, name: &str, kind: impl Into<Value>) -> Value {
    json!({"field-id": id, "name": name, "type": ["null", kind.into()], "default": null})
}

pub(super) fn record_type(name: &str, fields: impl IntoIterator<Item = Value>) -> Value {
    json!({"type": "record", "name": name, "fields": Vec::from_iter(fields)})
}

pub(super) fn list_type(element_id: i32, element: impl Into<Value>) -> Value {
    json!({"type": "array", "element-id": element_id, "items": element.into()})
}

/// Avro's own maps have only strings as keys, so a map by column id is a list of pairs.
pub(super) fn map_type(key_id: i32, value: &str) -> Value {
    let value_id = key_id + 1;
    let pair = record_type(
        &format!("k{key_id}_v{value_id}"),
        [required(key_id, "key", "int"), required(value_id, "value", value)],
    );
    json!({"type": "array", "logicalType": "map", "items": pair})
}

pub(super) fn record<'a>(fields: impl IntoIterator<Item = (&'a str, Avro)>) -> Avro {
    Avro::Record(fields.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// The value of an [`optional`] field.
pub(super) fn nullable(value: Option<Avro>) -> Avro {
    match value {
        Some(value) => Avro::Union(1, value.into()),
        None => Avro::Union(0, Avro::Null.into()),
    }
}

/// None for a null, with or without a union around it.
pub(super) fn present(value: &Avro) -> Option<&Avro> {
    match value {
        Avro::Union(_, inner) => present(inner),
        Avro::Null => None,
        other => Some(other),
    }
}

pub(super) fn member<'a>(record: &'a Avro, name: &str) -> Option<&'a Avro> {
    let Avro::Record(fields) = record else { return None };
    present(&fields.iter().find(|(found, _)| found == name)?.1)
}

pub(super) fn whole(value: &Avro) -> Option<i64> {
    match present(value)? {
        Avro::Int(number) => Some((*number).into()),
        Avro::Long(number) => Some(*number),
        _ => None,
    }
}

/// Every reader knows this codec.
pub(super) fn writer<'a>(
    schema: &'a Schema,
    header: &[(&str, String)],
) -> apache_avro::AvroResult<Writer<'a, Vec<u8>>> {
    let mut writer = Writer::with_codec(schema, Vec::new(), Codec::Deflate(DeflateSettings::default()))?;
    for (key, value) in header {
        writer.add_user_metadata((*key).into(), value)?;
    }
    Ok(writer)
}
