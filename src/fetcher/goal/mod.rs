//! Where a bounded run ends.

pub(crate) mod cutter;
