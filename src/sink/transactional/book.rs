//! What a process knows of the destination's positions, and what they mean for the job's own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::api::Move;
use super::position::{Era, StoredPosition};
use crate::record::{Checkpoint, Shard, ShardKey};
use crate::source::Listed;
use crate::state::{JobState, merge_into};
use crate::util::{Error, ErrorKind, Result, time};

/// An ended shard's position is kept this long past the retention, so that every member's listing has lost the shard.
const OBSOLETE_AFTER: Duration = Duration::from_hours(24);

/// How one stream's positions are kept.
#[derive(Debug)]
pub(super) struct StreamEntry {
    /// What the keys of its shards begin with.
    pub prefix: String,
    pub era: Era,
    /// Where the job stood when it began with this destination. It never goes back further.
    pub baseline: Vec<Checkpoint>,
}

/// Invariant: while `restores` stays the same, each position that counts only moves forward. So a session that was opened
/// at one may commit its next records from whatever that position has become.
#[derive(Debug, Default)]
pub(super) struct PositionBook {
    /// The job's generation that `streams` belong to. None before the first subtask starts.
    pub generation: Option<u64>,
    streams: BTreeMap<Arc<str>, StreamEntry>,
    /// None before the first read.
    stored: Option<BTreeMap<ShardKey, StoredPosition>>,
    /// How often all sessions had to be dropped.
    pub restores: u64,
    /// The digests of filters and statements that are known to be this job's.
    pub definitions: BTreeSet<String>,
}

impl PositionBook {
    /// Sessions of an earlier generation may still be open, and must not write into this one.
    pub fn begin_generation(&mut self, generation: u64, streams: BTreeMap<Arc<str>, StreamEntry>) {
        self.restores += u64::from(self.generation.is_some());
        self.generation = Some(generation);
        self.streams = streams;
        self.stored = None;
    }

    /// What is stored for a shard, even if it does not count.
    pub fn stored(&self, key: &ShardKey) -> Option<&StoredPosition> {
        self.stored.as_ref()?.get(key)
    }

    /// A position from before a reset, or of an earlier stream with the same name, does not count.
    fn counts(&self, position: &StoredPosition) -> bool {
        position.era.compare(self.streams[position.checkpoint.stream()].era).is_ge()
    }

    pub fn position(&self, key: &ShardKey) -> Option<&StoredPosition> {
        self.stored(key).filter(|position| self.counts(position))
    }

    /// Takes a fresh read. Gives a shard whose position has gone back, if one has.
    pub fn take_read(
        &mut self,
        fresh: BTreeMap<ShardKey, StoredPosition>,
        listings: &[Arc<Listed>],
    ) -> Option<ShardKey> {
        let known = self.stored.replace(fresh)?;
        let keys = known.keys().chain(self.stored.iter().flat_map(BTreeMap::keys));
        let has_gone_back = |key: &&ShardKey| match (known.get(*key).filter(|old| self.counts(old)), self.position(key))
        {
            (Some(old), Some(new)) => !new.follows(old),
            (Some(old), None) => !self.is_obsolete(old, listings, Duration::ZERO),
            // A later era may have begun anywhere, also before the place at which our session began.
            (None, Some(new)) => new.era.compare(self.streams[&key.stream].era).is_gt(),
            (None, None) => false,
        };
        let gone_back = { keys }.find(has_gone_back).cloned();
        self.restores += u64::from(gone_back.is_some());
        gone_back
    }

    /// Whether nothing can read the shard again. One in the baseline would look unfinished without its position.
    fn is_obsolete(&self, position: &StoredPosition, listings: &[Arc<Listed>], margin: Duration) -> bool {
        let checkpoint = &position.checkpoint;
        if !checkpoint.ended {
            return false;
        }
        let key = checkpoint.key();
        let Some(listed) = listings.iter().find(|listed| listed.stream == key.stream) else { return false };
        let (Some(retention), Some(through)) = (listed.retention, checkpoint.through) else { return false };
        listed.topology.get(&key.shard).is_none()
            && time::between(through, listed.time) > retention + margin
            && !self.streams[&key.stream].baseline.iter().any(|entry| entry.key() == key && !entry.ended)
    }

