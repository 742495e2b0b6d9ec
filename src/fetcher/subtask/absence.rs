//! What becomes of a shard that is stored or owned, and no longer listed.

use std::collections::{BTreeMap, BTreeSet};

use super::handover::Liveness;
use crate::record::ShardKey;
use crate::util::time::LogicalTime;

/// The shards that a listing lacked, and since when.
#[derive(Debug, Default)]
pub(super) struct Absences {
    since: BTreeMap<ShardKey, LogicalTime>,
}

impl Absences {
    /// Takes all that are absent now, and gives those that were not before.
    pub fn update(&mut self, absent: BTreeSet<ShardKey>, now: LogicalTime) -> Vec<ShardKey> {
        self.since.retain(|key, _| absent.contains(key));
        let new: Vec<_> = absent.into_iter().filter(|key| !self.since.contains_key(key)).collect();
        self.since.extend(new.iter().map(|key| (key.clone(), now)));
        new
    }

    pub fn all(&self) -> Vec<(ShardKey, LogicalTime)> {
        self.since.iter().map(|(key, since)| (key.clone(), *since)).collect()
    }

    pub fn forget(&mut self, key: &ShardKey) {
        self.since.remove(key);
    }

    pub fn is_empty(&self) -> bool {
        self.since.is_empty()
    }

    pub fn has_any_after(&self, logical: LogicalTime) -> bool {
        self.since.values().any(|since| *since > logical)
    }
}

/// What is known of an absent shard.
#[derive(Clone, Copy, Debug)]
pub(super) struct Absent {
    /// A listing and a view that both came after the absence began agree. Either alone may just be behind the other.
    pub is_confirmed: bool,
    pub is_ended: bool,
    pub is_read_here: bool,
    pub is_waiting_here: bool,
    /// A peer's snapshot or an import has it, not yet ended.
    pub is_unended_elsewhere: bool,
    /// The liveliest peer that has it as its own.
    pub reader: Option<Liveness>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AbsenceAction {
    /// It may be a loss. Nothing starts until that is known, since its children would not wait for it.
    SuspectLoss,
    /// Nothing is to be done for now.
    Unchanged,
    /// Its task here knows whether it was fetched to its end.
    AskReader,
    /// Its end must stay stored, or an older entry elsewhere would look like a loss.
    KeepEnd,
    Forget,
    Lost,
}

impl Absent {
    pub fn action(self) -> AbsenceAction {
        match self {
            Self { is_confirmed: false, is_ended: false, .. } => AbsenceAction::SuspectLoss,
            Self { is_confirmed: false, .. } => AbsenceAction::Unchanged,
            Self { is_read_here: true, .. } => AbsenceAction::AskReader,
            Self { is_ended: true, is_unended_elsewhere: true, .. } => AbsenceAction::KeepEnd,
            Self { is_ended: true, .. } => AbsenceAction::Forget,
            Self { is_waiting_here: false, reader: Some(Liveness::Live), .. } => AbsenceAction::Unchanged,
            Self { is_waiting_here: false, reader: Some(Liveness::Overdue), .. } => AbsenceAction::SuspectLoss,
            Self { .. } => AbsenceAction::Lost,
        }
    }
}
