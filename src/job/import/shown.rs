//! The JSON of `state show`, which users may have edited.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::list::List;
use super::places::{Place, Places};
use crate::record::{Checkpoint, Position, SequenceNumber, ShardKey};
use crate::util::lenient;

#[derive(Deserialize)]
pub(crate) struct Shown {
    /// Where it was shown from.
    #[serde(default)]
    state: String,
    /// Null if they could not be counted. Earlier releases did not count them.
    #[serde(default = "no_keys")]
    parked_keys: Option<u64>,
    shards: List<ShownShard>,
    #[serde(default)]
    streams: List<ShownStream>,
    /// The stored entries of shards with records settled past their position.
    #[serde(default)]
    partly_settled: List<Checkpoint>,
    #[serde(default)]
    times: List<ShardTimes>,
}

fn no_keys() -> Option<u64> {
    Some(0)
}

#[derive(Deserialize)]
struct ShownStream {
    stream: String,
    start: Option<i64>,
    created: Option<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ShownShard {
    stream: String,
    shard: String,
    #[serde(deserialize_with = "Option::deserialize")]
    sequence: Option<SequenceNumber>,
    #[serde(default, deserialize_with = "lenient::whole")]
    subsequence: u32,
    #[serde(default)]
    ended: bool,
}

/// The times that go with a position. Without them a moved job could not tell what has expired.
#[derive(Deserialize, Serialize)]
pub(crate) struct ShardTimes {
    stream: String,
    shard: String,
    sequence: Option<SequenceNumber>,
    through: Option<i64>,
    start: Option<i64>,
}

impl From<&Checkpoint> for ShardTimes {
    fn from(checkpoint: &Checkpoint) -> Self {
        Self {
            stream: checkpoint.stream().into(),
            shard: checkpoint.shard().into(),
            sequence: checkpoint.sequence.clone(),
            through: checkpoint.through,
            start: checkpoint.start,
        }
    }
}

impl Shown {
    /// The positions have passed the parked records, so another state would never deliver them.
    pub fn refuse_to_leave_parked_keys(&self, target: &str) -> Result<(), String> {
        if self.parked_keys == Some(0) || self.state == target {
            return Ok(());
        }
        let problem = "comes from a state with parked keys, whose records are not in the file and would be lost";
        Err(format!("{problem}; replay them first and show the state again, or copy its whole folder instead"))
    }

    pub fn streams(&self) -> impl Iterator<Item = &str> {
        self.shards.0.iter().map(|shown| shown.stream.trim()).chain(self.streams.0.iter().map(|shown| &*shown.stream))
    }

    pub fn places(&self, stream: &str) -> Result<Places, String> {
        let shown = self.streams.0.iter().find(|shown| shown.stream == stream);
        let mut places = Places {
            start: shown.and_then(|shown| shown.start),
            created: shown.and_then(|shown| shown.created),
            ..Places::default()
        };
        let partly_settled: BTreeMap<_, _> = self.partly_settled.0.iter().map(|full| (full.key(), full)).collect();
        let times: BTreeMap<_, _> =
            self.times.0.iter().map(|times| (ShardKey::new(&times.stream, &times.shard), times)).collect();
        for shard in self.shards.0.iter().filter(|shard| shard.stream.trim() == stream) {
            let key = ShardKey::new(stream, shard.shard.trim());
            let mut checkpoint = Checkpoint::unread(&key);
            checkpoint.ended = shard.ended;
            if let Some(sequence) = shard.sequence.clone() {
                checkpoint.move_to(Position { sequence, subsequence: shard.subsequence }, false);
            }
            // A position that was edited no longer fits its times, or the ranges past it.
            if let Some(times) = times.get(&key).filter(|times| times.sequence == shard.sequence) {
                checkpoint.through = times.through;
                checkpoint.start = times.start;
            }
            let is_same =
                |full: &&&Checkpoint| full.position() == checkpoint.position() && full.ended == checkpoint.ended;
            let full = partly_settled.get(&key).filter(is_same).map(|full| Checkpoint::clone(full));
            places.add(key, Place::Exact(full.unwrap_or(checkpoint).into()))?;
        }
        Ok(places)
    }
}
