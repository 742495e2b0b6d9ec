//! A time in a record's JSON, as producers write it.

use std::ops::Range;

use jiff::civil::{DateTime, Time};
use jiff::fmt::temporal::{DateTimeParser, Pieces};
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::pointer::{Pointer, text_of};
use crate::util::time;

/// From 1980 to 2286. No two units give a time within it for one number.
const LIKELY_SECONDS: Range<i128> = 315_532_800..10_003_564_800;
/// A bare number outside these years is likelier to count milliseconds than to spell a date.
const LIKELY_YEARS: Range<u32> = 1900..2287;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// Reads times in the spellings that producers use.
#[derive(Clone, Debug, Default)]
pub struct TimeReader {
    /// For times that name none. None is UTC.
    pub zone: Option<TimeZone>,
}

impl TimeReader {
    /// `zone` is a name such as `Europe/Paris`, or an offset such as `+09:00`.
    pub fn in_zone(zone: &str) -> Option<Self> {
        DateTimeParser::new().parse_time_zone(zone.trim()).ok().map(|zone| Self { zone: Some(zone) })
    }

    /// Gives the epoch milliseconds of a JSON value.
    pub fn read(&self, json: &str) -> Option<i64> {
        let text = text_of(json)?;
        let text = text.trim();
        let is_quoted = json.starts_with('"');
        let millis = |nanos: i128| nanos.div_euclid(1_000_000).try_into().ok();
        match self.read_compact(text, is_quoted) {
            Some(nanos) => millis(nanos),
            None => from_number(text).or_else(|| millis(self.read_spelled(text)?)),
        }
    }

    /// Gives the epoch nanoseconds of a time that is written by the calendar, and not as a count.
    pub fn read_date_and_time(&self, text: &str, is_quoted: bool) -> Option<i128> {
        self.read_compact(text, is_quoted).or_else(|| self.read_spelled(text))
    }

    /// `20240305` or `20240305102030`.
    fn read_compact(&self, text: &str, is_quoted: bool) -> Option<i128> {
        if !matches!(text.len(), 8 | 14) || !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        if !is_quoted && !LIKELY_YEARS.contains(&text[..4].parse().ok()?) {
            return None;
        }
        let (date, time) = text.split_at(8);
        self.read_iso(&format!("{date}T{time:0<6}"), None)
    }

    /// ISO 8601, with or without a space before its zone.
    fn read_spelled(&self, text: &str) -> Option<i128> {
        if let Some(time) = self.read_iso(text, None) {
            return Some(time);
        }
        let after_time = text.find(':')?;
        let (local, rest) = text.split_at(after_time + text[after_time..].find(' ')?);
        // An offset may have a name beside it, as in Go's `+0900 JST` or in `UTC +09:00`.
        let offset = rest.split_whitespace().find(|word| word.starts_with(['+', '-']));
        self.read_iso(local, Some(zone_named(offset.or(rest.split_whitespace().next())?)?))
    }

    /// It works on the calendar, since the library's instants end a day before the year 9999 does.
    fn read_iso(&self, text: &str, zone_after_space: Option<TimeZone>) -> Option<i128> {
        let pieces = Pieces::parse(text).ok()?;
        let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
        let offset = match pieces.to_numeric_offset() {
            Some(offset) => offset,
            None => {
                let zone = pieces.to_time_zone().ok()?.or(zone_after_space).or_else(|| self.zone.clone());
                match zone.unwrap_or(TimeZone::UTC).to_ambiguous_timestamp(local).offset() {
                    AmbiguousOffset::Unambiguous { offset } => offset,
                    AmbiguousOffset::Gap { before, .. } | AmbiguousOffset::Fold { before, .. } => before,
                }
            }
        };
        Some(local.duration_since(EPOCH).as_nanos() - i128::from(offset.seconds()) * 1_000_000_000)
    }
}

