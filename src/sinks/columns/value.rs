//! A field as one of the types of `sink.columns`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use jiff::civil::Time;

use super::column_type::{ColumnType, Member, TableType};
use super::field::{Field, Misfit, YEARS};
use super::fields::{NameMatch, for_each_member};
use crate::codec::event_time::TimeReader;

const MOST_PARTS: usize = 250_000;

#[derive(Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// A whole number, or a time in the unit of its type.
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
    /// A nested value fits only if all its parts do. [`ColumnType::Timestamp`] is read like an event time.
    pub fn read(field: &'a Field<'_>, kind: &ColumnType, times: &TimeReader) -> Result<Self, Misfit> {
        if !field.has_value() {
            return Ok(Self::Null);
        }
        if matches!(kind, ColumnType::List(_) | ColumnType::Map(_) | ColumnType::Struct(_)) {
            require_few_parts(field)?;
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
            ColumnType::Table(kind) => Self::read_table_type(field, *kind, times)?,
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

    fn read_table_type(field: &'a Field<'_>, kind: TableType, times: &TimeReader) -> Result<Self, Misfit> {
        let microseconds = |nanos: i128| match i64::try_from(nanos / 1000) {
            Ok(micros) if nanos % 1000 == 0 => Ok(Self::Whole(micros)),
            _ => Err(Misfit("is finer than a microsecond")),
        };
        match kind {
            TableType::Int32 => match i32::try_from(field.whole()?) {
                Ok(number) => Ok(Self::Whole(number.into())),
                Err(_) => Err(Misfit("is not a whole number of 32 bits")),
            },
            TableType::Float => Ok(Self::Double(field.float::<f32>()?.into())),
            TableType::Binary => Ok(Self::Bytes(field.bytes()?)),
            TableType::Fixed(length) => match field.bytes()? {
                bytes if bytes.len() == usize::from(length) => Ok(Self::Bytes(bytes)),
                _ => Err(Misfit("has another length than the type")),
            },
            TableType::Uuid => match uuid::Uuid::try_parse(&field.text()?) {
                Ok(uuid) => Ok(Self::Bytes(uuid.as_bytes().to_vec().into())),
                Err(_) => Err(Misfit("is not a UUID")),
            },
            TableType::TimeOfDay => {
                let text = field.text()?;
                // The parser would also take a date or a zone, and drop it.
                let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || b":.".contains(&byte));
                match text.parse::<Time>() {
                    Ok(time) if is_plain && text.contains(':') => {
                        microseconds(time.duration_since(Time::midnight()).as_nanos())
                    }
                    _ => Err(Misfit("is not a time of day")),
                }
            }
            TableType::Timestamp { has_zone: true } => microseconds(field.nanoseconds(times)?),
            TableType::Timestamp { has_zone: false } => microseconds(field.nanoseconds(&TimeReader::default())?),
        }
    }
}

/// Each part takes some hundred bytes while it is read, so a record of millions would pass the memory bound.
fn require_few_parts(field: &Field<'_>) -> Result<(), Misfit> {
    let json = match field {
        Field::Json(json) => json.as_bytes(),
        Field::Data(data) => data,
        _ => return Ok(()),
    };
    if json.len() > MOST_PARTS && memchr::memchr_iter(b',', json).count() > MOST_PARTS {
        return Err(Misfit("has more than 250,000 parts"));
    }
    Ok(())
}

fn read_part(field: &Field<'_>, kind: &ColumnType, times: &TimeReader) -> Result<Value<'static>, Misfit> {
    Ok(match Value::read(field, kind, times)? {
        Value::Text(text) => Value::Text(text.into_owned().into()),
        Value::Bytes(bytes) => Value::Bytes(bytes.into_owned().into()),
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