    /// The keys that a commit may delete, unless it has `moves` for them.
    pub fn obsolete_keys(&self, listings: &[Arc<Listed>], moves: &[Move]) -> Vec<String> {
        let positions = self.stored.iter().flatten();
        let obsolete = positions.filter(|(_, position)| self.is_obsolete(position, listings, OBSOLETE_AFTER));
        let keys = obsolete.map(|(shard, _)| self.key_of(shard));
        keys.filter(|key| !moves.iter().any(|step| step.key == *key)).collect()
    }

    /// Keys of streams that this job does not read are passed over.
    pub fn parse(&self, texts: BTreeMap<String, String>) -> Result<BTreeMap<ShardKey, StoredPosition>> {
        let mut positions = BTreeMap::new();
        for (key, text) in texts {
            if !self.streams.values().any(|stream| key.starts_with(&stream.prefix)) {
                continue;
            }
            let refuse = |kind, problem| Error::new(kind, format_args!("the destination's position {key:?} {problem}"));
            let position = StoredPosition::parse(text).map_err(|problem| refuse(ErrorKind::State, problem))?;
            let Some(stream) = self.streams.get(position.checkpoint.stream()) else { continue };
            if position.era.created.zip(stream.era.created).is_some_and(|(theirs, ours)| theirs > ours) {
                return Err(refuse(ErrorKind::StreamRecreated, "is of a later stream with the same name".into()));
            }
            if key == self.key_of(&position.checkpoint.key()) {
                positions.insert(position.checkpoint.key(), position);
            }
        }
        Ok(positions)
    }

    fn key_of(&self, shard: &ShardKey) -> String {
        format!("{}{}", self.streams[&shard.stream].prefix, shard.shard)
    }

    /// The position that a commit up to `checkpoint` stores. One that was adopted from a later era keeps that era.
    pub fn next_position(&self, definition: &str, checkpoint: Checkpoint) -> StoredPosition {
        let key = checkpoint.key();
        StoredPosition::new(
            self.position(&key).map_or(self.streams[&key.stream].era, |old| old.era),
            definition.into(),
            checkpoint,
        )
    }

    /// The move of `shard` to `to`. Its first also compares the ends of its parents.
    pub fn moves(&self, shard: &Shard, to: &StoredPosition) -> Vec<Move> {
        let from = self.stored(&shard.key).map(|from| from.text.clone());
        let mut moves = vec![Move { key: self.key_of(&shard.key), from, to: to.text.clone() }];
        if self.position(&shard.key).is_none() {
            for parent in shard.parent_keys() {
                if let Some(end) = self.position(&parent)
                    && end.checkpoint.ended
                {
                    moves.push(Move { key: self.key_of(&parent), from: Some(end.text.clone()), to: end.text.clone() });
                }
            }
        }
        moves
    }

    pub fn note_committed(&mut self, position: StoredPosition) {
        self.stored.get_or_insert_default().insert(position.checkpoint.key(), position);
    }

    /// Puts the destination's positions in the place of those in `state`, and gives the shards that it has unended.
    ///
    /// A snapshot's checkpoint stays if it builds on the very position that the destination has. It is then further
    /// only by filtered records and quiet time, which no commit stores.
    pub fn apply_to(&self, state: &mut JobState) -> BTreeSet<ShardKey> {
        let counting = self.stored.iter().flat_map(BTreeMap::values).filter(|position| self.counts(position));
        let mut digests = BTreeMap::new();
        let mut unended = BTreeSet::new();
        let mut positions = BTreeMap::new();
        for position in counting {
            digests.insert(position.checkpoint.key(), position.digest());
            merge_into(&mut positions, &position.checkpoint);
            if !position.checkpoint.ended {
                unended.insert(position.checkpoint.key());
            }
        }
        for entry in self.streams.values().flat_map(|stream| &stream.baseline) {
            merge_into(&mut positions, entry);
        }
        for entry in state.shards().chain(state.entries()) {
            if !self.streams.contains_key(entry.stream()) || entry.committed.as_ref() == digests.get(&entry.key()) {
                merge_into(&mut positions, entry);
            }
        }
        for (key, checkpoint) in &mut positions {
            if self.streams.contains_key(&key.stream) {
                checkpoint.committed = digests.get(key).cloned();
            }
        }
        state.positions = positions;
        unended
    }
}
