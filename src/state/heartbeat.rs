//! What a member of a fleet tells the others.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::util::time;

/// A member that misses so many heartbeats is dead.
pub(crate) const MISSED_HEARTBEATS: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Membership {
    /// It is looking whether it fits the others, and takes nothing yet.
    #[default]
    Joining,
    Running,
    /// It finishes its deliveries, and takes nothing more.
    Leaving,
}

/// An index that a member runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Held {
    pub index: u32,
    /// None until it has been measured here.
    pub load: Option<u64>,
    /// The member that gave it up for load a short while ago, and must not get it back.
    pub came_from: Option<String>,
}

/// An index that a member is handing over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub index: u32,
    pub to: String,
    pub is_for_load: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub id: String,
    pub host: String,
    pub parallelism: u32,
    pub assigner: String,
    pub heartbeat_ms: i64,
    pub membership: Membership,
    /// It has yet to get an even number of indexes.
    pub wants_share: bool,
    pub subtasks: Vec<Held>,
    pub offers: Vec<Offer>,
    /// In a bounded run, the indexes that have reached this member's goal. It takes none of them again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub finished: BTreeSet<u32>,
}

impl Presence {
    /// For how long it may be silent.
    pub fn death_timeout(&self) -> Duration {
        time::between(0, self.heartbeat_ms).saturating_mul(MISSED_HEARTBEATS)
    }

    pub fn shares_layout_with(&self, other: &Self) -> bool {
        self.parallelism == other.parallelism && self.assigner == other.assigner
    }
}

/// One heartbeat, as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    /// By the stream service's clock. It is only for `status`: members compare no times.
    pub time: i64,
    #[serde(flatten)]
    pub presence: Presence,
}

impl Heartbeat {
    pub fn is_live_at(&self, now: i64) -> bool {
        // The service's clock is read to the second.
        time::between(self.time, now) <= self.presence.death_timeout() + Duration::from_secs(1)
    }
}
