//! A field as one of the types of `sink.columns`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::column_type::{ColumnType, Member};
use super::field::{Field, Misfit, YEARS};
use super::fields::{NameMatch, for_each_member};
use crate::codec::event_time::TimeReader;

#[derive(Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    /// A whole number, or a time in epoch milliseconds.
    Whole(i64),
    Double(f64),
    Boolean(bool),
    /// Days since 1970.
    Date(i32),
    /// Times ten to the column's scale.
    Decimal(i128),
    List(Vec<Value<'static>>),
    Map(BTreeMap<String, Value<'static>>),
    /// In the order of the type's members.
    Struct(Vec<Value<'static>>),
}

impl<'a> Value<'a> {
    /// A nested value fits only if all its parts do. A time is read like an event time, to the millisecond.
    pub fn read(field: &'a Field<'_>, kind: &ColumnType, times: &TimeReader) -> Result<Self, Misfit> {
        if !field.has_value() {
            return Ok(Self::Null);
        }
        Ok(match kind {
            ColumnType::String => Self::Text(field.text()?),
            ColumnType::Int64 => Self::Whole(field.whole()?),
            ColumnType::Double => Self::Double(field.float()?),
            ColumnType::Boolean => Self::Boolean(field.boolean()?),
            ColumnType::Date => Self::Date(field.days()?),
            ColumnType::Timestamp => {
                let millis = if let Field::Time(millis) = field { Some(*millis) } else { times.read(&field.json()?) };
                Self::Whole(millis.filter(|millis| YEARS.contains(millis)).ok_or(Misfit("is not a time"))?)
            }
            ColumnType::Decimal { precision, scale } => {
                let number = field.number()?;
                match number.scaled((*scale).into()) {
                    Some(scaled) if number.fits((*precision).into(), (*scale).into()) => Self::Decimal(scaled),
                    _ => return Err(Misfit("has more digits than the type")),
                }
            }
            ColumnType::List(element) => {
                let elements = field.elements()?.into_iter().map(|part| read_part(&part, element, times));
                Self::List(elements.collect::<Result<_, _>>()?)
            }
            ColumnType::Map(kind) => {
                let entries = members_of(field)?.into_iter();
                let entries = entries.map(|(key, part)| Ok((key, read_part(&part, kind, times)?)));
                Self::Map(entries.collect::<Result<_, _>>()?)
            }
            ColumnType::Struct(members) => {
                let found = members_of(field)?;
                let read = |Member { name, kind }: &Member| {
                    let mut best = NameMatch::default();
                    for (key, part) in found.iter().filter(|(key, _)| key.to_lowercase() == name.to_lowercase()) {
                        best.offer(key == name, part.clone());
                    }
                    read_part(&best.field, kind, times)
                };
                Self::Struct(members.iter().map(read).collect::<Result<_, _>>()?)
            }
        })
    }
}

fn read_part(field: &Field<'_>, kind: &ColumnType, times: &TimeReader) -> Result<Value<'static>, Misfit> {
    Ok(match Value::read(field, kind, times)? {
        Value::Text(text) => Value::Text(text.into_owned().into()),
        Value::Null => Value::Null,
        Value::Whole(number) => Value::Whole(number),
        Value::Double(number) => Value::Double(number),
        Value::Boolean(flag) => Value::Boolean(flag),
        Value::Date(days) => Value::Date(days),
        Value::Decimal(scaled) => Value::Decimal(scaled),
        Value::List(parts) => Value::List(parts),
        Value::Map(parts) => Value::Map(parts),
        Value::Struct(parts) => Value::Struct(parts),
    })
}

fn members_of(field: &Field<'_>) -> Result<BTreeMap<String, Field<'static>>, Misfit> {
    let mut members = BTreeMap::new();
    let is_object = for_each_member(field.text()?.as_bytes(), |name, json| {
        members.insert(name.into(), Field::of_json(json.to_owned()));
    });
    if is_object { Ok(members) } else { Err(Misfit("is not an object")) }
}
