//! A column's values as the levels and leaves that Parquet's nesting needs.

use bytes::Bytes;
use parquet::basic::{LogicalType, Type as Physical};
use parquet::data_type::{
    BoolType, ByteArray, ByteArrayType, DoubleType, FixedLenByteArray, FixedLenByteArrayType, FloatType, Int32Type,
    Int64Type,
};
use parquet::errors::Result;
use parquet::file::writer::SerializedColumnWriter;
use parquet::schema::types::{ColumnDescriptor, Type};

use crate::sinks::columns::Value;

/// A value's levels, and its number or its end.
const CELL_BYTES: usize = 12;

pub(super) fn leaf_count(field: &Type) -> usize {
    if field.is_primitive() { 1 } else { field.get_fields().iter().map(|inner| leaf_count(inner)).sum() }
}

/// The element of a list, or the key and the value of a map.
fn parts_of(field: &Type) -> &[parquet::schema::types::TypePtr] {
    field.get_fields()[0].get_fields()
}

/// Whether `value` has a null where `field`, or a field within it, is required.
pub(crate) fn has_forbidden_null(field: &Type, value: &Value<'_>) -> bool {
    match value {
        Value::Null => !field.is_optional(),
        Value::List(elements) => elements.iter().any(|element| has_forbidden_null(&parts_of(field)[0], element)),
        Value::Map(entries) => entries.values().any(|value| has_forbidden_null(&parts_of(field)[1], value)),
        Value::Struct(values) => {
            field.get_fields().iter().zip(values).any(|(member, value)| has_forbidden_null(member, value))
        }
        _ => false,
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
    fn inside(self, field: &Type) -> Self {
        Self { definition: self.definition + i16::from(field.is_optional()), ..self }
    }

    fn of_element(self, index: usize) -> Self {
        let depth = self.depth + 1;
        Self { definition: self.definition + 1, repetition: if index == 0 { self.repetition } else { depth }, depth }
    }
}

/// Adds `value` to the `leaves` of `field`.
pub(super) fn push(leaves: &mut [Leaf], field: &Type, value: &Value<'_>, at: Levels) {
    let inside = at.inside(field);
    match value {
        Value::Null => push_gap(leaves, at),
        Value::List(elements) if elements.is_empty() => push_gap(leaves, inside),
        Value::Map(entries) if entries.is_empty() => push_gap(leaves, inside),
        Value::List(elements) => {
            for (index, element) in elements.iter().enumerate() {
                push(leaves, &parts_of(field)[0], element, inside.of_element(index));
            }
        }
        Value::Map(entries) => {
            for (index, (key, value)) in entries.iter().enumerate() {
                leaves[0].push_levels(inside.of_element(index));
                leaves[0].push_bytes(key.as_bytes());
                push(&mut leaves[1..], &parts_of(field)[1], value, inside.of_element(index));
            }
        }
        Value::Struct(values) => {
            let mut rest = leaves;
            for (member, value) in field.get_fields().iter().zip(values) {
                let (own, others) = rest.split_at_mut(leaf_count(member));
                push(own, member, value, inside);
                rest = others;
            }
        }
        scalar => leaves[0].push_scalar(scalar, inside),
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

    fn push_scalar(&mut self, value: &Value<'_>, at: Levels) {
        self.push_levels(at);
        match value {
            Value::Text(text) => self.push_bytes(text.as_bytes()),
            Value::Bytes(bytes) => self.push_bytes(bytes),
            Value::Decimal(scaled) => self.bytes.extend_from_slice(&scaled.to_be_bytes()),
            Value::Whole(number) => self.wholes.push(*number),
            Value::Date(days) => self.wholes.push((*days).into()),
            Value::Double(number) => self.doubles.push(*number),
            Value::Boolean(flag) => self.booleans.push(*flag),
            Value::Null | Value::List(_) | Value::Map(_) | Value::Struct(_) => unreachable!("`push` takes these"),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.bytes.len() + self.definitions.len() * CELL_BYTES
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.definitions.capacity() * CELL_BYTES
    }

    /// Each value was checked against its column's type, so no cast here loses anything.
    pub fn write(mut self, column: &mut SerializedColumnWriter<'_>, descriptor: &ColumnDescriptor) -> Result<usize> {
        if matches!(descriptor.logical_type_ref(), Some(LogicalType::Decimal { .. })) {
            self.narrow_decimals(descriptor);
        }
        let definitions = (descriptor.max_def_level() > 0).then_some(&self.definitions[..]);
        let repetitions = (descriptor.max_rep_level() > 0).then_some(&self.repetitions[..]);
        let mut rest = Bytes::from(self.bytes);
        let mut start = 0;
        let arrays =
            self.ends.iter().map(|end| ByteArray::from(rest.split_to(end - std::mem::replace(&mut start, *end))));
        match descriptor.physical_type() {
            Physical::INT32 => {
                let values: Vec<_> = self.wholes.iter().map(|number| *number as i32).collect();
                column.typed::<Int32Type>().write_batch(&values, definitions, repetitions)
            }
            Physical::FLOAT => {
                let values: Vec<_> = self.doubles.iter().map(|number| *number as f32).collect();
                column.typed::<FloatType>().write_batch(&values, definitions, repetitions)
            }
            Physical::INT64 => column.typed::<Int64Type>().write_batch(&self.wholes, definitions, repetitions),
            Physical::DOUBLE => column.typed::<DoubleType>().write_batch(&self.doubles, definitions, repetitions),
            Physical::BOOLEAN => column.typed::<BoolType>().write_batch(&self.booleans, definitions, repetitions),
            Physical::FIXED_LEN_BYTE_ARRAY => {
                let values: Vec<_> = arrays.map(FixedLenByteArray::from).collect();
                column.typed::<FixedLenByteArrayType>().write_batch(&values, definitions, repetitions)
            }
            _ => column.typed::<ByteArrayType>().write_batch(&arrays.collect::<Vec<_>>(), definitions, repetitions),
        }
    }

    /// Decimals wait as 16 bytes each, whatever their column takes.
    fn narrow_decimals(&mut self, descriptor: &ColumnDescriptor) {
        for decimal in std::mem::take(&mut self.bytes).as_chunks::<16>().0 {
            if descriptor.physical_type() == Physical::FIXED_LEN_BYTE_ARRAY {
                self.push_bytes(&decimal[16 - descriptor.type_length() as usize..]);
            } else {
                self.wholes.push(i128::from_be_bytes(*decimal) as i64);
            }
        }
    }
}
