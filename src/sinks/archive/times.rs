//! The times that an archive can hold. One time that a reader cannot makes it refuse a whole query.

use std::ops::RangeInclusive;

use crate::RawRecord;

/// From the year 1 to the year 9999, less a day at each end for time zones.
pub(super) const READABLE: RangeInclusive<i64> = -62_135_510_400_000..=253_402_128_000_000;

/// What partitions a record: its event time, or its arrival if that is wild.
pub(super) fn time_of(record: RawRecord<'_>) -> i64 {
    if READABLE.contains(&record.timestamp()) { record.timestamp() } else { record.arrival() }
}
