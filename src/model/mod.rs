//! Records, shards, positions, events and errors. Nothing here does I/O.

mod activity;
pub(crate) mod backoff;
mod checkpoint;
pub(crate) mod duration;
mod error;
mod event;
pub(crate) mod lenient;
mod page;
mod position;
mod record;
mod shard;
mod snapshot;
pub(crate) mod time;
mod watched;

pub(crate) use activity::{Activity, Reason};
pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::OffsetRanges;
pub(crate) use error::chain;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Progress, Subtask};
pub(crate) use page::{Entry, Page, Records, Run};
pub(crate) use position::{Position, is_sequence};
pub use position::{SequenceNumber, StartFrom};
pub(crate) use record::Value;
pub use record::{RawRecord, Record};
pub use shard::Shard;
pub(crate) use shard::{ShardKey, fnv1a};
pub use snapshot::Snapshot;
pub(crate) use snapshot::{Holding, ShardEntry};
pub(crate) use watched::Watched;
