//! Which partition a row belongs to.

use std::str::FromStr;

use jiff::SignedDuration;
use jiff::civil::Date;
use serde_json::json;

use super::datum::Datum;
use super::metadata::{Spec, SpecField, unsupported};
use super::schema::SchemaField;
use crate::sinks::columns::{ColumnType, TableType, Value};
use crate::sinks::parquet::FieldHead;
use crate::{Error, Result};

const MICROS_IN_AN_HOUR: i64 = 3_600_000_000;
const FIRST_FIELD_ID: i32 = 1000;
/// Each manifest and manifest list repeats a partition's values.
const LONGEST_VALUE: usize = 4096;

/// One value for each field of the spec.
pub(super) type Partition = Vec<Option<Datum>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transform {
    Identity,
    Year,
    Month,
    Day,
    Hour,
    Bucket(i32),
    Truncate(i32),
    Void,
}

impl FromStr for Transform {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (name, argument) = text.split_once('[').unwrap_or((text, ""));
        let width = argument.trim_end_matches(']').parse().ok().filter(|width| *width > 0).ok_or(());
        match name {
            "identity" => Ok(Self::Identity),
            "year" => Ok(Self::Year),
            "month" => Ok(Self::Month),
            "day" => Ok(Self::Day),
            "hour" => Ok(Self::Hour),
            "void" => Ok(Self::Void),
            "bucket" => width.map(Self::Bucket),
            "truncate" => width.map(Self::Truncate),
            _ => Err(()),
        }
    }
}

impl Transform {
    pub fn apply(self, value: Datum) -> Option<Datum> {
        let days = || match value {
            Datum::Int(days) => Some(days),
            Datum::Long(micros) => Some(micros.div_euclid(24 * MICROS_IN_AN_HOUR) as i32),
            _ => None,
        };
        let date = || Date::constant(1970, 1, 1).checked_add(SignedDuration::from_hours(24 * i64::from(days()?))).ok();
        match (self, &value) {
            (Self::Identity, _) => Some(value),
            (Self::Year, _) => date().map(|date| Datum::Int(i32::from(date.year()) - 1970)),
            (Self::Month, _) => {
                date().map(|date| Datum::Int((i32::from(date.year()) - 1970) * 12 + i32::from(date.month()) - 1))
            }
            (Self::Day, _) => days().map(Datum::Int),
            (Self::Hour, Datum::Long(micros)) => Some(Datum::Int(micros.div_euclid(MICROS_IN_AN_HOUR) as i32)),
            (Self::Bucket(count), _) => Some(Datum::Int((hash(&value) & i32::MAX) % count)),
            (Self::Truncate(width), _) => Some(truncate(value, width)),
            (Self::Hour | Self::Void, _) => None,
        }
    }

    /// The Avro type of what it makes of a `source` column. None if we cannot write that.
    fn avro_type(self, source: &ColumnType, field_id: i32) -> Option<serde_json::Value> {
        let is_time = matches!(source, ColumnType::Table(TableType::Timestamp { .. }));
        let is_bytes = matches!(source, ColumnType::Table(TableType::Uuid | TableType::Fixed(_)));
        let of_source = match source {
            ColumnType::String => Some(json!("string")),
            ColumnType::Int64 => Some(json!("long")),
            ColumnType::Boolean => Some(json!("boolean")),
            ColumnType::Date => Some(json!({"type": "int", "logicalType": "date"})),
            ColumnType::Decimal { precision, scale } => Some(json!({
                "type": "fixed", "name": format!("decimal_{field_id}"), "size": FieldHead::decimal_bytes(*precision),
                "logicalType": "decimal", "precision": precision, "scale": scale,
            })),
            ColumnType::Table(TableType::Int32) => Some(json!("int")),
            ColumnType::Table(TableType::Binary) => Some(json!("bytes")),
            ColumnType::Table(TableType::TimeOfDay) => Some(json!({"type": "long", "logicalType": "time-micros"})),
            _ if is_time => Some(json!({"type": "long", "logicalType": "timestamp-micros"})),
            _ => None,
        };
        match self {
            Self::Identity | Self::Truncate(_) => of_source,
            Self::Void => of_source.or(Some(json!("int"))),
            Self::Bucket(_) if of_source.is_some() || is_bytes => Some(json!("int")),
            Self::Year | Self::Month if is_time || *source == ColumnType::Date => Some(json!("int")),
            Self::Day if is_time || *source == ColumnType::Date => Some(json!({"type": "int", "logicalType": "date"})),
            Self::Hour if is_time => Some(json!("int")),
            _ => None,
        }
    }
}

/// An int hashes as a long, so that a column can be widened.
fn hash(value: &Datum) -> i32 {
    let bytes = match value {
        Datum::Int(number) => Datum::Long((*number).into()).to_bytes(),
        other => other.to_bytes(),
    };
    murmur3::murmur3_32(&mut &bytes[..], 0).expect("a slice can be read") as i32
}

