//! The time before which a whole job has settled every record that is on time. Unlike the job's watermark, it goes on
//! while a stream is quiet, and it waits for a subtask that is down.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::fetcher::goal::ARRIVAL_DISORDER_MS;
use crate::record::{Completion, ShardEntry, ShardKey};
use crate::source::Listed;
use crate::state::JobState;
use crate::util::time;

/// `out_of_orderness` is given where records have an event time. None if some shard has not told its time.
///
/// A listing may be stale: a shard that it lacks is younger than a listed one, which holds the time back for it.
pub(crate) fn on_time_settled_before(
    state: &JobState,
    listings: &[Arc<Listed>],
    out_of_orderness: Option<Duration>,
) -> Option<i64> {
    let mut told = BTreeMap::<_, Option<i64>>::new();
    for ShardEntry { checkpoint, owned } in state.snapshots().flat_map(|snapshot| &snapshot.shards) {
        let completion = owned.as_ref().and_then(|holding| holding.completion);
        let time = completion.and_then(|completion| time_of(completion, checkpoint.watermark, out_of_orderness));
        let known = told.entry(checkpoint.key()).or_default();
        *known = time.max(*known);
    }
    let end_of = |key: &ShardKey| state.positions.get(key).filter(|stored| stored.ended);

    let mut times = Vec::new();
    for listed in listings {
        let topology = &listed.topology;
        let is_unended = |parent: ShardKey| topology.get(&parent.shard).is_some() && end_of(&parent).is_none();
        for shard in topology.shards() {
            times.push(match end_of(&shard.key) {
                Some(_) if topology.has_children(shard.id()) => continue,
                Some(_) if listed.is_disabled => {
                    time_of(Completion { settled_before: listed.time, is_idle: true }, None, out_of_orderness)?
                }
                // Its children are yet to be listed.
                Some(_) => return None,
                None if shard.parent_keys().any(is_unended) => continue,
                None => told.get(&shard.key).copied().flatten()?,
            });
        }
    }
    times.into_iter().min()
}

fn time_of(completion: Completion, watermark: Option<i64>, out_of_orderness: Option<Duration>) -> Option<i64> {
    let by_arrival = completion.settled_before.saturating_sub(ARRIVAL_DISORDER_MS);
    let Some(out_of_orderness) = out_of_orderness else { return Some(by_arrival) };
    // Event times may lie far behind arrival, so only an idle shard is judged by the clock alone.
    let by_clock = by_arrival.saturating_sub(time::millis(out_of_orderness));
    if completion.is_idle { Some(by_clock) } else { Some(by_clock.min(watermark?.saturating_add(1))) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Activity, Checkpoint, Holding, Shard, Snapshot, Subtask};
    use crate::source::Topology;
    use crate::util::time::LogicalTime;

    const HOUR: i64 = 3_600_000;

    fn listing(shards: &[&Shard]) -> Vec<Arc<Listed>> {
        vec![Arc::new(Listed {
            stream: "orders".into(),
            arn: None,
            asked: LogicalTime::default(),
            time: 0,
            created: None,
            retention: None,
            is_retention_stale: false,
            is_disabled: false,
            keeps_keys_together: true,
            topology: Topology::new(shards.iter().copied().cloned().collect()),
        })]
    }

    fn told(shard: &Shard, settled_before: Option<i64>) -> ShardEntry {
        // The start of the job stands in `through` until a record is read, and must not count.
        let mut checkpoint = Checkpoint::unread(&shard.key);
        checkpoint.through = Some(100 * HOUR);
        ShardEntry {
            checkpoint,
            owned: Some(Holding {
                completion: settled_before.map(|settled_before| Completion { settled_before, is_idle: false }),
                ..Holding::new(Activity::ended(), None)
            }),
        }
    }

    fn ended(shard: &Shard) -> ShardEntry {
        ShardEntry { checkpoint: Checkpoint::ended(&shard.key, Some(100 * HOUR)), owned: None }
    }

    fn job(shards: Vec<ShardEntry>) -> JobState {
        let positions = shards.iter().map(|entry| (entry.checkpoint.key(), entry.checkpoint.clone())).collect();
        let snapshot = Snapshot { shards, ..Snapshot::empty(Subtask::default(), 0) };

        JobState { latest: [(0, Arc::new(snapshot))].into(), positions, ..JobState::default() }
    }

    #[test]
    fn every_shard_must_tell_its_time_unless_an_unended_parent_stands_for_it() {
        let parent = Shard::new("orders", "a");
        let child = Shard::new("orders", "b").with_parent("a");
        let both = listing(&[&parent, &child]);
        let time = |entries, listings: &[_]| on_time_settled_before(&job(entries), listings, None);

        assert_eq!(time(vec![told(&parent, None)], &both), None);
        assert_eq!(time(vec![told(&parent, Some(HOUR))], &both), Some(HOUR - ARRIVAL_DISORDER_MS));
        assert_eq!(time(vec![ended(&parent), told(&child, None)], &both), None);
        assert_eq!(time(vec![ended(&parent)], &listing(&[&parent])), None, "its children may not be listed yet");
        let mut disabled = listing(&[&parent]);
        Arc::get_mut(&mut disabled[0]).unwrap().is_disabled = true;
        assert_eq!(time(vec![ended(&parent)], &disabled), Some(disabled[0].time - ARRIVAL_DISORDER_MS));
        assert_eq!(
            time(vec![ended(&parent), told(&child, Some(2 * HOUR))], &both),
            Some(2 * HOUR - ARRIVAL_DISORDER_MS)
        );
    }

    #[test]
    fn event_time_follows_the_watermark_until_the_shard_is_idle() {
        let time = |watermark, is_idle| {
            time_of(
                Completion { settled_before: 9 * HOUR + ARRIVAL_DISORDER_MS, is_idle },
                watermark,
                Some(Duration::from_hours(1)),
            )
        };
        assert_eq!(time(None, false), None);
        assert_eq!(time(Some(HOUR - 1), false), Some(HOUR));
        assert_eq!(time(Some(HOUR - 1), true), Some(8 * HOUR));
        assert_eq!(time(Some(20 * HOUR), false), Some(8 * HOUR));
    }
}
