//! Writes a field as the text that a column's type reads.
//!
//! PostgreSQL rounds numbers and times to fit, cuts spaces off a text, and takes `now` for a time. So those are judged here.

use std::fmt::Write;

use jiff::SignedDuration;
use jiff::civil::DateTime;
use tokio_postgres::types::Type;

use super::names::LONGEST_NAME;
use crate::codec::event_time::TimeReader;
use crate::sinks::columns::{ColumnType, Field, Misfit};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
/// The modifiers of texts and numbers begin at this.
const MODIFIER_BASE: i32 = 4;
/// The bit of an interval's modifier that `interval day` and its kin lack.
const INTERVAL_SECONDS: i32 = 1 << 28;
const MICROSECONDS: u32 = 6;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SqlType {
    /// Of the value or its elements, as SQL. It has no length, since a cast to one would cut.
    name: String,
    rule: Rule,
    is_array: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Text,
    /// The type is left to read its own text, as an enum is.
    Other,
    ShortText {
        characters: usize,
    },
    Name {
        bytes: usize,
    },
    Boolean,
    Whole,
    Real,
    Double,
    AnyNumber,
    Decimal {
        precision: i64,
        scale: i64,
    },
    Timestamp {
        decimals: u32,
        has_zone: bool,
    },
    Date,
    TimeOfDay {
        decimals: u32,
        has_zone: bool,
    },
    Interval {
        decimals: u32,
        has_seconds: bool,
    },
    Json,
    Bytes,
}

impl SqlType {
    pub fn of_catalog(oid: u32, name: String, modifier: i32, is_array: bool) -> Self {
        let size = (modifier >= MODIFIER_BASE).then_some(modifier - MODIFIER_BASE);
        let decimals = (modifier as u32 & 0xffff).min(MICROSECONDS);
        let rule = match Type::from_oid(oid).unwrap_or(Type::UNKNOWN) {
            Type::TEXT | Type::UUID => Rule::Text,
            Type::VARCHAR | Type::BPCHAR => {
                size.map_or(Rule::Text, |size| Rule::ShortText { characters: size as usize })
            }
            Type::NAME => Rule::Name { bytes: LONGEST_NAME },
            Type::CHAR => Rule::Name { bytes: 1 },
            Type::BOOL => Rule::Boolean,
            Type::INT2 | Type::INT4 | Type::INT8 => Rule::Whole,
            Type::FLOAT4 => Rule::Real,
            Type::FLOAT8 => Rule::Double,
            // The scale has 11 bits, and may be negative.
            Type::NUMERIC => size.map_or(Rule::AnyNumber, |size| Rule::Decimal {
                precision: (size >> 16).into(),
                scale: (((size & 0x7ff) ^ 0x400) - 0x400).into(),
            }),
            // Its own text depends on the server's locale.
            Type::MONEY => {
                return Self { name: "numeric".into(), rule: Rule::Decimal { precision: 19, scale: 2 }, is_array };
            }
            Type::TIMESTAMPTZ => Rule::Timestamp { decimals, has_zone: true },
            Type::TIMESTAMP => Rule::Timestamp { decimals, has_zone: false },
            Type::DATE => Rule::Date,
            Type::TIME => Rule::TimeOfDay { decimals, has_zone: false },
            Type::TIMETZ => Rule::TimeOfDay { decimals, has_zone: true },
            Type::INTERVAL => Rule::Interval { decimals, has_seconds: modifier & INTERVAL_SECONDS != 0 },
            Type::JSON | Type::JSONB => Rule::Json,
            Type::BYTEA => Rule::Bytes,
            _ => Rule::Other,
        };
        Self { name, rule, is_array }
    }

    pub fn of_column(kind: &ColumnType) -> Self {
        let (name, rule) = match kind {
            ColumnType::String => ("text", Rule::Text),
            ColumnType::Int64 => ("bigint", Rule::Whole),
            ColumnType::Double => ("double precision", Rule::Double),
            ColumnType::Boolean => ("boolean", Rule::Boolean),
            ColumnType::Timestamp => ("timestamptz", Rule::Timestamp { decimals: MICROSECONDS, has_zone: true }),
            ColumnType::Date => ("date", Rule::Date),
            ColumnType::Decimal { precision, scale } => {
                ("numeric", Rule::Decimal { precision: (*precision).into(), scale: (*scale).into() })
            }
            ColumnType::List(element)
                if !matches!(Self::of_column(element), Self { rule: Rule::Json, .. } | Self { is_array: true, .. }) =>
            {
                return Self { is_array: true, ..Self::of_column(element) };
            }
            ColumnType::List(_) | ColumnType::Map(_) | ColumnType::Struct(_) | ColumnType::Table(_) => {
                return Self::json();
            }
        };
        Self { name: name.into(), rule, is_array: false }
    }

