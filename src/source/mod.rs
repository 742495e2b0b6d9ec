//! Where records come from: the traits of a stream, Kinesis and DynamoDB Streams, credentials, decoding and filters.

pub(crate) mod aws;
pub(crate) mod credentials;
pub(crate) mod decode;
mod error;
mod publisher;
mod topology;

pub use error::ReadError;
pub(crate) use error::ReadErrorKind;
pub use publisher::{Listing, ReadFrom, Reading, RecordPublisher, ShardReader};
pub(crate) use topology::{Listed, Topology};
