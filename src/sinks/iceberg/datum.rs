//! A single value, as a partition has it, and in the binary form of bounds.

use apache_avro::types::Value as Avro;
use apache_avro::{AvroResult, Decimal};

/// Values of one kind sort as Iceberg sorts them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Datum {
    Boolean(bool),
    /// Also days since 1970.
    Int(i32),
    /// Also microseconds.
    Long(i64),
    /// Times ten to the column's scale.
    Decimal(i128),
    Text(String),
    Bytes(Vec<u8>),
}

/// Reads a big-endian number in two's complement, of at most 16 bytes.
pub(super) fn decimal_from_bytes(bytes: &[u8]) -> i128 {
    let sign = if bytes.first().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
    bytes.iter().fold(sign, |number, byte| number << 8 | i128::from(*byte))
}

/// Big-endian, in as few bytes as keep the sign.
pub(super) fn decimal_to_bytes(number: i128) -> Vec<u8> {
    let sign_bits = if number < 0 { number.leading_ones() } else { number.leading_zeros() };
    number.to_be_bytes()[(sign_bits as usize - 1) / 8..].to_vec()
}

impl Datum {
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Boolean(flag) => vec![u8::from(*flag)],
            Self::Int(number) => number.to_le_bytes().into(),
            Self::Long(number) => number.to_le_bytes().into(),
            Self::Decimal(number) => decimal_to_bytes(*number),
            Self::Text(text) => text.as_bytes().into(),
            Self::Bytes(bytes) => bytes.clone(),
        }
    }

    /// It is yet to be resolved against its schema, which may have a logical type.
    pub fn to_avro(&self) -> AvroResult<Avro> {
        Ok(match self {
            Self::Boolean(flag) => Avro::Boolean(*flag),
            Self::Int(number) => Avro::Int(*number),
            Self::Long(number) => Avro::Long(*number),
            Self::Decimal(number) => Avro::Decimal(Decimal::new(decimal_to_bytes(*number))?),
            Self::Text(text) => Avro::String(text.clone()),
            Self::Bytes(bytes) => Avro::Bytes(bytes.clone()),
        })
    }

    pub fn from_avro(value: &Avro) -> Option<Self> {
        match value {
            Avro::Union(_, inner) => Self::from_avro(inner),
            Avro::Boolean(flag) => Some(Self::Boolean(*flag)),
            Avro::Int(number) | Avro::Date(number) => Some(Self::Int(*number)),
            Avro::Long(number) | Avro::TimeMicros(number) | Avro::TimestampMicros(number) => Some(Self::Long(*number)),
            Avro::Decimal(number) => Some(Self::Decimal(decimal_from_bytes(&Vec::try_from(number).ok()?))),
            Avro::String(text) => Some(Self::Text(text.clone())),
            Avro::Bytes(bytes) => Some(Self::Bytes(bytes.clone())),
            _ => None,
        }
    }
}
