//! What a record has for one column, and how that is read as each type.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use serde_json::value::RawValue;

use super::number::{Number, exact_float};
use crate::codec::event_time::{TimeReader, decimals_below_unit};
use crate::codec::json::without_byte_order_mark;
use crate::codec::pointer::text_of;

const NANOS_IN_A_DAY: i128 = 86_400_000_000_000;
/// The years 1 to 9999, in epoch milliseconds. Their first and last days often stand for "never" and "for ever".
pub(super) const YEARS: RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

/// Why a value does not fit. It follows the words "the value", and never quotes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Misfit(pub &'static str);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Field<'a> {
    Missing,
    Null,
    /// Several fields differ from the column's name only in case.
    Ambiguous,
    Json(Cow<'a, str>),
    Text(&'a str),
    /// In epoch milliseconds.
    Time(i64),
    /// The whole record.
    Data(&'a [u8]),
}

impl<'a> Field<'a> {
    pub fn of_json(json: impl Into<Cow<'a, str>>) -> Self {
        let json = json.into();
        if json == "null" { Self::Null } else { Self::Json(json) }
    }

    pub fn has_value(&self) -> bool {
        !matches!(self, Self::Missing | Self::Null)
    }

    /// A string without its quotes, or any other value as it is written. So a number or a boolean may stand in quotes.
    pub fn text(&self) -> Result<Cow<'_, str>, Misfit> {
        match self {
            Self::Json(json) => text_of(json).ok_or(Misfit("has half of a surrogate pair")),
            Self::Text(text) => Ok((*text).into()),
            Self::Time(millis) => Ok(millis.to_string().into()),
            Self::Data(data) => str::from_utf8(data).map(Into::into).map_err(|_| Misfit("is not UTF-8")),
            Self::Ambiguous => Err(Misfit("is in several fields whose names differ only in case")),
            Self::Missing | Self::Null => Err(Misfit("is missing")),
        }
    }

    pub fn json(&self) -> Result<Cow<'_, str>, Misfit> {
        match self {
            Self::Json(json) => Ok(json.as_ref().into()),
            Self::Text(text) => Ok(serde_json::Value::from(*text).to_string().into()),
            Self::Data(data) => serde_json::from_slice::<&RawValue>(without_byte_order_mark(data))
                .map(|json| json.get().into())
                .map_err(|_| Misfit("is not JSON")),
            other => other.text(),
        }
    }

    /// JSON has bytes as base64, and so has DynamoDB.
    pub fn bytes(&self) -> Result<Cow<'_, [u8]>, Misfit> {
        match self {
            Self::Data(data) => Ok((*data).into()),
            Self::Text(text) => Ok(text.as_bytes().into()),
            Self::Json(json) if !json.starts_with('"') => Err(Misfit("is not base64")),
            other => {
                let decoded = base64_simd::STANDARD.decode_to_vec(other.text()?.as_bytes());
                decoded.map(Into::into).map_err(|_| Misfit("is not base64"))
            }
        }
    }

    pub fn number(&self) -> Result<Number, Misfit> {
        Number::parse(&self.text()?).ok_or(Misfit("is not a number"))
    }

    /// Also `3.0` and `1e3`.
    pub fn whole(&self) -> Result<i64, Misfit> {
        if let Ok(whole) = self.text()?.parse() {
            return Ok(whole);
        }
        let whole = self.number()?.scaled(0).and_then(|whole| whole.try_into().ok());
        whole.ok_or(Misfit("is not a whole number of 64 bits"))
    }

    pub fn float<F: std::str::FromStr + std::fmt::LowerExp>(&self) -> Result<F, Misfit> {
        exact_float(&self.text()?).ok_or(Misfit("is not a number that the type holds with all its digits"))
    }

    pub fn boolean(&self) -> Result<bool, Misfit> {
        let text = self.text()?;
        if text == "1" || text.eq_ignore_ascii_case("true") {
            Ok(true)
        } else if text == "0" || text.eq_ignore_ascii_case("false") {
            Ok(false)
        } else {
            Err(Misfit("is not a boolean"))
        }
    }

    /// Epoch nanoseconds. A number is a time only if one unit puts it in the years 1980 to 2286.
    pub fn nanoseconds(&self, times: &TimeReader) -> Result<i128, Misfit> {
        let nanos = match self {
            Self::Time(millis) => Some(i128::from(*millis) * 1_000_000),
            other => {
                let text = other.text()?;
                let is_quoted = !matches!(other, Self::Json(json) if !json.starts_with('"'));
                times.read_date_and_time(text.trim(), is_quoted).or_else(|| nanoseconds_of_number(text.trim()))
            }
        };
        let is_in_years =
            |nanos: &i128| i64::try_from(nanos.div_euclid(1_000_000)).is_ok_and(|millis| YEARS.contains(&millis));
        nanos.filter(is_in_years).ok_or(Misfit("is not a time"))
    }

    /// Days since 1970.
    pub fn days(&self) -> Result<i32, Misfit> {
        match self.nanoseconds(&TimeReader::default()) {
            Ok(nanos) if nanos % NANOS_IN_A_DAY == 0 => Ok((nanos / NANOS_IN_A_DAY) as i32),
            _ => Err(Misfit("is not a date without a time of day")),
        }
    }

    /// The JSON of each element.
    pub fn elements(&self) -> Result<Vec<Field<'static>>, Misfit> {
        let json = self.text()?;
        let elements: Vec<&RawValue> = serde_json::from_str(&json).map_err(|_| Misfit("is not an array"))?;
        Ok(elements.into_iter().map(|element| Field::of_json(element.get().to_owned())).collect())
    }
}

fn nanoseconds_of_number(text: &str) -> Option<i128> {
    let number = Number::parse(text)?;
    let whole = text.parse::<f64>().ok()? as i128;
    number.scaled(decimals_below_unit(whole)?.into())
}
