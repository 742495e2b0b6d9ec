//! Durations as Go writes them. No well-kept crate both reads `.5m` and prints `2h45m0.5s`.

use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error as _};

use super::error::{Error, ErrorKind};
use super::lenient::Scalar;

const SECOND: u128 = 1_000_000_000;
const UNITS: [(&str, u128); 8] = [
    ("ns", 1),
    ("us", 1_000),
    ("µs", 1_000),
    ("μs", 1_000),
    ("ms", 1_000_000),
    ("s", SECOND),
    ("m", 60 * SECOND),
    ("h", 3600 * SECOND),
];

/// Reads a Go duration such as `1m30s` or `1.5s`.
///
/// ```
/// assert_eq!(shardmux::codec::parse_duration(".5m")?, std::time::Duration::from_secs(30));
/// # Ok::<(), shardmux::Error>(())
/// ```
pub fn parse(text: &str) -> Result<Duration, Error> {
    nanoseconds(text.trim())
        .and_then(|nanos| i64::try_from(nanos).ok())
        .map(|nanos| Duration::from_nanos(nanos as u64))
        .ok_or_else(|| {
            let forms = "a number and a unit (ns, us, ms, s, m, h), such as \"250ms\" or \"1m30s\"";
            Error::new(ErrorKind::Settings, format_args!("{text:?} is not a duration; write {forms}"))
        })
}

fn nanoseconds(text: &str) -> Option<u128> {
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0u128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit.trim())?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        total =
            total.checked_add(digits.checked_mul(*scale)? / 10u128.checked_pow(fraction.len().try_into().ok()?)?)?;
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
}

/// Prints a duration as Go does.
///
/// ```
/// assert_eq!(shardmux::codec::format_duration(std::time::Duration::from_secs(90)), "1m30s");
/// ```
pub fn format(duration: Duration) -> String {
    let decimal = |nanos: u128, digits: usize| {
        let scale = 10u128.pow(digits as u32);
        let fraction = format!(".{:0digits$}", nanos % scale);
        format!("{}{}", nanos / scale, fraction.trim_end_matches('0').trim_end_matches('.'))
    };
    let nanos = duration.as_nanos();
    let minutes = duration.as_secs() / 60;
    let seconds = decimal(nanos % (60 * SECOND), 9);
    match nanos {
        0 => "0s".into(),
        1..1_000 => format!("{nanos}ns"),
        1_000..1_000_000 => format!("{}µs", decimal(nanos, 3)),
        1_000_000..SECOND => format!("{}ms", decimal(nanos, 6)),
        _ if minutes == 0 => format!("{seconds}s"),
        _ if minutes < 60 => format!("{minutes}m{seconds}s"),
        _ => format!("{}h{}m{seconds}s", minutes / 60, minutes % 60),
    }
}

/// For people: whole seconds.
pub(crate) fn format_rough(duration: Duration) -> String {
    format(Duration::from_secs(duration.as_secs()))
}

fn from_scalar(scalar: &Scalar) -> Result<Duration, Error> {
    match scalar {
        Scalar::Whole(nanos) if i64::try_from(*nanos).is_ok() => Ok(Duration::from_nanos(*nanos)),
        other => parse(&other.to_string()),
    }
}

/// For a setting: a duration as text, or a number of nanoseconds.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    from_scalar(&Scalar::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// As [`deserialize`], or `"off"`.
pub fn deserialize_or_off<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    match Scalar::deserialize(deserializer)? {
        Scalar::Text(text) if text.trim().eq_ignore_ascii_case("off") => Ok(None),
        other => from_scalar(&other).map(Some).map_err(|error| D::Error::custom(format_args!("{error}, or \"off\""))),
    }
}

/// Refuses a period so short that it can only be a number of seconds written without its unit.
pub fn require_period(key: &str, period: Duration) -> Result<(), Error> {
    if period < Duration::from_millis(1) {
        let problem =
            format!("{} is under 1ms (a bare number counts nanoseconds); write a unit, as in \"5s\"", format(period));
        return Err(Error::setting(key, problem));
    }
    Ok(())
}
