//! What the fetcher needs of a stream, whichever service has it.

mod error;
mod publisher;

pub use error::ReadError;
pub(crate) use error::ReadErrorKind;
pub use publisher::{Listing, ReadFrom, Reading, RecordPublisher, ShardReader};
