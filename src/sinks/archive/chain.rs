//! Finds where a chain ends: its highest file, and the last record in that file.

use std::io::{self, Write};

use bytes::Bytes;

use super::names::{CHAINS, FileName, LAST_PADDED_NUMBER};
use super::settings::{Compression, Encoding, Format};
use crate::sink::files::{FileStore, StoredFile};
use crate::{Error, ErrorKind, Position, Result};

const STAMP_START: &str = "shardmux-end:";
/// Only a few bytes for each column follow the stamp in a Parquet footer.
const STAMP_WITHIN_LAST: u64 = 16 << 10;
const READ_AT_ONCE: u64 = 1 << 20;
/// A record's line has its position before its key and data.
const POSITION_WITHIN_FIRST: usize = 2 << 10;

/// The default is that of a chain without files.
#[derive(Clone, Debug, Default)]
pub(super) struct Head {
    pub number: u64,
    pub end: Option<Position>,
}

pub(super) fn stamp(end: &Position) -> String {
    format!("{STAMP_START}{}:{};", end.sequence, end.subsequence)
}

pub(super) async fn find_head(file_store: &FileStore, chain_prefix: &str, encoding: Encoding) -> Result<Head> {
    let highest = |files: Vec<StoredFile>| {
        let numbered = files.into_iter().filter_map(|file| {
            let name = FileName::parse(&file.path, encoding.extension())?;
            (name.chain_prefix == chain_prefix).then_some(name.number).map(|number| (number, file))
        });
        numbered.max_by_key(|(number, _)| *number)
    };
    let mut head = highest(file_store.list_ends(chain_prefix, CHAINS).await?);
    if head.as_ref().is_some_and(|(number, _)| *number >= LAST_PADDED_NUMBER) {
        head = highest(file_store.list(chain_prefix).await?.files);
    }
    match head {
        Some((number, file)) => Ok(Head { number, end: Some(read_end(file_store, &file, encoding).await?) }),
        None => Ok(Head::default()),
    }
}

pub(super) async fn read_end(file_store: &FileStore, file: &StoredFile, encoding: Encoding) -> Result<Position> {
    let end = match encoding.format {
        _ if file.size == 0 => None,
        Format::Json => read_last_line(file_store, file, encoding.compression).await?,
        Format::Raw | Format::Parquet => {
            parse_stamp(&read_from(file_store, file, file.size.saturating_sub(STAMP_WITHIN_LAST)).await?)
        }
    };
    end.ok_or_else(|| {
        let problem = format!("{}/{} is damaged, and does not say where it ends", file_store.name, file.path);
        Error::new(ErrorKind::Sink, format_args!("{problem}; restore it, or move it away"))
    })
}

async fn read_from(file_store: &FileStore, file: &StoredFile, start: u64) -> Result<Bytes> {
    let piece = file_store.read(&file.path, start..file.size.min(start + READ_AT_ONCE)).await?;
    piece.ok_or_else(|| {
        Error::new(ErrorKind::Store, format_args!("{}/{} has just been deleted", file_store.name, file.path))
    })
}

fn parse_stamp(tail: &[u8]) -> Option<Position> {
    let start = memchr::memmem::rfind(tail, STAMP_START.as_bytes())? + STAMP_START.len();
    let text = String::from_utf8_lossy(&tail[start..]);
    let (sequence, subsequence) = text.split_once(';')?.0.split_once(':')?;
    position(sequence, subsequence)
}

fn position(sequence: &str, subsequence: &str) -> Option<Position> {
    Some(Position { sequence: sequence.to_owned().try_into().ok()?, subsequence: subsequence.parse().ok()? })
}

/// A stamp would be quicker, but it takes a skippable frame in a zstd file, which not every reader knows.
async fn read_last_line(
    file_store: &FileStore,
    file: &StoredFile,
    compression: Compression,
) -> Result<Option<Position>> {
    let mut last_line = LastLine::default();
    let mut decoder: Box<dyn Write + Send> = match compression {
        Compression::None => Box::new(&mut last_line),
        Compression::Gzip => Box::new(flate2::write::MultiGzDecoder::new(&mut last_line)),
        Compression::Zstd => Box::new(
            zstd::stream::write::Decoder::new(&mut last_line).map_err(|cause| Error::new(ErrorKind::Sink, cause))?,
        ),
    };
    for start in (0..file.size).step_by(READ_AT_ONCE as usize) {
        if decoder.write_all(&read_from(file_store, file, start).await?).and_then(|()| decoder.flush()).is_err() {
            return Ok(None);
        }
    }
    drop(decoder);
    Ok(last_line.position())
}

/// Keeps the beginning of the last line that is written to it.
#[derive(Default)]
struct LastLine {
    beginning: Vec<u8>,
    is_ended: bool,
}

impl LastLine {
    fn position(&self) -> Option<Position> {
        let text = String::from_utf8_lossy(&self.beginning);
        let (sequence, rest) = text.split_once(r#","sequence":""#)?.1.split_once(r#"","subsequence":"#)?;
        if self.is_ended { position(sequence, rest.split_once(',')?.0) } else { None }
    }
}

impl Write for LastLine {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((last, before)) = bytes.split_last() else { return Ok(0) };
        let start = memchr::memrchr(b'\n', before).map(|newline| newline + 1);
        if self.is_ended || start.is_some() {
            self.beginning.clear();
        }
        let room = POSITION_WITHIN_FIRST - self.beginning.len();
        self.beginning.extend(bytes[start.unwrap_or(0)..].iter().take(room));
        self.is_ended = *last == b'\n';
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
