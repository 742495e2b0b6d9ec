use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::page::{Entry, Page};
use super::position::{Position, SequenceNumber};
use super::shard::Shard;

/// A borrowed view of a record as it was read.
#[derive(Clone, Copy)]
pub struct RawRecord<'a> {
    pub(crate) page: &'a Page,
    pub(crate) index: usize,
}

impl Page {
    #[inline]
    pub fn record(&self, index: usize) -> RawRecord<'_> {
        RawRecord { page: self, index }
    }
}

impl<'a> RawRecord<'a> {
    #[inline]
    pub(crate) fn entry(self) -> &'a Entry {
        &self.page.records.entries[self.index]
    }

    /// The sequence number and the place within it, as one value that can be kept.
    pub fn position(self) -> Position {
        Position { sequence: SequenceNumber::from_checked(self.sequence()), subsequence: self.subsequence() }
    }

    /// Whether both lie at the same place of the same shard.
    pub fn is_same_as(self, other: RawRecord<'_>) -> bool {
        self.shard().key == other.shard().key && self.position() == other.position()
    }

    /// The shard that holds the record.
    #[inline]
    pub fn shard(self) -> &'a Shard {
        &self.page.session.shard
    }

    /// The sequence number. The parts of an aggregate share one.
    #[inline]
    pub fn sequence(self) -> &'a str {
        self.page.records.sequence(self.entry())
    }

    /// The place within an aggregate, from 0.
    #[inline]
    pub fn subsequence(self) -> u32 {
        self.entry().subsequence
    }

    /// Whether it is one of several that share a sequence number, as the parts of an aggregate do.
    #[inline]
    pub fn is_part(self) -> bool {
        self.entry().subsequence > 0 || !self.entry().is_last_part
    }

    /// Counts the shard's records from where the job first read it. A repeat within a generation keeps its offset.
    #[inline]
    pub fn offset(self) -> u64 {
        self.page.first_offset + self.index as u64
    }

    /// The job's generation at the last reset or import of the record's stream. Offsets count within it.
    #[inline]
    pub fn generation(self) -> u64 {
        self.page.session.generation
    }

    /// The partition key.
    #[inline]
    pub fn key(self) -> Option<&'a str> {
        self.page.records.key(self.entry())
    }

    /// The payload.
    #[inline]
    pub fn data(self) -> &'a [u8] {
        self.page.records.data(self.entry())
    }

    /// The event time in epoch milliseconds. A deserializer or an assigner sees the arrival time here.
    #[inline]
    pub fn timestamp(self) -> i64 {
        self.entry().timestamp
    }

    /// When the service took the record, in epoch milliseconds.
    #[inline]
    pub fn arrival(self) -> i64 {
        self.entry().arrival
    }
}

impl fmt::Debug for RawRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Record");
        fields.field("shard", &self.shard().key).field("offset", &self.offset()).field("key", &self.key());
        fields.finish_non_exhaustive()
    }
}

/// An error travels only as far as the sideline, to be parked in its key's order. A thin pointer keeps records small.
pub(crate) type Value<T> = Result<T, Arc<String>>;

/// A record with its event time, and the value that the deserializer made of it.
///
/// It shares the memory of its page: copy what you need instead of keeping the record.
#[derive(Clone)]
pub struct Record<T = ()> {
    pub(crate) page: Arc<Page>,
    pub(crate) index: usize,
    pub(crate) value: Value<T>,
}

impl<T> Record<T> {
    /// Where the record lies, and all else that was read with it.
    pub fn raw(&self) -> RawRecord<'_> {
        self.page.record(self.index)
    }

    /// The partition key.
    #[inline]
    pub fn key(&self) -> Option<&str> {
        self.raw().key()
    }

    /// The payload.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.raw().data()
    }

    /// The event time in epoch milliseconds.
    pub fn timestamp(&self) -> i64 {
        self.raw().entry().timestamp
    }

    /// The deserialized value.
    ///
    /// # Panics
    ///
    /// If the deserializer failed. Only a [`Sideline`](crate::dmux::Sideline) is given such a record.
    pub fn value(&self) -> &T {
        self.value.as_ref().expect("the record could not be deserialized")
    }
}

impl Record {
    /// The payload without a copy. It keeps the record's page in memory.
    pub fn shared_data(&self) -> Bytes {
        struct DataOf(Record);

        impl AsRef<[u8]> for DataOf {
            fn as_ref(&self) -> &[u8] {
                self.0.data()
            }
        }

        Bytes::from_owner(DataOf(self.clone()))
    }
}

impl<T> fmt::Debug for Record<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw().fmt(f)
    }
}