    pub fn json() -> Self {
        Self { name: "jsonb".into(), rule: Rule::Json, is_array: false }
    }

    pub fn reads_its_own_text(&self) -> bool {
        self.rule == Rule::Other
    }

    pub fn sql(&self) -> String {
        format!("{}{}", self.name, if self.is_array { "[]" } else { "" })
    }

    /// Adds the text of a field that has a value to `out`.
    pub fn write(&self, field: &Field<'_>, times: &TimeReader, out: &mut String) -> Result<(), Misfit> {
        if !self.is_array {
            return self.rule.write(field, times, out);
        }
        let mut texts = Vec::new();
        for element in field.elements()? {
            let mut text = String::new();
            if element.has_value() {
                self.rule.write(&element, times, &mut text)?;
                texts.push(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")));
            } else {
                texts.push("NULL".into());
            }
        }
        out.extend(["{", &texts.join(","), "}"]);
        Ok(())
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Misfit> {
    if holds { Ok(()) } else { Err(Misfit(otherwise)) }
}

fn require_decimals(time: &str, most: u32) -> Result<(), Misfit> {
    let fraction = time.rsplit_once('.').map_or("", |(_, fraction)| fraction);
    let digits = fraction.split(|digit: char| !digit.is_ascii_digit()).next().unwrap_or_default();
    require(digits.trim_end_matches('0').len() <= most as usize, "has a finer fraction of a second than the type")
}

impl Rule {
    fn write(self, field: &Field<'_>, times: &TimeReader, out: &mut String) -> Result<(), Misfit> {
        match self {
            Self::Boolean => out.push(if field.boolean()? { 't' } else { 'f' }),
            Self::Whole => out.push_str(itoa::Buffer::new().format(field.whole()?)),
            Self::Json => out.push_str(&field.json()?),
            Self::Bytes => out.extend(["\\x", &hex::encode(field.bytes()?)]),
            Self::Date => write_time(EPOCH + SignedDuration::from_hours(24 * i64::from(field.days()?)), out),
            Self::Timestamp { decimals, has_zone } => {
                // A column without a zone gets the time as it is written, or in UTC if it names a zone.
                let nanos = field.nanoseconds(if has_zone { times } else { &TimeReader { zone: None } })?;
                require(nanos % 10i128.pow(9 - decimals) == 0, "has a finer fraction of a second than the type")?;
                write_time(EPOCH + SignedDuration::from_nanos_i128(nanos), out);
                out.push_str("+00");
            }
            Self::Text if matches!(field, Field::Time(_)) => {
                write_time(EPOCH + SignedDuration::from_nanos_i128(field.nanoseconds(times)?), out);
                out.push('Z');
            }
            _ => {
                let text = field.text()?;
                self.check_text(field, &text)?;
                out.push_str(&text);
            }
        }
        Ok(())
    }

    /// For the types that are sent as they are written.
    fn check_text(self, field: &Field<'_>, text: &str) -> Result<(), Misfit> {
        require(!text.contains('\0'), "has a NUL character, which PostgreSQL cannot store")?;
        let is_special = matches!(text, "NaN" | "Infinity" | "-Infinity");
        match self {
            Self::ShortText { characters } => require(text.chars().count() <= characters, "is longer than the type"),
            Self::Name { bytes } => require(text.len() <= bytes, "is longer than the type"),
            Self::Real if !is_special => field.float::<f32>().map(drop),
            Self::Double if !is_special => field.float::<f64>().map(drop),
            Self::AnyNumber => field.number().map(drop),
            Self::Decimal { precision, scale } => {
                require(field.number()?.fits(precision, scale), "has more digits than the type")
            }
            Self::TimeOfDay { decimals, has_zone } => {
                let (clock, zone) = text.split_at(text.find(['+', '-', 'Z']).unwrap_or(text.len()));
                let is_clock = clock.contains(':') && clock.bytes().all(|byte| b"0123456789:.".contains(&byte));
                require(is_clock && zone.is_empty() != has_zone, "is not a time of day like the type's")?;
                require_decimals(text, decimals)
            }
            Self::Interval { decimals, has_seconds } => {
                require(has_seconds, "could be cut by an interval type without seconds")?;
                require(text.parse::<f64>().is_err(), "is a number without a unit")?;
                require_decimals(text, decimals)
            }
            _ => Ok(()),
        }
    }
}

fn write_time(time: DateTime, out: &mut String) {
    write!(out, "{time}").expect("a string takes any text");
}
