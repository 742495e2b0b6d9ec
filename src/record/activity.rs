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
