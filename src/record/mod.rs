//! Records, pages, positions, shards and events. Nothing here does I/O.

mod activity;
mod checkpoint;
mod decoding;
mod event;
mod page;
mod position;
mod progress;
mod session;
mod shard;
mod snapshot;
mod start;
mod subtask;
mod view;

pub(crate) use activity::{Activity, Reason, Stall};
pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::{Decoding, OffsetRanges};
pub use event::Event;
pub(crate) use page::{Entry, Page, RecordBuffer};
pub use position::{Position, SequenceNumber, StartFrom};
pub(crate) use position::{compare_sequences, is_sequence};
pub use progress::Progress;
pub(crate) use session::ShardSession;
pub use shard::Shard;
pub(crate) use shard::{ShardKey, fnv1a};
pub use snapshot::Snapshot;
pub(crate) use snapshot::{Completion, Holding, ReportedProblem, ShardEntry};
pub(crate) use start::StreamStart;
pub use subtask::Subtask;
pub(crate) use view::Value;
pub use view::{RawRecord, Record};
