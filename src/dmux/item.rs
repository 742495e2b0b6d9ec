use crate::model::Record;

/// What a [`Source`](super::Source) emits.
pub trait Item: Send + Sync + 'static {
    /// Items with the same scope and key are delivered in order. Those without a key are in no order.
    fn key(&self) -> Option<&str>;

    /// What the key is unique within, such as a stream.
    fn scope(&self) -> &str {
        ""
    }

    /// Why the item cannot be given to a sink. It is parked, or stops the stage if there is no sideline.
    fn fault(&self) -> Option<String> {
        None
    }
}

pub(crate) fn describe(item: &impl Item) -> String {
    item.key().map_or_else(|| "a record without a key".into(), |key| format!("key {key:?}"))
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
        self.page.life.shard.stream()
    }

    fn fault(&self) -> Option<String> {
        self.value.as_ref().err().map(|cause| cause.to_string())
    }
}
