//! A page keeps its records in two buffers and an index, so a record costs no allocation.

use std::ops::Range;
use std::sync::Arc;

use super::session::ShardSession;

#[derive(Clone, Copy, Debug)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    const NONE: Self = Self { start: u32::MAX, end: u32::MAX };

    #[inline]
    fn new(start: usize, end: usize) -> Self {
        let narrow = |at: usize| u32::try_from(at).expect("a page is smaller than 4 GiB");
        Self { start: narrow(start), end: narrow(end) }
    }

    #[inline]
    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    sequence: Span,
    key: Span,
    data: Span,
    pub subsequence: u32,
    /// False for all but the last part of an aggregate.
    pub is_last_part: bool,
    /// Takes an offset but is not delivered.
    pub is_dropped: bool,
    /// `source.decode` has failed on it, so it is as it came, and no condition on its data applies.
    pub is_undecoded: bool,
    pub arrival: i64,
    pub timestamp: i64,
    /// The shard's watermark once this record and all before it are settled.
    pub watermark: Option<i64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RecordBuffer {
    text: String,
    data: Vec<u8>,
    pub entries: Vec<Entry>,
}

impl RecordBuffer {
    /// Makes room for about `count` records like the first, from a body of `body_bytes`.
    pub fn reserve_like_first(&mut self, count: usize, body_bytes: usize) {
        let count = count.min(10_000);
        let count = count + count / 16;
        self.entries.reserve_exact(count);
        self.text.reserve_exact((self.text.len() * count).min(body_bytes));
        self.data.reserve_exact((self.data.len() * count).min(body_bytes / 4 * 3).saturating_sub(self.data.len()));
    }

    pub fn push(&mut self, sequence: &str, key: Option<&str>, data: &[u8], arrival: i64) -> &mut Entry {
        let start = self.data.len();
        self.data.extend_from_slice(data);
        self.index(sequence, key, start, arrival)
    }

    /// As `push`, but an empty buffer takes `data` over instead of copying it.
    pub fn push_owned(&mut self, sequence: &str, key: Option<&str>, data: Vec<u8>, arrival: i64) -> &mut Entry {
        if !self.data.is_empty() {
            return self.push(sequence, key, &data, arrival);
        }
        self.data = data;
        self.index(sequence, key, 0, arrival)
    }

    #[inline]
    pub fn push_base64(
        &mut self,
        sequence: &str,
        key: Option<&str>,
        data: &[u8],
        arrival: i64,
    ) -> Result<(), base64_simd::Error> {
        let start = self.data.len();
        base64_simd::STANDARD.decode_append(data, &mut self.data)?;
        self.index(sequence, key, start, arrival);
        Ok(())
    }

    #[inline]
    fn index(&mut self, sequence: &str, key: Option<&str>, data_start: usize, arrival: i64) -> &mut Entry {
        let entry = Entry {
            sequence: self.push_text(sequence),
            key: key.map_or(Span::NONE, |key| self.push_text(key)),
            data: Span::new(data_start, self.data.len()),
            subsequence: 0,
            is_last_part: true,
            is_dropped: false,
            is_undecoded: false,
            arrival,
            timestamp: arrival,
            watermark: None,
        };
        self.entries.push_mut(entry)
    }

    #[inline]
    fn push_text(&mut self, text: &str) -> Span {
        let start = self.text.len();
        self.text.push_str(text);
        Span::new(start, self.text.len())
    }

    #[inline]
    pub fn sequence(&self, entry: &Entry) -> &str {
        &self.text[entry.sequence.range()]
    }

    #[inline]
    pub fn key(&self, entry: &Entry) -> Option<&str> {
        (entry.key.start != Span::NONE.start).then(|| &self.text[entry.key.range()])
    }

    #[inline]
    pub fn data(&self, entry: &Entry) -> &[u8] {
        &self.data[entry.data.range()]
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn data_bytes(&self) -> usize {
        self.data.len()
    }

    pub fn all_data(&self) -> &[u8] {
        &self.data
    }

    /// The sequence numbers and keys.
    pub fn all_text(&self) -> &str {
        &self.text
    }

    /// The memory that the two buffers take.
    pub fn buffer_bytes(&self) -> usize {
        self.text.capacity() + self.data.capacity()
    }

    pub fn memory(&self) -> usize {
        self.buffer_bytes() + self.entries.capacity() * size_of::<Entry>()
    }

    pub fn shrink(&mut self) {
        // Copies, since an allocator may keep the slack of a block that is shrunk in place.
        *self = self.clone();
    }
}

/// Neighbouring records of one shard, with their offsets and event times. It never changes once it is handed on.
#[derive(Debug)]
pub(crate) struct Page {
    pub session: Arc<ShardSession>,
    pub first_offset: u64,
    pub records: RecordBuffer,
}

impl Page {
    #[inline]
    pub fn offsets(&self) -> Range<u64> {
        self.first_offset..self.first_offset + self.records.len() as u64
    }

    /// A page of only these records, which shares no memory with this one.
    pub fn copy_of(&self, indexes: Range<usize>) -> Self {
        let first_offset = self.first_offset + indexes.start as u64;
        let source = &self.records;
        let mut records = RecordBuffer::default();
        for entry in &source.entries[indexes] {
            let copy = records.push(source.sequence(entry), source.key(entry), source.data(entry), entry.arrival);
            *copy = Entry { sequence: copy.sequence, key: copy.key, data: copy.data, ..*entry };
        }
        records.shrink();
        Self { session: self.session.clone(), first_offset, records }
    }
}
