//! Why a listing or a read failed, in the terms that decide what happens next.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadErrorKind {
    Transient,
    Throttled,
    /// No connection or no credentials. At the start that is a mistake; later it is an outage.
    Unreachable,
    /// The service does not know the keys, or they have expired.
    KeysRefused,
    /// The keys may not make this call.
    Denied,
    ExpiredIterator,
    InUse,
    NotFound,
    /// A table's stream does not know a shard that it lists.
    ShardGone,
    /// The service refuses the place to read from.
    BadPlace,
    Trimmed,
    Fatal,
}

/// Why a listing or a read failed. No error ends a shard.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ReadError {
    pub(crate) kind: ReadErrorKind,
    message: String,
}

impl ReadError {
    pub(crate) fn new(kind: ReadErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// It is tried again, with backoff, for as long as it takes.
    pub fn transient(message: impl fmt::Display) -> Self {
        Self::new(ReadErrorKind::Transient, message)
    }

    /// As [`transient`](Self::transient), and later reads are smaller and further apart.
    pub fn throttled(message: impl fmt::Display) -> Self {
        Self::new(ReadErrorKind::Throttled, message)
    }

    /// Unread records have expired, so `source.on_data_loss` decides.
    pub fn trimmed(message: impl fmt::Display) -> Self {
        Self::new(ReadErrorKind::Trimmed, message)
    }

    /// It stops the fetcher.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self::new(ReadErrorKind::Fatal, message)
    }
}
