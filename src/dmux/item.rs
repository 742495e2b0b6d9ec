use crate::record::Record;

/// What a [`Source`](super::Source) emits.
pub trait Item: Send + Sync + 'static {
    /// Items with the same scope and key are delivered in order. Those without a key are in no order.
    fn key(&self) -> Option<&str>;

    /// What the key is unique within, such as a stream.
    fn scope(&self) -> &str {
        ""
    }

    /// Items of two generations never share a batch, so that a sink can name the generation once for all of them.
    fn generation(&self) -> u64 {
        0
    }

    /// Why the item cannot be given to a sink. It is parked, or stops the stage if there is no sideline.
    fn fault(&self) -> Option<String> {
        None
    }
}

const LONGEST_KEY_SHOWN: usize = 256;

pub(crate) fn describe(item: &impl Item) -> String {
    let Some(key) = item.key() else { return "a record without a key".into() };
    // A key inside an aggregate has no limit on its length.
    match key.char_indices().nth(LONGEST_KEY_SHOWN) {
        Some((cut, _)) => format!("key {:?}…", &key[..cut]),
        None => format!("key {key:?}"),
    }
}

impl Item for String {
    fn key(&self) -> Option<&str> {
        Some(self)
    }
}

impl<V: Send + Sync + 'static> Item for (String, V) {
    fn key(&self) -> Option<&str> {
        Some(&self.0)
    }
}

impl<T: Send + Sync + 'static> Item for Record<T> {
    #[inline]
    fn key(&self) -> Option<&str> {
        self.raw().key()
    }

    fn scope(&self) -> &str {
        self.page.session.shard.stream()
    }

    fn generation(&self) -> u64 {
        self.page.session.generation
    }

    fn fault(&self) -> Option<String> {
        self.value.as_ref().err().map(|cause| cause.to_string())
    }
}
