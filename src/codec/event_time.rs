//! A time in a record's JSON, as producers write it.

use jiff::civil::DateTime;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;
use serde_json::value::RawValue;

use super::pointer::{Pointer, text_of};
use crate::model::time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NoTime {
    /// It is missing, or no time at all.
    Unusable,
    /// It names no zone, and neither do the settings.
    WithoutZone,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TimeReader {
    /// For times that name none.
    zone: Option<TimeZone>,
}

impl TimeReader {
    /// `zone` is a name such as `Europe/Paris`, or an offset such as `+09:00`.
    pub fn in_zone(zone: &str) -> Option<Self> {
        DateTimeParser::new().parse_time_zone(zone.trim()).ok().map(|zone| Self { zone: Some(zone) })
    }

    /// Gives epoch milliseconds.
    pub fn read(&self, value: &RawValue) -> Result<i64, NoTime> {
        let text = &*text_of(value).ok_or(NoTime::Unusable)?;
        if let Some(time) = from_number(text).or_else(|| time::parse(text)) {
            return Ok(time);
        }
        let local: DateTime = text.parse().map_err(|_| NoTime::Unusable)?;
        let instant = self.zone.as_ref().ok_or(NoTime::WithoutZone)?.to_timestamp(local);
        instant.map(|instant| instant.as_millisecond()).map_err(|_| NoTime::Unusable)
    }
}

/// From 2001 to 2286, a time has 10 digits in seconds, 13 in milliseconds, 16 in microseconds and 19 in nanoseconds.
fn from_number(text: &str) -> Option<i64> {
    let (whole, seconds) = match text.parse::<i128>() {
        Ok(whole) => (whole, whole as f64),
        Err(_) => text
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite())
            .map(|number| (number.floor() as i128, number))?,
    };
    match whole.checked_ilog10().map(|log| log + 1) {
        Some(10) => Some(time::from_seconds(seconds)),
        Some(16) => (whole / 1000).try_into().ok(),
        Some(19) => (whole / 1_000_000).try_into().ok(),
        _ => whole.try_into().ok(),
    }
}

/// `watermarks.timestamp`, where it is a pointer.
#[derive(Clone, Debug)]
pub(crate) struct TimePointer {
    pub pointer: Pointer,
    pub reader: TimeReader,
}

impl TimePointer {
    pub fn find(&self, data: &[u8]) -> Result<i64, NoTime> {
        self.reader.read(self.pointer.find(data).ok_or(NoTime::Unusable)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_known_by_its_digits_or_placed_in_the_zone() {
        let read = |reader: &TimeReader, json: &str| reader.read(serde_json::from_str(json).unwrap());
        let tokyo = TimeReader::in_zone("Asia/Tokyo").unwrap();
        for json in [
            "1700000000.123",
            "1.700000000123E9",
            "\"1700000000123\"",
            "1700000000123456",
            "1700000000123456789",
            "\"2023-11-15T07:13:20.123\"",
            "\"2023-11-15 07:13:20.123456\"",
            r#""2023-11-14T23:13:20.123\u002B01:00""#,
        ] {
            assert_eq!(read(&tokyo, json), Ok(1_700_000_000_123), "{json}");
        }
        assert_eq!(read(&TimeReader::default(), "\"2023-11-15T07:13:20\""), Err(NoTime::WithoutZone));
        assert!(
            ["\"NaN\"", "1e300", "null", "[1]", "\"soon\""]
                .iter()
                .all(|json| read(&tokyo, json) == Err(NoTime::Unusable))
        );
    }
}
