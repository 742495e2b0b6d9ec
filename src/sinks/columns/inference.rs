//! Finds the columns that hold every value of a sample of records.

use super::column_type::{ColumnType, DEEPEST, MOST_DIGITS, Member, is_word_character};
use super::dynamodb::ChangeRecord;
use super::field::Field;
use super::fields::for_each_member;
use super::settings::MOST_COLUMNS;
use crate::codec::event_time::TimeReader;
use crate::codec::json::{with_non_finite_quoted, without_byte_order_mark};

/// An object with more names than this is taken for a map.
const MOST_MEMBERS: usize = 100;

/// What has been seen at one place in the records.
#[derive(Clone, Debug, Default)]
enum Shape {
    #[default]
    Unknown,
    Boolean,
    Number {
        whole_digits: i64,
        scale: i64,
        is_int64: bool,
        is_double: bool,
    },
    Date,
    Time,
    Text,
    List(Box<Shape>),
    Object(Vec<(String, Shape)>),
    /// Values of several kinds.
    Mixed,
}

impl Shape {
    fn of(json: &str, depth: usize) -> Self {
        let field = Field::of_json(json);
        match json.as_bytes().first() {
            Some(b'n') => Self::Unknown,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'"') => Self::of_string(&field),
            Some(b'[' | b'{') if depth == DEEPEST => Self::Mixed,
            Some(b'[') => {
                let elements = field.elements().unwrap_or_default();
                let shapes = elements.iter().filter_map(|element| Some(Self::of(&element.json().ok()?, depth + 1)));
                Self::List(shapes.fold(Self::Unknown, Self::join).into())
            }
            Some(b'{') => {
                let mut members = Vec::new();
                for_each_member(json.as_bytes(), |name, json| {
                    add_member(&mut members, name, Self::of(json, depth + 1))
                });
                Self::Object(members)
            }
            _ => field.number().map_or(Self::Mixed, |number| Self::Number {
                whole_digits: number.whole_digits(),
                scale: number.scale(),
                // `3.0` comes from a program that has fractions too.
                is_int64: json.parse::<i64>().is_ok(),
                is_double: field.float::<f64>().is_ok(),
            }),
        }
    }

    /// Digits in quotes are often an id, so only a time that is spelled with hyphens counts.
    fn of_string(field: &Field<'_>) -> Self {
        let text = field.text().unwrap_or_default();
        match field.nanoseconds(&TimeReader::default()) {
            Ok(_) if text.get(4..5) != Some("-") => Self::Text,
            Ok(_) if text.len() == "2024-03-05".len() => Self::Date,
            Ok(nanos) if nanos % 1000 == 0 => Self::Time,
            _ => Self::Text,
        }
    }

    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, shape) | (shape, Self::Unknown) => shape,
            (Self::Boolean, Self::Boolean) => Self::Boolean,
            (Self::Date, Self::Date) => Self::Date,
            (Self::Date | Self::Time, Self::Date | Self::Time) => Self::Time,
            (Self::Date | Self::Time | Self::Text, Self::Date | Self::Time | Self::Text) => Self::Text,
            (
                Self::Number { whole_digits, scale, is_int64, is_double },
                Self::Number { whole_digits: digits_2, scale: scale_2, is_int64: is_int64_2, is_double: is_double_2 },
            ) => Self::Number {
                whole_digits: whole_digits.max(digits_2),
                scale: scale.max(scale_2),
                is_int64: is_int64 && is_int64_2,
                is_double: is_double && is_double_2,
            },
            (Self::List(ours), Self::List(theirs)) => Self::List(ours.join(*theirs).into()),
            (Self::Object(mut members), Self::Object(others)) => {
                for (name, shape) in others {
                    add_member(&mut members, &name, shape);
                }
                Self::Object(members)
            }
            _ => Self::Mixed,
        }
    }

    fn column_type(&self) -> ColumnType {
        match self {
            Self::Boolean => ColumnType::Boolean,
            Self::Date => ColumnType::Date,
            Self::Time => ColumnType::Timestamp,
            Self::Number { is_int64: true, .. } => ColumnType::Int64,
            Self::Number { is_double: true, .. } => ColumnType::Double,
            Self::Number { whole_digits, scale, .. } if whole_digits.max(&0) + scale.max(&0) <= MOST_DIGITS.into() => {
                ColumnType::Decimal { precision: MOST_DIGITS, scale: *scale.max(&0) as u8 }
            }
            Self::List(element) => ColumnType::List(element.column_type().into()),
            Self::Object(members) if (1..=MOST_MEMBERS).contains(&members.len()) && members.iter().all(is_member) => {
                let member = |(name, shape): &(String, Shape)| Member { name: name.clone(), kind: shape.column_type() };
                ColumnType::Struct(members.iter().map(member).collect())
            }
            Self::Object(members) => {
                let values = members.iter().map(|(_, shape)| shape.clone()).fold(Self::Unknown, Self::join);
                ColumnType::Map(values.column_type().into())
            }
            Self::Unknown | Self::Number { .. } | Self::Text | Self::Mixed => ColumnType::String,
        }
    }
}

fn is_member((name, _): &(String, Shape)) -> bool {
    !name.is_empty() && name.trim() == name && name.chars().all(is_word_character)
}

/// Names that differ only in case are one column, under the first spelling.
fn add_member(members: &mut Vec<(String, Shape)>, name: &str, shape: Shape) {
    let is_same =
        |known: &str| known.chars().flat_map(char::to_lowercase).eq(name.chars().flat_map(char::to_lowercase));
    if let Some((_, known)) = members.iter_mut().find(|(known, _)| is_same(known)) {
        *known = std::mem::take(known).join(shape);
    } else if members.len() < MOST_COLUMNS {
        members.push((name.into(), shape));
    }
}

pub(crate) struct InferredColumn {
    pub name: String,
    pub kind: ColumnType,
    /// Its values are numbers, whichever type holds them.
    pub is_number: bool,
}

#[derive(Default)]
pub(crate) struct Sample {
    members: Vec<(String, Shape)>,
    /// The names of a DynamoDB table's key.
    pub key_names: Vec<String>,
    pub objects: usize,
    /// The records that are no JSON object.
    pub others: usize,
    /// Some record has fields that no column takes: two names that differ only in case, or too many.
    pub lacks_fields: bool,
}

impl Sample {
    pub fn add(&mut self, data: &[u8], is_change: bool) {
        let change = if is_change { ChangeRecord::parse(data) } else { None };
        let object = change.as_ref().map_or(without_byte_order_mark(data), |change| change.item.as_bytes());
        let quoted = with_non_finite_quoted(object);
        let mut found = Vec::new();
        let mut names = 0;
        let is_object = for_each_member(quoted.as_deref().unwrap_or(object), |name, json| {
            names += 1;
            add_member(&mut found, name, Shape::of(json, 0));
        });
        if !is_object {
            self.others += 1;
            return;
        }
        self.objects += 1;
        self.lacks_fields |= found.len() < names || self.members.len() == MOST_COLUMNS;
        for (name, shape) in found {
            add_member(&mut self.members, &name, shape);
        }
        if let Some(change) = change {
            self.key_names = change.key_names;
        }
    }

    /// In the order in which they were first seen.
    pub fn columns(&self) -> Vec<InferredColumn> {
        let column = |(name, shape): &(String, Shape)| InferredColumn {
            name: name.clone(),
            kind: shape.column_type(),
            is_number: matches!(shape, Shape::Number { .. }),
        };
        self.members.iter().map(column).collect()
    }
}
