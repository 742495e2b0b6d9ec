use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::partition::Partitioning;
use crate::sinks::columns::{self, Column};
use crate::util::lenient::{Scalar, choice};
use crate::util::{duration, lenient};
use crate::{Error, Result};

/// S3 takes at most 5 GiB in one request.
const LARGEST_ROLL_SIZE: usize = 4 << 30;
const SMALLEST_ROLL_SIZE: usize = 1 << 10;

/// Every Parquet file begins with these columns.
pub(super) const OWN_COLUMNS: [&str; 7] = ["stream", "shard", "sequence", "subsequence", "key", "timestamp", "data"];

choice! {
    pub(crate) enum Format {
        #[default]
        Json = "json",
        Raw = "raw",
        Parquet = "parquet",
    }
}

choice! {
    pub(crate) enum Compression {
        #[default]
        Zstd = "zstd",
        Gzip = "gzip",
        None = "none",
    }
}

/// What kind of file is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub format: Format,
    pub compression: Compression,
}

impl Encoding {
    pub fn extension(self) -> &'static str {
        match (self.format, self.compression) {
            (Format::Parquet, _) => ".parquet",
            (Format::Json, Compression::Zstd) => ".jsonl.zst",
            (Format::Json, Compression::Gzip) => ".jsonl.gz",
            (Format::Json, Compression::None) => ".jsonl",
            (Format::Raw, Compression::Gzip) => ".gz",
            (Format::Raw, _) => ".zst",
        }
    }
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct ArchiveSettings {
    pub path: String,
    format: Format,
    compression: Compression,
    #[schemars(with = "String")]
    pub(super) partition: Partitioning,
    #[serde(deserialize_with = "lenient::bytes")]
    #[schemars(with = "Scalar")]
    pub(super) roll_size: usize,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub(super) roll_interval: Duration,
    #[serde(deserialize_with = "columns::deserialize")]
    #[schemars(with = "Vec<serde_json::Value>")]
    pub(super) columns: Vec<Column>,
}

impl Default for ArchiveSettings {
    fn default() -> Self {
        Self {
            path: String::new(),
            format: Format::default(),
            compression: Compression::default(),
            partition: Partitioning::by_hour(),
            roll_size: 128 << 20,
            roll_interval: Duration::from_mins(5),
            columns: Vec::new(),
        }
    }
}

impl ArchiveSettings {
    pub(super) fn check_values(&self) -> Result<()> {
        duration::require_period("sink.roll_interval", self.roll_interval)?;
        if self.path.is_empty() {
            return Err(Error::setting("sink.path", "is needed for an archive; give a folder or s3://bucket/prefix"));
        }
        if self.path.starts_with("~/") {
            return Err(Error::setting("sink.path", "~ is only known to a shell; write the full path"));
        }
        if !(SMALLEST_ROLL_SIZE..=LARGEST_ROLL_SIZE).contains(&self.roll_size) {
            return Err(Error::setting("sink.roll_size", "must be from 1KiB to 4GiB (a bare number counts bytes)"));
        }
        if self.format == Format::Raw && self.compression == Compression::None {
            let problem = "must be zstd or gzip for the raw format, since only they can note where a file ends";
            return Err(Error::setting("sink.compression", problem));
        }
        if self.format != Format::Parquet && !self.columns.is_empty() {
            return Err(Error::setting("sink.columns", "needs sink.format = \"parquet\""));
        }
        for Column { name, kind, .. } in &self.columns {
            if OWN_COLUMNS.contains(&name.to_lowercase().as_str()) {
                let problem = format!("the name {name:?} is taken; every file has {}", OWN_COLUMNS.join(", "));
                return Err(Error::setting("sink.columns", problem));
            }
            if kind.is_none() {
                return Err(Error::setting("sink.columns", format_args!("{name:?} needs a type")));
            }
        }
        let columns = || OWN_COLUMNS.into_iter().chain(self.columns.iter().map(|column| column.name.as_str()));
        let is_column = |name: &&str| columns().any(|column| column.to_lowercase() == name.to_lowercase());
        if self.format == Format::Parquet
            && let Some(name) = self.partition.hive_keys().find(is_column)
        {
            return Err(Error::setting(
                "sink.partition",
                format_args!("{name}= would hide the column of that name; rename one, or leave the column out"),
            ));
        }
        if self.format == Format::Parquet && !cfg!(feature = "parquet") {
            return Err(Error::setting("sink.format", "needs a binary that is built with the feature `parquet`"));
        }
        Ok(())
    }

    pub(super) fn encoding(&self) -> Encoding {
        Encoding { format: self.format, compression: self.compression }
    }
}
