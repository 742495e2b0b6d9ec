use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) fn fnv1a(bytes: &[u8]) -> u32 {
    const_fnv1a_hash::fnv1a_hash_32(bytes, None)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ShardKey {
    pub stream: Arc<str>,
    pub shard: Arc<str>,
}

impl ShardKey {
    pub fn new(stream: &str, shard: &str) -> Self {
        Self { stream: stream.into(), shard: shard.into() }
    }
}

impl fmt::Display for ShardKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.stream.escape_debug(), self.shard.escape_debug())
    }
}

/// One shard of a stream. Two shards are equal when their stream and id are.
///
/// ```
/// use shardmux::Shard;
///
/// let shard = Shard::new("orders", "shardId-000000000007").with_parent("shardId-000000000002");
/// assert_eq!(shard.number(), 7);
/// assert_eq!(shard, Shard::new("orders", "shardId-000000000007").closed());
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shard {
    pub(crate) key: ShardKey,
    parents: Vec<Arc<str>>,
    hash_range: Option<RangeInclusive<u128>>,
    closed: bool,
}

impl Shard {
    /// An open shard without parents or a hash range.
    pub fn new(stream: &str, id: &str) -> Self {
        Self { key: ShardKey::new(stream, id), parents: Vec::new(), hash_range: None, closed: false }
    }

    /// Adds a shard of the same stream that must be read to its end first.
    #[must_use]
    pub fn with_parent(mut self, id: &str) -> Self {
        self.parents.push(id.into());
        self
    }

    /// Sets the hash keys that the shard serves.
    #[must_use]
    pub fn with_hash_range(mut self, range: RangeInclusive<u128>) -> Self {
        self.hash_range = Some(range);
        self
    }

    /// Marks the shard as taking no more records.
    #[must_use]
    pub fn closed(mut self) -> Self {
        self.closed = true;
        self
    }

    /// The stream's name.
    #[inline]
    pub fn stream(&self) -> &str {
        &self.key.stream
    }

    /// The shard's id.
    #[inline]
    pub fn id(&self) -> &str {
        &self.key.shard
    }

    /// The ids of the shards that this one follows.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.parents.iter().map(|id| &**id)
    }

    /// The hash keys that the shard serves. DynamoDB shards have none.
    pub fn hash_range(&self) -> Option<RangeInclusive<u128>> {
        self.hash_range.clone()
    }

    /// Whether the shard took no more records when it was listed.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// The digits of a Kinesis shard's id, or the low 31 bits of the FNV-1a hash of any other id.
    pub fn number(&self) -> u64 {
        let digits = self.id().strip_prefix("shardId-").filter(|digits| digits.len() <= 12);
        let hashed = || u64::from(fnv1a(self.id().as_bytes()) & 0x7fff_ffff);
        digits.and_then(|digits| digits.parse().ok()).unwrap_or_else(hashed)
    }

    pub(crate) fn parent_keys(&self) -> impl Iterator<Item = ShardKey> {
        self.parents.iter().map(|id| ShardKey { stream: self.key.stream.clone(), shard: id.clone() })
    }
}

impl PartialEq for Shard {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Shard {}

impl Hash for Shard {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}