/// The lowest numbers wrap around, as they do in the reference implementation.
fn truncate(value: Datum, width: i32) -> Datum {
    match value {
        Datum::Int(number) => Datum::Int(number.wrapping_sub(number.rem_euclid(width))),
        Datum::Long(number) => Datum::Long(number.wrapping_sub(number.rem_euclid(width.into()))),
        Datum::Decimal(number) => Datum::Decimal(number - number.rem_euclid(width.into())),
        Datum::Text(text) => Datum::Text(text.chars().take(width as usize).collect()),
        Datum::Bytes(bytes) => Datum::Bytes(bytes.into_iter().take(width as usize).collect()),
        Datum::Boolean(_) => value,
    }
}

/// A field of a spec, tied to the column that it is made of.
pub(super) struct PartitionField {
    pub id: i32,
    pub name: String,
    pub avro_type: serde_json::Value,
    transform: Transform,
    /// The index of the column, and then of each struct member on the way.
    path: Vec<usize>,
    is_int: bool,
}

fn find<'a>(fields: &'a [SchemaField], id: i32, path: &mut Vec<usize>) -> Option<&'a SchemaField> {
    for (index, field) in fields.iter().enumerate() {
        path.push(index);
        let found = if field.id == id { Some(field) } else { find(&field.members, id, path) };
        if found.is_some() {
            return found;
        }
        path.pop();
    }
    None
}

impl PartitionField {
    pub fn bind(field: &SpecField, columns: &[SchemaField]) -> Result<Self> {
        let mut path = Vec::new();
        let source = find(columns, field.source_id, &mut path);
        let refuse = || {
            let column = source.map_or("a column that it no longer has".into(), |source| format!("{:?}", source.name));
            unsupported(format_args!("shardmux cannot partition by {:?} of {column}", field.transform))
        };
        let transform: Transform = field.transform.parse().map_err(|()| refuse())?;
        let int = ColumnType::Table(TableType::Int32);
        let kind = match source {
            Some(source) => &source.kind,
            None if transform == Transform::Void => &int,
            None => return Err(refuse()),
        };
        let avro_type = transform.avro_type(kind, field.field_id).ok_or_else(refuse)?;
        Ok(Self { id: field.field_id, name: field.name.clone(), avro_type, transform, path, is_int: *kind == int })
    }

    fn source<'a, 'v>(&self, row: &'a [Value<'v>]) -> Option<&'a Value<'v>> {
        let (column, members) = self.path.split_first()?;
        members.iter().try_fold(&row[*column], |value, member| match value {
            Value::Struct(values) => Some(&values[*member]),
            _ => None,
        })
    }

    /// The column whose value is too long to name a partition, if this field's is.
    pub fn overlong_column(&self, row: &[Value<'_>]) -> Option<usize> {
        let length = match self.source(row)? {
            Value::Text(text) => text.len(),
            Value::Bytes(bytes) => bytes.len(),
            _ => 0,
        };
        (self.transform == Transform::Identity && length > LONGEST_VALUE).then(|| self.path[0])
    }

    pub fn value_of(&self, row: &[Value<'_>]) -> Option<Datum> {
        self.transform.apply(match self.source(row)? {
            Value::Text(text) => Datum::Text(text.to_string()),
            Value::Bytes(bytes) => Datum::Bytes(bytes.to_vec()),
            Value::Whole(number) if self.is_int => Datum::Int(*number as i32),
            Value::Whole(number) => Datum::Long(*number),
            Value::Boolean(flag) => Datum::Boolean(*flag),
            Value::Date(days) => Datum::Int(*days),
            Value::Decimal(number) => Datum::Decimal(*number),
            _ => return None,
        })
    }
}

/// The spec that `sink.partition_by` describes, for a new table with these `columns`.
pub(super) fn new_spec(partition_by: &[String], columns: &[SchemaField]) -> Result<Spec> {
    let mut spec = Spec::default();
    for (entry, field_id) in partition_by.iter().zip(FIRST_FIELD_ID..) {
        let refuse = |problem: &str| Error::setting("sink.partition_by", format_args!("{entry:?} {problem}"));
        let named = |name: &str| columns.iter().find(|column| column.name.to_lowercase() == name.trim().to_lowercase());
        let call = entry.strip_suffix(')').and_then(|call| call.split_once('('));
        let (transform, column) = match (named(entry), call) {
            (None, Some((function, name))) => {
                (function.trim().trim_end_matches(['s', 'S']).to_lowercase(), named(name))
            }
            (column, _) => ("identity".into(), column),
        };
        if !["identity", "hour", "day", "month", "year"].contains(&transform.as_str()) {
            return Err(refuse("must be a column's name, or hour, day, month or year of one, such as day(_time)"));
        }
        let column = column.ok_or_else(|| refuse("names no column; add it to sink.columns"))?;
        let name = if transform == "identity" { column.name.clone() } else { format!("{}_{transform}", column.name) };
        if transform != "identity" && named(&name).is_some() {
            return Err(refuse(&format!("would hide the column {name:?}; rename that")));
        }
        if spec.fields.iter().any(|earlier| earlier.source_id == column.id) {
            return Err(refuse("has the same column as an earlier entry"));
        }
        let field = SpecField { source_id: column.id, field_id, name, transform };
        PartitionField::bind(&field, columns).map_err(|_| refuse("does not work with the type of that column"))?;
        spec.fields.push(field);
    }
    Ok(spec)
}
