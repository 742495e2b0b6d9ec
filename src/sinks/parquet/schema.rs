//! The Parquet type of each column type.

use parquet::basic::{LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::{Type, TypePtr};

use crate::sinks::columns::{ColumnType, TableType};

/// What a field has beside its type.
#[derive(Clone, Copy)]
pub(crate) struct FieldHead<'a> {
    pub name: &'a str,
    pub id: Option<i32>,
    pub is_required: bool,
}

/// An optional field without ids, as the archive has them.
pub(crate) fn field(name: &str, kind: &ColumnType) -> Result<TypePtr> {
    let head = FieldHead { name, id: None, is_required: false };
    match kind {
        ColumnType::List(element) => head.list(field("element", element)?),
        ColumnType::Map(value) => {
            let key = FieldHead { name: "key", id: None, is_required: true }.primitive(&ColumnType::String)?;
            head.map(key, field("value", value)?)
        }
        ColumnType::Struct(members) => {
            head.group(None, members.iter().map(|member| field(&member.name, &member.kind)).collect::<Result<_>>()?)
        }
        ColumnType::Decimal { precision, scale } => {
            head.decimal(*precision, *scale, Physical::FIXED_LEN_BYTE_ARRAY, 16)
        }
        plain => head.primitive(plain),
    }
}

impl FieldHead<'_> {
    fn repetition(self) -> Repetition {
        if self.is_required { Repetition::REQUIRED } else { Repetition::OPTIONAL }
    }

    /// A decimal gets the smallest type that holds it.
    pub fn primitive(self, kind: &ColumnType) -> Result<TypePtr> {
        let mut length = -1;
        let (physical, logical) = match kind {
            ColumnType::String => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
            ColumnType::Int64 => (Physical::INT64, None),
            ColumnType::Double => (Physical::DOUBLE, None),
            ColumnType::Boolean => (Physical::BOOLEAN, None),
            ColumnType::Timestamp => (Physical::INT64, Some(LogicalType::timestamp(true, TimeUnit::MILLIS))),
            ColumnType::Date => (Physical::INT32, Some(LogicalType::Date)),
            ColumnType::Decimal { precision, scale } => {
                return match precision {
                    ..=9 => self.decimal(*precision, *scale, Physical::INT32, -1),
                    10..=18 => self.decimal(*precision, *scale, Physical::INT64, -1),
                    _ => self.decimal(
                        *precision,
                        *scale,
                        Physical::FIXED_LEN_BYTE_ARRAY,
                        Self::decimal_bytes(*precision),
                    ),
                };
            }
            ColumnType::Table(TableType::Int32) => (Physical::INT32, None),
            ColumnType::Table(TableType::Float) => (Physical::FLOAT, None),
            ColumnType::Table(TableType::Binary) => (Physical::BYTE_ARRAY, None),
            ColumnType::Table(TableType::Fixed(bytes)) => {
                length = (*bytes).into();
                (Physical::FIXED_LEN_BYTE_ARRAY, None)
            }
            ColumnType::Table(TableType::Uuid) => {
                length = 16;
                (Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::Uuid))
            }
            ColumnType::Table(TableType::TimeOfDay) => {
                (Physical::INT64, Some(LogicalType::time(false, TimeUnit::MICROS)))
            }
            ColumnType::Table(TableType::Timestamp { has_zone }) => {
                (Physical::INT64, Some(LogicalType::timestamp(*has_zone, TimeUnit::MICROS)))
            }
            ColumnType::List(_) | ColumnType::Map(_) | ColumnType::Struct(_) => {
                return Err(ParquetError::General(format!("{kind} is no primitive type")));
            }
        };
        let builder = Type::primitive_type_builder(self.name, physical).with_logical_type(logical).with_length(length);
        Ok(builder.with_id(self.id).with_repetition(self.repetition()).build()?.into())
    }

    /// The fewest bytes that hold so many digits and a sign.
    pub fn decimal_bytes(precision: u8) -> i32 {
        let bits = 10u128.pow(precision.into()).ilog2() + 2;
        bits.div_ceil(8) as i32
    }

    fn decimal(self, precision: u8, scale: u8, physical: Physical, length: i32) -> Result<TypePtr> {
        let (precision, scale) = (i32::from(precision), i32::from(scale));
        let builder = Type::primitive_type_builder(self.name, physical)
            .with_logical_type(Some(LogicalType::decimal(scale, precision)))
            .with_length(length)
            .with_precision(precision)
            .with_scale(scale);
        Ok(builder.with_id(self.id).with_repetition(self.repetition()).build()?.into())
    }

    pub fn list(self, element: TypePtr) -> Result<TypePtr> {
        self.group(Some(LogicalType::List), vec![repeated("list", vec![element])?])
    }

    pub fn map(self, key: TypePtr, value: TypePtr) -> Result<TypePtr> {
        self.group(Some(LogicalType::Map), vec![repeated("key_value", vec![key, value])?])
    }

    pub fn group(self, logical: Option<LogicalType>, fields: Vec<TypePtr>) -> Result<TypePtr> {
        let builder = Type::group_type_builder(self.name).with_logical_type(logical).with_fields(fields);
        Ok(builder.with_id(self.id).with_repetition(self.repetition()).build()?.into())
    }
}

fn repeated(name: &str, fields: Vec<TypePtr>) -> Result<TypePtr> {
    Ok(Type::group_type_builder(name).with_repetition(Repetition::REPEATED).with_fields(fields).build()?.into())
}
