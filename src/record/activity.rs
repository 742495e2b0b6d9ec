use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a shard is moving or not, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reason {
    NoLiveOwner,
    StoreFailing,
    SinkFailing,
    ReadFailing,
    NotCheckpointing,
    /// It does not move, and nothing says why.
    Stalled,
    Throttled,
    BudgetFull,
    Paused,
    WaitingForParent,
    WaitingForHandover,
    Aligned,
    CatchingUp,
    CaughtUp,
    Ended,
    /// Written by a later release.
    #[serde(other)]
    Other,
}

impl Reason {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

/// What has stood still for longer than the settings explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stall {
    /// No read has succeeded.
    Unread,
    /// The shard is held back for the sake of others. That is a problem only if they stand still too.
    Waiting,
    /// Records were read, and the position has not moved.
    #[serde(other)]
    Unsettled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Activity {
    pub reason: Reason,
    /// The reason in words, with its particulars.
    pub detail: String,
}

impl Activity {
    pub fn ended() -> Self {
        Self::new(Reason::Ended, "ended")
    }

    pub fn new(reason: Reason, detail: impl fmt::Display) -> Self {
        Self { reason, detail: detail.to_string() }
    }
}