/// `Z`, `UTC`, `+0900`, `GMT+09:00` or a name in the zone database.
fn zone_named(word: &str) -> Option<TimeZone> {
    match word.strip_prefix("UTC").or(word.strip_prefix("GMT")).unwrap_or(word) {
        "" | "Z" => Some(TimeZone::UTC),
        offset if offset.starts_with(['+', '-']) => DateTimeParser::new().parse_time_zone(offset).ok(),
        _ => TimeZone::get(word).ok(),
    }
}

/// How many decimal places lie between the unit that `count` is in and a nanosecond. None if no unit gives a likely year.
pub fn decimals_below_unit(count: i128) -> Option<u32> {
    [9, 6, 3, 0].into_iter().find(|decimals| LIKELY_SECONDS.contains(&(count / 10i128.pow(9 - decimals))))
}

fn from_number(text: &str) -> Option<i64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite())?;
    // A double does not hold nanoseconds exactly.
    let whole = text.parse().unwrap_or(number.floor() as i128);
    if LIKELY_SECONDS.contains(&whole) {
        return Some(time::from_seconds(number));
    }
    let finer = [1000, 1_000_000].into_iter().map(|per_millisecond| whole / per_millisecond);
    let likely = finer.into_iter().find(|millis| LIKELY_SECONDS.contains(&(millis / 1000)));
    likely.unwrap_or(whole).try_into().ok()
}

/// `watermarks.timestamp`, where it is a pointer.
#[derive(Clone, Debug)]
pub struct TimePointer {
    /// Where the time is.
    pub pointer: Pointer,
    /// How it is read.
    pub reader: TimeReader,
}

impl TimePointer {
    /// The event time in a record's data, in epoch milliseconds.
    pub fn find(&self, data: &[u8]) -> Option<i64> {
        self.reader.read(&self.pointer.find(data)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_one_time_gives_that_time() {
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
            "\"2023-11-14 22:13:20.123 UTC\"",
            "\"2023-11-14 22:13:20.123 Z\"",
            "\"2023-11-14 17:13:20,123 -05:00\"",
            "\"2023-11-15 07:13:20.123 +0900 JST\"",
            "\"2023-11-15 07:13:20.123 GMT+0900\"",
            "\"2023-11-15 07:13:20.123 UTC +09:00\"",
            "\"2023-11-14 23:13:20.123 Europe/Paris\"",
            "\"2023-11-14T23:13:20.123[Europe/Paris]\"",
        ] {
            assert_eq!(tokyo.read(json), Some(1_700_000_000_123), "{json}");
        }
        for json in
            ["\"NaN\"", "1e300", "null", "[1]", "\"soon\"", "\"2023-11-14 10:13:20 PM\"", "\"2023-11-14 10:13:20 JST\""]
        {
            assert_eq!(tokyo.read(json), None, "{json}");
        }
    }

    #[test]
    fn digits_are_a_date_or_count_the_unit_that_gives_a_likely_year() {
        for (json, expected) in [
            ("20240305", "2024-03-05T00:00:00Z"),
            ("\"20240305102030\"", "2024-03-05T10:20:30Z"),
            ("\"2024-03-05 10:20:30\"", "2024-03-05T10:20:30Z"),
            ("\"00010101\"", "0001-01-01T00:00:00Z"),
            ("315532800", "1980-01-01T00:00:00Z"),
            ("315532800000", "1980-01-01T00:00:00Z"),
            ("315532800000000", "1980-01-01T00:00:00Z"),
            ("315532800000000000", "1980-01-01T00:00:00Z"),
            ("10003564799", "2286-12-31T23:59:59Z"),
            ("315532799", "1970-01-04T15:38:52.799Z"),
            ("20241305", "1970-01-01T05:37:21.305Z"),
            ("-86400000", "1969-12-31T00:00:00Z"),
        ] {
            assert_eq!(TimeReader::default().read(json), time::parse(expected), "{json}");
        }
    }
}
