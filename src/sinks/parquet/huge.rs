//! A Parquet column chunk of one huge value. The library's own writer would hold three more copies of it.

use std::io::Write;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

/// The definition levels of one value that is not null: their length, and a run of one 1.
const ONE_DEFINED_VALUE: [u8; 6] = [2, 0, 0, 0, 2, 1];

pub(super) struct Chunk {
    pub bytes: Bytes,
    pub summary: ColumnCloseResult,
}

/// It is compressed with zstd whatever the file's setting is, since each chunk names its own codec.
pub(super) fn encode_chunk(column: ColumnDescPtr, value: &[u8]) -> Result<Chunk> {
    let levels = if column.max_def_level() > 0 { &ONE_DEFINED_VALUE[..] } else { &[] };
    let pieces = [levels, &u32::try_from(value.len())?.to_le_bytes(), value];
    let plain_bytes = pieces.iter().map(|piece| piece.len()).sum();
    let mut encoder = zstd::Encoder::new(Vec::new(), zstd::DEFAULT_COMPRESSION_LEVEL)?;
    encoder.set_pledged_src_size(Some(plain_bytes as u64))?;
    for piece in pieces {
        encoder.write_all(piece)?;
    }
    let page = Page::DataPage {
        buf: encoder.finish()?.into(),
        num_values: 1,
        encoding: Encoding::PLAIN,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    let mut out = TrackedWrite::new(Vec::new());
    let written = SerializedPageWriter::new(&mut out).write_page(CompressedPage::new(page, plain_bytes))?;
    let metadata = ColumnChunkMetaData::builder(column)
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE])
        .set_num_values(1)
        .set_total_compressed_size(written.compressed_size.try_into()?)
        .set_total_uncompressed_size(written.uncompressed_size.try_into()?)
        .build()?;
    let mut pages = OffsetIndexBuilder::new();
    pages.append_row_count(1);
    pages.append_offset_and_size(0, written.compressed_size.try_into()?);
    let summary = ColumnCloseResult {
        bytes_written: written.bytes_written,
        rows_written: 1,
        metadata,
        bloom_filter: None,
        column_index: None,
        offset_index: Some(pages.build()),
    };
    Ok(Chunk { bytes: out.into_inner()?.into(), summary })
}
