use std::collections::BTreeSet;

use crate::state::parked::Head;

/// Which parked keys to list, replay or discard.
#[derive(Clone, Debug)]
pub struct Selection {
    key: Option<String>,
    stream: Option<String>,
    /// The streams and keys that the user was asked about.
    pub(crate) among: Option<BTreeSet<(String, Option<String>)>>,
}

impl Selection {
    /// Every key, and the records without one.
    pub fn all() -> Self {
        Self { key: None, stream: None, among: None }
    }

    /// This key, in every stream.
    pub fn key(key: &str) -> Self {
        Self { key: Some(key.into()), ..Self::all() }
    }

    /// Only in the stream of this name.
    #[must_use]
    pub fn in_stream(self, stream: &str) -> Self {
        Self { stream: Some(stream.into()), ..self }
    }

    pub(super) fn covers(&self, head: &Head) -> bool {
        self.among.as_ref().is_none_or(|among| among.contains(&(head.stream.clone(), head.key.clone())))
            && (self.key.is_none() || self.key == head.key)
            && self.stream.as_ref().is_none_or(|stream| head.stream == *stream)
    }
}
