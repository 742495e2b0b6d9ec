//! The content of a file that is still open, in any format. It is *loose* as it is added, and then *packed*.

use bytes::Bytes;

use super::lines::{FRAME_BYTES, LineFile};
#[cfg(feature = "parquet")]
use super::parquet::ParquetFile;
#[cfg(feature = "parquet")]
use super::parquet::ROW_GROUP_BYTES;
#[cfg(feature = "parquet")]
use super::parquet::Table;
use super::settings::{ArchiveSettings, Encoding};
use crate::RawRecord;
use crate::codec::event_time::TimeReader;
use crate::codec::lines::RecordWriter;

/// Only decoding gives a record above this size. It gets special care, since a few copies of it pass the memory bound.
pub(super) const HUGE_RECORD: usize = 16 << 20;

/// Makes the bodies of one archive.
pub(super) enum Template {
    Lines(Encoding),
    #[cfg(feature = "parquet")]
    Parquet(std::sync::Arc<Table>),
}

impl Template {
    #[cfg_attr(not(feature = "parquet"), allow(unused_variables))]
    pub fn new(settings: &ArchiveSettings, times: TimeReader) -> anyhow::Result<Self> {
        Ok(match settings.encoding() {
            #[cfg(feature = "parquet")]
            Encoding { format: super::settings::Format::Parquet, compression } => {
                Self::Parquet(Table::new(&settings.columns, compression, times)?)
            }
            encoding => Self::Lines(encoding),
        })
    }

    pub fn body(&self) -> anyhow::Result<Box<dyn Body>> {
        Ok(match self {
            Self::Lines(Encoding { format, compression }) => Box::new(LineFile::new(*format, *compression)),
            #[cfg(feature = "parquet")]
            Self::Parquet(table) => Box::new(ParquetFile::new(table.clone())?),
        })
    }

    /// A body packs its loose bytes by itself once it has so many.
    pub fn packs_at(&self) -> usize {
        match self {
            Self::Lines(_) => FRAME_BYTES,
            #[cfg(feature = "parquet")]
            Self::Parquet(_) => ROW_GROUP_BYTES,
        }
    }
}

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
