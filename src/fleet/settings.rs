use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::util::Result;
use crate::util::duration::{self, require_period};
use crate::util::lenient::Scalar;

/// The `fleet` settings.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FleetSettings {
    /// The time between a member's heartbeats. One that misses three is dead.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub heartbeat: Duration,
    /// The least time between two moves for load.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub rebalance_interval: Duration,
    /// A handover waits for the deliveries in flight however long they take, and warns after this time.
    #[serde(skip)]
    pub drain_timeout: Duration,
}

impl Default for FleetSettings {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_secs(2),
            rebalance_interval: Duration::from_mins(1),
            drain_timeout: Duration::from_secs(25),
        }
    }
}

impl FleetSettings {
    pub(crate) fn check(&self) -> Result<()> {
        require_period("fleet.heartbeat", self.heartbeat)?;
        require_period("fleet.rebalance_interval", self.rebalance_interval)
    }
}
