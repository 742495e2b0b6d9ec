//! How a test watches and bends the endpoint.

use std::time::{Duration, Instant};

/// A request that the endpoint received, or an event that it is about to push.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// Such as `GetRecords`. An event of a subscription is `SubscribeToShardEvent`.
    pub operation: String,
    /// The id of the shard that it concerns.
    pub shard: Option<String>,
    /// The access key id that signed it.
    pub access_key: String,
    /// The region that it was signed for.
    pub region: String,
    /// When it came.
    pub time: Instant,
}

/// What to do to a call instead of answering it at once.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// Answer with this error, such as `ProvisionedThroughputExceededException`.
    Error(&'static str),
    /// Answer after this long.
    Delay(Duration),
    /// Send the start of a reply, then close the connection.
    Cut,
    /// Send the start of a reply, then fall silent.
    Hang,
    /// Answer 200 with this body.
    Body(Vec<u8>),
}

/// Sizes and times that a test may shrink.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The most records in a reply or event.
    pub page_records: usize,
    /// The most shards in one page of a listing.
    pub page_shards: usize,
    /// How long a subscription lasts.
    pub subscription: Duration,
    /// How soon a subscription may take the place of another.
    pub resubscribe_after: Duration,
    /// The time between events on a quiet shard.
    pub heartbeat: Duration,
    /// Whether a shard throttles polls beyond five calls or 2 MiB a second.
    pub enforces_quotas: bool,
    /// Whether an iterator from an expired record gives only empty pages.
    pub strands_expired_positions: bool,
}

impl Default for Limits {
    fn default() -> Self {
        let subscription = Duration::from_mins(5);
        let five_seconds = Duration::from_secs(5);
        Self {
            page_records: 10_000,
            page_shards: 1000,
            subscription,
            resubscribe_after: five_seconds,
            heartbeat: five_seconds,
            enforces_quotas: false,
            strands_expired_positions: false,
        }
    }
}
