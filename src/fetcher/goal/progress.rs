//! What one read of a shard means for the end of the run.

/// The default is a run without an end. Times are the service's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Goal {
    /// With `until_caught_up`: what arrives after this time is not waited for, nor are shards that appear later.
    pub caught_up_at: Option<i64>,
    /// `source.until`: what arrives from this time on is not delivered.
    pub until: Option<i64>,
}

/// What a read says beside its records.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReadSummary {
    /// When its last record arrived.
    pub newest: Option<i64>,
    /// Without records: none that is unread arrived before this time.
    pub empty_until: i64,
    pub is_caught_up: bool,
    pub is_end: bool,
    /// Children may hold what an empty read does not show.
    pub may_be_closed: bool,
    /// The shard has nothing more from before `source.until`.
    pub is_past_until: bool,
}

/// What a shard's task does after a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    ReadOn,
    ReachedGoal,
    ShardEnded,
}

impl Goal {
    /// The time up to which the run delivers, if it is bounded.
    pub fn time(self) -> Option<i64> {
        self.caught_up_at.into_iter().chain(self.until).min()
    }

    /// All that arrived before `fetched_through` is fetched. `is_closed` is what the shard's listing said.
    pub fn on_read(self, read: &ReadSummary, fetched_through: i64, is_closed: bool) -> Next {
        if read.is_end {
            return Next::ShardEnded;
        }
        if read.is_past_until {
            return Next::ReachedGoal;
        }
        let is_quiet = read.newest.is_none() && read.is_caught_up;
        match self.caught_up_at {
            // A closed shard is read to its end, since its children wait for that.
            Some(goal) if !is_closed && (is_quiet || fetched_through > goal) => Next::ReachedGoal,
            _ => Next::ReadOn,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_open_shard_of_a_bounded_run_stops_before_its_end() {
        let caught_up = Goal { caught_up_at: Some(100), until: None };
        let quiet = ReadSummary { is_caught_up: true, ..ReadSummary::default() };
        let busy = ReadSummary { newest: Some(50), ..quiet };
        assert_eq!(caught_up.on_read(&quiet, 50, false), Next::ReachedGoal);
        assert_eq!(caught_up.on_read(&busy, 50, false), Next::ReadOn);
        assert_eq!(caught_up.on_read(&busy, 101, false), Next::ReachedGoal);
        assert_eq!(caught_up.on_read(&quiet, 101, true), Next::ReadOn);
        assert_eq!(Goal::default().on_read(&quiet, 101, false), Next::ReadOn);
        assert_eq!(caught_up.on_read(&ReadSummary { is_end: true, ..quiet }, 101, false), Next::ShardEnded);
    }
}
