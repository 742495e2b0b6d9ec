//! What a column takes from a record.

use crate::codec::pointer::Pointer;

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// The top-level field of this name, or else the one that differs only in case.
    Field(String),
    Pointer(Pointer),
    Stream,
    Shard,
    Sequence,
    Subsequence,
    Key,
    Time,
    Data,
}

/// The names that take something else than a field.
pub(crate) const OWN_NAMES: [(&str, Source); 7] = [
    ("_stream", Source::Stream),
    ("_shard", Source::Shard),
    ("_sequence", Source::Sequence),
    ("_subsequence", Source::Subsequence),
    ("_key", Source::Key),
    ("_time", Source::Time),
    ("_data", Source::Data),
];

impl Source {
    /// For a column without a pointer.
    pub fn for_name(name: &str) -> Self {
        let own = OWN_NAMES.into_iter().find(|(own, _)| *own == name);
        own.map_or_else(|| Self::Field(name.into()), |(_, source)| source)
    }

    pub fn is_in_data(&self) -> bool {
        matches!(self, Self::Field(_) | Self::Pointer(_))
    }
}
