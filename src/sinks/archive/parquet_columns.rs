//! A typed column in Parquet: its schema, and its values as the levels and leaves that nesting needs.

use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{self, LogicalType, Repetition, TimeUnit};
use parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DoubleType, FixedLenByteArray, FixedLenByteArrayType, Int32Type, Int64Type,
};
use parquet::errors::Result;
use parquet::file::writer::SerializedColumnWriter;
use parquet::schema::types::{ColumnDescriptor, Type};

use crate::sinks::columns::{ColumnType, Value};

/// A value's levels, and its number or its end.
const CELL_BYTES: usize = 12;
const DECIMAL_BYTES: i32 = 16;

pub(super) fn bytes_field(name: &str) -> Result<Arc<Type>> {
    Type::primitive_type_builder(name, basic::Type::BYTE_ARRAY).build().map(Arc::new)
}

pub(super) fn field(name: &str, kind: &ColumnType) -> Result<Arc<Type>> {
    let primitive = |physical, logical| Type::primitive_type_builder(name, physical).with_logical_type(logical);
    let group = |name: &str, repetition, logical, fields| {
        let group = Type::group_type_builder(name).with_repetition(repetition).with_logical_type(logical);
        group.with_fields(fields).build().map(Arc::new)
    };
    let leaf = match kind {
        ColumnType::String => primitive(basic::Type::BYTE_ARRAY, Some(LogicalType::String)),
        ColumnType::Int64 => primitive(basic::Type::INT64, None),
        ColumnType::Double => primitive(basic::Type::DOUBLE, None),
        ColumnType::Boolean => primitive(basic::Type::BOOLEAN, None),
        ColumnType::Timestamp => primitive(basic::Type::INT64, Some(LogicalType::timestamp(true, TimeUnit::MILLIS))),
        ColumnType::Date => primitive(basic::Type::INT32, Some(LogicalType::Date)),
        ColumnType::Decimal { precision, scale } => {
            let (precision, scale) = (i32::from(*precision), i32::from(*scale));
            let decimal = primitive(basic::Type::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::decimal(scale, precision)));
            decimal.with_length(DECIMAL_BYTES).with_precision(precision).with_scale(scale)
        }
        ColumnType::List(element) => {
            let list = group("list", Repetition::REPEATED, None, vec![field("element", element)?])?;
            return group(name, Repetition::OPTIONAL, Some(LogicalType::List), vec![list]);
        }
        ColumnType::Map(value) => {
            let key = Type::primitive_type_builder("key", basic::Type::BYTE_ARRAY);
            let key = key.with_logical_type(Some(LogicalType::String)).with_repetition(Repetition::REQUIRED).build()?;
            let entries = group("key_value", Repetition::REPEATED, None, vec![key.into(), field("value", value)?])?;
            return group(name, Repetition::OPTIONAL, Some(LogicalType::Map), vec![entries]);
        }
        ColumnType::Struct(members) => {
            let fields = members.iter().map(|member| field(&member.name, &member.kind)).collect::<Result<_>>()?;
            return group(name, Repetition::OPTIONAL, None, fields);
        }
    };
    leaf.build().map(Arc::new)
}

pub(super) fn leaf_count(kind: &ColumnType) -> usize {
    match kind {
        ColumnType::List(element) => leaf_count(element),
        ColumnType::Map(value) => 1 + leaf_count(value),
        ColumnType::Struct(members) => members.iter().map(|member| leaf_count(&member.kind)).sum(),
        _ => 1,
    }
}

/// Where a value lies within its column.
#[derive(Clone, Copy, Default)]
pub(super) struct Levels {
    /// How many of the optional and repeated fields above it are present.
    definition: i16,
    /// The depth of the list that it continues, or 0 at the start of a row.
    repetition: i16,
    /// How many lists and maps lie above it.
    depth: i16,
}

impl Levels {
    fn present(self) -> Self {
        Self { definition: self.definition + 1, ..self }
    }

    fn of_element(self, index: usize) -> Self {
        let depth = self.depth + 1;
        Self { definition: self.definition + 2, repetition: if index == 0 { self.repetition } else { depth }, depth }
    }
}

