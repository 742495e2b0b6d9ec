//! What a manifest says of one data file. Readers skip files by these counts and bounds.

use parquet::basic::LogicalType;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::statistics::{Statistics, ValueStatistics};

use super::datum::{decimal_from_bytes, decimal_to_bytes};
use super::partition::Partition;

/// Wide tables would otherwise have huge manifests. The reference implementation stops here too.
const MOST_COLUMNS_WITH_METRICS: usize = 100;

#[derive(Debug)]
pub(super) struct DataFile {
    pub location: String,
    pub partition: Partition,
    pub records: i64,
    pub bytes: i64,
    pub columns: Vec<ColumnMetrics>,
    /// Where each row group begins.
    pub split_offsets: Vec<i64>,
}

#[derive(Debug)]
pub(super) struct ColumnMetrics {
    pub id: i32,
    pub bytes: i64,
    pub values: i64,
    pub nulls: Option<i64>,
    pub bounds: Option<Bounds>,
}

#[derive(Debug)]
pub(super) struct Bounds {
    pub lower: Vec<u8>,
    pub upper: Vec<u8>,
}

/// A bound in a form that sorts as its column does.
#[derive(Clone, PartialEq, PartialOrd)]
enum Bound {
    Boolean(bool),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    Decimal(i128),
    Bytes(Vec<u8>),
}

impl DataFile {
    pub fn new(location: String, partition: Partition, bytes: usize, footer: &ParquetMetaData) -> Self {
        let groups = footer.row_groups();
        let mut columns = Vec::new();
        for (index, leaf) in footer.file_metadata().schema_descr().columns().iter().enumerate() {
            // What lies in a list or a map has no one value for each row.
            if leaf.max_rep_level() == 0 && columns.len() < MOST_COLUMNS_WITH_METRICS {
                let chunks: Vec<_> = groups.iter().map(|group| group.column(index)).collect();
                columns.push(ColumnMetrics {
                    id: leaf.self_type().get_basic_info().id(),
                    bytes: chunks.iter().map(|chunk| chunk.compressed_size()).sum(),
                    values: chunks.iter().map(|chunk| chunk.num_values()).sum(),
                    nulls: chunks.iter().map(|chunk| nulls_of(chunk)).sum(),
                    bounds: bounds_of_column(&chunks),
                });
            }
        }
        Self {
            location,
            partition,
            records: footer.file_metadata().num_rows(),
            bytes: bytes as i64,
            columns,
            split_offsets: groups.iter().map(|group| group.column(0).byte_range().0 as i64).collect(),
        }
    }
}

fn nulls_of(chunk: &ColumnChunkMetaData) -> Option<i64> {
    chunk.statistics()?.null_count_opt()?.try_into().ok()
}

/// None unless every chunk that has a value also has bounds.
fn bounds_of_column(chunks: &[&ColumnChunkMetaData]) -> Option<Bounds> {
    let mut ends = Vec::new();
    for chunk in chunks.iter().filter(|chunk| nulls_of(chunk) != Some(chunk.num_values())) {
        ends.extend(ends_of_chunk(chunk)?);
    }
    let lower = ends.iter().reduce(|lowest, next| if next < lowest { next } else { lowest })?;
    let upper = ends.iter().reduce(|highest, next| if next > highest { next } else { highest })?;
    Some(Bounds { lower: lower.to_bytes(), upper: upper.to_bytes() })
}

/// The library cuts long texts, and rounds the upper end up. So they are still bounds.
fn ends_of_chunk(chunk: &ColumnChunkMetaData) -> Option<[Bound; 2]> {
    fn ends<T>(statistics: &ValueStatistics<T>, bound: impl Fn(&T) -> Bound) -> Option<[Bound; 2]> {
        Some([bound(statistics.min_opt()?), bound(statistics.max_opt()?)])
    }
    let is_decimal = matches!(chunk.column_descr().logical_type_ref(), Some(LogicalType::Decimal { .. }));
    match chunk.statistics()? {
        Statistics::Int32(found) if is_decimal => ends(found, |number| Bound::Decimal((*number).into())),
        Statistics::Int64(found) if is_decimal => ends(found, |number| Bound::Decimal((*number).into())),
        Statistics::FixedLenByteArray(found) if is_decimal => {
            ends(found, |bytes| Bound::Decimal(decimal_from_bytes(bytes.data())))
        }
        Statistics::Boolean(found) => ends(found, |flag| Bound::Boolean(*flag)),
        Statistics::Int32(found) => ends(found, |number| Bound::Int(*number)),
        Statistics::Int64(found) => ends(found, |number| Bound::Long(*number)),
        Statistics::Float(found) => ends(found, |number| Bound::Float(*number)),
        Statistics::Double(found) => ends(found, |number| Bound::Double(*number)),
        Statistics::ByteArray(found) => ends(found, |bytes| Bound::Bytes(bytes.data().into())),
        // Readers disagree on how UUIDs sort.
        Statistics::FixedLenByteArray(_) | Statistics::Int96(_) => None,
    }
}

impl Bound {
    fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Boolean(flag) => vec![u8::from(*flag)],
            Self::Int(number) => number.to_le_bytes().into(),
            Self::Long(number) => number.to_le_bytes().into(),
            Self::Float(number) => number.to_le_bytes().into(),
            Self::Double(number) => number.to_le_bytes().into(),
            Self::Decimal(number) => decimal_to_bytes(*number),
            Self::Bytes(bytes) => bytes.clone(),
        }
    }
}
