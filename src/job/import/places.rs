//! What a file says of one stream, whichever kind of file it is.

use std::collections::BTreeMap;

use crate::record::{Checkpoint, Position, ShardKey};

#[derive(Clone)]
pub(crate) enum Place {
    After(Position),
    Latest,
    /// KCL keeps the time in its application's settings, not in the table.
    AtTimestamp,
    /// As it is to be stored.
    Exact(Box<Checkpoint>),
}

#[derive(Default)]
pub(crate) struct Places {
    pub shards: BTreeMap<ShardKey, Place>,
    /// The time at which shards without a position start.
    pub start: Option<i64>,
    pub created: Option<i64>,
    /// KCL deletes the lease of a shard once its children are being read.
    pub omits_ended_parents: bool,
}

impl Places {
    pub fn add(&mut self, key: ShardKey, place: Place) -> Result<(), String> {
        self.shards.insert(key.clone(), place).map_or(Ok(()), |_| Err(format!("{key} is there twice")))
    }
}
