//! Years, months, days, hours and minutes in UTC, as partitions name them.

use std::ops::Range;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{Span, Timestamp};

/// From the coarsest to the finest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unit {
    Year,
    Month,
    Day,
    Hour,
    Minute,
}

impl Unit {
    pub const ALL: [Self; 5] = [Self::Year, Self::Month, Self::Day, Self::Hour, Self::Minute];

    /// By its letter in `strftime`.
    pub fn of_letter(letter: char) -> Option<Self> {
        "YmdHM".find(letter).map(|place| Self::ALL[place])
    }

    pub fn digits(self) -> usize {
        if self == Self::Year { 4 } else { 2 }
    }

    fn span(self) -> Span {
        match self {
            Self::Year => Span::new().years(1),
            Self::Month => Span::new().months(1),
            Self::Day => Span::new().days(1),
            Self::Hour => Span::new().hours(1),
            Self::Minute => Span::new().minutes(1),
        }
    }
}

/// What is known of a time, by [`Unit`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Calendar([Option<i16>; 5]);

impl Calendar {
    /// Nothing is known of a time outside the years 0 to 9999.
    pub fn at(time: i64) -> Self {
        let civil = Timestamp::from_millisecond(time).map(|time| Offset::UTC.to_datetime(time));
        civil.ok().filter(|civil| civil.year() >= 0).map_or_else(Self::default, |civil| {
            let values =
                [civil.year(), civil.month().into(), civil.day().into(), civil.hour().into(), civil.minute().into()];
            Self(values.map(Some))
        })
    }

    pub fn get(self, unit: Unit) -> Option<i16> {
        self.0[unit as usize]
    }

    pub fn set(&mut self, unit: Unit, value: i16) {
        self.0[unit as usize] = Some(value);
    }

    pub fn down_to(mut self, finest: Unit) -> Self {
        self.0[finest as usize + 1..].fill(None);
        self
    }

    /// The times that agree with all units from the year down to the first unknown one. None without a valid date.
    pub fn period(self) -> Option<Range<i64>> {
        let finest = Unit::ALL.into_iter().take_while(|unit| self.get(*unit).is_some()).last()?;
        let [year, month, day, hour, minute] = self.down_to(finest).0;
        let narrow = |value: Option<i16>, first: i8| value.map_or(first, |value| value as i8);
        let start =
            DateTime::new(year?, narrow(month, 1), narrow(day, 1), narrow(hour, 0), narrow(minute, 0), 0, 0).ok()?;
        let millis = |civil| Offset::UTC.to_timestamp(civil).ok().map(Timestamp::as_millisecond);
        Some(millis(start)?..millis(start.checked_add(finest.span()).ok()?)?)
    }
}
