//! Holds what a file says of a stream against the stream's listing.

use std::collections::BTreeMap;

use super::places::{Place, Places};
use crate::record::{Checkpoint, Shard, ShardKey, StartFrom, StreamStart};
use crate::source::Listing;
use crate::util::{Error, Result};

impl Places {
    pub fn start(&self, stream: &str, listing: &Listing) -> Result<StreamStart> {
        if self.start > Some(listing.time + 1000) {
            return Err(Error::setting("streams", format_args!("the file starts stream {stream:?} in the future")));
        }
        let start = StreamStart {
            start: self.start,
            created: self.created.or(listing.created),
            ..listing.oldest_start(stream)
        };
        start.check_same_stream(listing.created)?;
        Ok(start)
    }

    pub fn checkpoints(&self, stream: &str, listing: &Listing, from: StartFrom) -> Result<Vec<Checkpoint>, String> {
        let listed: BTreeMap<_, _> = listing.shards.iter().map(|shard| (&shard.key, shard)).collect();
        if let Some(first) = self.shards.keys().next()
            && !self.shards.keys().any(|key| listed.contains_key(key))
        {
            return Err(format!("stream {stream:?} has none of the file's shards, such as {first}; check --stream"));
        }
        let mut checkpoints = BTreeMap::new();
        for (key, place) in &self.shards {
            let checkpoint = checkpoint(key, place, listing.time, from);
            match listed.get(key) {
                Some(shard) if checkpoint.ended && !shard.is_closed() => {
                    let advice =
                        "the file may belong to an earlier stream of that name; fix it, or use `shardmux state reset`";
                    return Err(format!("ends {key}, which is open and would never be read; {advice}"));
                }
                None if !checkpoint.ended => {
                    tracing::warn!(
                        "{key} does not exist and has not ended, so a run will report it as a loss; is it mistyped?"
                    );
                }
                _ => {}
            }
            checkpoints.insert(key.clone(), checkpoint);
        }
        if self.omits_ended_parents {
            end_omitted_ancestors(&mut checkpoints, &listed);
        }
        Ok(checkpoints.into_values().collect())
    }
}

fn checkpoint(key: &ShardKey, place: &Place, now: i64, from: StartFrom) -> Checkpoint {
    let mut checkpoint = Checkpoint::unread(key);
    match (place, from) {
        (Place::Exact(exact), _) => checkpoint.clone_from(exact),
        (Place::After(position), _) => checkpoint.move_to(position.clone(), false),
        (Place::Latest, _) => checkpoint.start = Some(now),
        (Place::AtTimestamp, StartFrom::At(at)) => checkpoint.start = Some(at.min(now)),
        (Place::AtTimestamp, _) => {
            tracing::warn!(
                "{key} is at AT_TIMESTAMP, and source.from gives no time, so it starts at its oldest record"
            );
        }
    }
    checkpoint
}

fn end_omitted_ancestors(checkpoints: &mut BTreeMap<ShardKey, Checkpoint>, listed: &BTreeMap<&ShardKey, &Shard>) {
    let mut pending: Vec<_> = checkpoints.keys().cloned().collect();
    while let Some(key) = pending.pop() {
        for parent in listed.get(&key).into_iter().flat_map(|shard| shard.parent_keys()) {
            if listed.contains_key(&parent) && !checkpoints.contains_key(&parent) {
                checkpoints.insert(parent.clone(), Checkpoint::ended(&parent, None));
                pending.push(parent);
            }
        }
    }
}