/// Adds `value` to the `leaves` of its type.
pub(super) fn push(leaves: &mut [Leaf], kind: &ColumnType, value: &Value<'_>, at: Levels) {
    match (kind, value) {
        (_, Value::Null) => push_gap(leaves, at),
        (_, Value::List(elements)) if elements.is_empty() => push_gap(leaves, at.present()),
        (_, Value::Map(entries)) if entries.is_empty() => push_gap(leaves, at.present()),
        (ColumnType::List(kind), Value::List(elements)) => {
            for (index, element) in elements.iter().enumerate() {
                push(leaves, kind, element, at.of_element(index));
            }
        }
        (ColumnType::Map(kind), Value::Map(entries)) => {
            for (index, (key, value)) in entries.iter().enumerate() {
                leaves[0].push_levels(at.of_element(index));
                leaves[0].push_bytes(key.as_bytes());
                push(&mut leaves[1..], kind, value, at.of_element(index));
            }
        }
        (ColumnType::Struct(members), Value::Struct(values)) => {
            let mut rest = leaves;
            for (member, value) in members.iter().zip(values) {
                let (own, others) = rest.split_at_mut(leaf_count(&member.kind));
                push(own, &member.kind, value, at.present());
                rest = others;
            }
        }
        (_, scalar) => leaves[0].push_scalar(scalar, at),
    }
}

fn push_gap(leaves: &mut [Leaf], at: Levels) {
    for leaf in leaves {
        leaf.push_levels(at);
    }
}

/// One leaf column of the rows that wait. Beside the levels it uses only the fields of its type.
#[derive(Default)]
pub(super) struct Leaf {
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    wholes: Vec<i64>,
    days: Vec<i32>,
    doubles: Vec<f64>,
    booleans: Vec<bool>,
}

impl Leaf {
    fn push_levels(&mut self, at: Levels) {
        self.definitions.push(at.definition);
        self.repetitions.push(at.repetition);
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.ends.push(self.bytes.len());
    }

    /// For a column that is made by [`bytes_field`].
    pub fn push_data(&mut self, data: &[u8]) {
        self.push_levels(Levels::default().present());
        self.push_bytes(data);
    }

    fn push_scalar(&mut self, value: &Value<'_>, at: Levels) {
        self.push_levels(at.present());
        match value {
            Value::Text(text) => self.push_bytes(text.as_bytes()),
            Value::Decimal(scaled) => self.push_bytes(&scaled.to_be_bytes()),
            Value::Whole(number) => self.wholes.push(*number),
            Value::Date(days) => self.days.push(*days),
            Value::Double(number) => self.doubles.push(*number),
            Value::Boolean(flag) => self.booleans.push(*flag),
            Value::Null | Value::List(_) | Value::Map(_) | Value::Struct(_) => unreachable!("a value has its type"),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes.len() + self.definitions.len() * CELL_BYTES
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.definitions.capacity() * CELL_BYTES
    }

    pub fn write(self, column: &mut SerializedColumnWriter<'_>, descriptor: &ColumnDescriptor) -> Result<usize> {
        let definitions = Some(&self.definitions[..]);
        let repetitions = (descriptor.max_rep_level() > 0).then_some(&self.repetitions[..]);
        let mut rest = Bytes::from(self.bytes);
        let mut start = 0;
        let arrays =
            self.ends.iter().map(|end| ByteArray::from(rest.split_to(end - std::mem::replace(&mut start, *end))));
        match descriptor.physical_type() {
            basic::Type::INT32 => column.typed::<Int32Type>().write_batch(&self.days, definitions, repetitions),
            basic::Type::INT64 => column.typed::<Int64Type>().write_batch(&self.wholes, definitions, repetitions),
            basic::Type::DOUBLE => column.typed::<DoubleType>().write_batch(&self.doubles, definitions, repetitions),
            basic::Type::BOOLEAN => column.typed::<BoolType>().write_batch(&self.booleans, definitions, repetitions),
            basic::Type::FIXED_LEN_BYTE_ARRAY => {
                let values: Vec<_> = arrays.map(FixedLenByteArray::from).collect();
                column.typed::<FixedLenByteArrayType>().write_batch(&values, definitions, repetitions)
            }
            _ => column.typed::<ByteArrayType>().write_batch(&arrays.collect::<Vec<_>>(), definitions, repetitions),
        }
    }
}
