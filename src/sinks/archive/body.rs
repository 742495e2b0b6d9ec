//! The content of a file that is still open, in any format. It is *loose* as it is added, and then *packed*.

use bytes::Bytes;

use crate::RawRecord;
use crate::codec::lines::RecordWriter;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub packed: usize,
    pub loose: usize,
    /// What the buffers of the loose bytes take.
    pub loose_memory: usize,
}

impl Size {
    /// For a sum, of which one part has changed.
    pub fn replace(&mut self, before: Self, after: Self) {
        self.packed = self.packed - before.packed + after.packed;
        self.loose = self.loose - before.loose + after.loose;
        self.loose_memory = self.loose_memory - before.loose_memory + after.loose_memory;
    }
}

pub(super) trait Body: Send {
    /// Gives how many typed values are null. `json` is the writer of the record's shard.
    fn add(&mut self, record: RawRecord<'_>, json: &RecordWriter) -> anyhow::Result<u64>;

    fn size(&self) -> Size;

    /// Compresses the loose bytes, and frees their buffers.
    fn pack(&mut self) -> anyhow::Result<()>;

    /// The whole file. `stamp` says where it ends, for a format that would not show that otherwise.
    fn finish(self: Box<Self>, stamp: &str) -> anyhow::Result<Vec<Bytes>>;
}
