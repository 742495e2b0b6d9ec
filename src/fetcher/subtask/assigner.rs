use crate::record::{Shard, fnv1a};
use crate::util::lenient::choice;

/// Decides which subtask owns a shard. Every subtask of a job must use the same one.
///
/// ```
/// use shardmux::{Assigner, Shard, ShardAssigner};
///
/// let owner = |id| Assigner::Hash.assign(&Shard::new("orders", id), 2) % 2;
/// assert_ne!(owner("shardId-000000000000"), owner("shardId-000000000001"));
/// ```
pub trait ShardAssigner: Send + Sync + 'static {
    /// The owner is this value modulo the parallelism. It must not change when the shard closes.
    fn assign(&self, shard: &Shard, parallelism: u32) -> u64;

    /// Stored in snapshots, so that a rolling change of assigner hands shards over.
    fn name(&self) -> &str {
        "custom"
    }
}

choice! {
    /// The built-in assigners.
    pub enum Assigner {
        /// FNV-1a of the stream's name plus the shard's number, which deals consecutive shards out evenly.
        #[default]
        Hash = "hash",
        /// The default of Flink's legacy Kinesis consumer.
        Flink = "flink",
        /// By the middle of the shard's hash range, as Flink's newer source does. Shards without one go by `Hash`.
        Uniform = "uniform",
    }
}

impl Assigner {
    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Hash, Self::Flink, Self::Uniform].into_iter().find(|assigner| assigner.name() == name)
    }
}

impl ShardAssigner for Assigner {
    fn assign(&self, shard: &Shard, parallelism: u32) -> u64 {
        match (self, shard.hash_range()) {
            (Self::Flink, _) => {
                let hash = java_hash(shard.stream())
                    .wrapping_add(37 * 17)
                    .wrapping_mul(37)
                    .wrapping_add(java_hash(shard.id()));
                hash.unsigned_abs().into()
            }
            (Self::Uniform, Some(range)) => {
                range.start().midpoint(*range.end()).carrying_mul(parallelism.into(), 0).1 as u64
            }
            (Self::Hash | Self::Uniform, _) => u64::from(fnv1a(shard.stream().as_bytes())) + shard.number(),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Hash => "hash",
            Self::Flink => "flink",
            Self::Uniform => "uniform",
        }
    }
}

impl dyn ShardAssigner {
    pub(crate) fn owner(&self, shard: &Shard, parallelism: u32) -> u32 {
        (self.assign(shard, parallelism) % u64::from(parallelism.max(1))) as u32
    }
}

fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}
