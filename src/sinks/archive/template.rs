//! Chooses the format of an archive's files.

use super::body::Body;
use super::lines::{FRAME_BYTES, LineFile};
#[cfg(feature = "parquet")]
use super::parquet::ParquetFile;
#[cfg(feature = "parquet")]
use super::parquet::ROW_GROUP_BYTES;
#[cfg(feature = "parquet")]
use super::parquet::Table;
use super::settings::{ArchiveSettings, Encoding};
use crate::sink::SinkContext;

/// Makes the bodies of one archive.
pub(super) enum Template {
    Lines(Encoding),
    #[cfg(feature = "parquet")]
    Parquet(std::sync::Arc<Table>),
}

impl Template {
    #[cfg_attr(not(feature = "parquet"), allow(unused_variables))]
    pub fn new(settings: &ArchiveSettings, job: &SinkContext<'_>) -> anyhow::Result<Self> {
        Ok(match settings.encoding() {
            #[cfg(feature = "parquet")]
            Encoding { format: super::settings::Format::Parquet, compression } => {
                Self::Parquet(Table::new(&settings.columns, compression, job)?)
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
