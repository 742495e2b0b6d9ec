//! Files of lines. Every 224 KiB become a frame of their own, so an open file holds no compressor.

use std::cell::RefCell;
use std::io::{self, Write};

use bytes::Bytes;

use super::body::{Body, Size};
use super::settings::{Compression, Format};
use crate::RawRecord;
use crate::codec::lines::{RecordWriter, escape_bytes};
use crate::sinks::blocks::{Blocks, HUGE_RECORD};

/// The line that passes it mostly still fits a buffer of 256 KiB.
pub(super) const FRAME_BYTES: usize = 224 << 10;
/// The first of the magic numbers of frames that zstd's decoders pass over.
const ZSTD_SKIPPABLE: u32 = 0x184D_2A50;

pub(super) struct LineFile {
    format: Format,
    compression: Compression,
    frames: Blocks,
    loose: Vec<u8>,
}

impl LineFile {
    pub fn new(format: Format, compression: Compression) -> Self {
        Self { format, compression, frames: Blocks::default(), loose: Vec::new() }
    }

    fn pack_frame(&mut self, loose: &mut Vec<u8>) -> io::Result<()> {
        if !loose.is_empty() {
            compress(loose, self.compression, &mut self.frames)?;
            loose.clear();
        }
        Ok(())
    }
}

impl Body for LineFile {
    fn add(&mut self, record: RawRecord<'_>, json: &RecordWriter) -> anyhow::Result<u64> {
        // The file is in memory, and without compression nothing shrinks escapes of six bytes for one.
        let is_smaller_as_base64 = self.compression == Compression::None
            && record.data().len() > HUGE_RECORD
            && escape_bytes(record.data()) > record.data().len();
        let mut loose = std::mem::take(&mut self.loose);
        let is_raw = self.format == Format::Raw;
        let mut pack_if_full =
            |loose: &mut Vec<u8>| if loose.len() >= FRAME_BYTES { self.pack_frame(loose) } else { Ok(()) };
        if is_raw {
            for piece in record.data().chunks(FRAME_BYTES) {
                pack_if_full(&mut loose)?;
                loose.extend_from_slice(piece);
            }
        } else if is_smaller_as_base64 {
            json.write_as_base64(&mut loose, record, &mut pack_if_full)?;
        } else {
            json.write_in_pieces(&mut loose, record, &mut pack_if_full)?;
        }
        if !(is_raw && record.data().ends_with(b"\n")) {
            loose.push(b'\n');
        }
        pack_if_full(&mut loose)?;
        self.loose = loose;
        Ok(0)
    }

    fn size(&self) -> Size {
        Size { packed: self.frames.len(), loose: self.loose.len(), loose_memory: self.loose.capacity() }
    }

    fn pack(&mut self) -> anyhow::Result<()> {
        let mut loose = std::mem::take(&mut self.loose);
        Ok(self.pack_frame(&mut loose)?)
    }

    /// A JSON file's last line tells where it ends. A raw one gets `stamp`, in a last frame that readers pass over.
    fn finish(mut self: Box<Self>, stamp: &str) -> anyhow::Result<Vec<Bytes>> {
        self.pack()?;
        let length = stamp.len();
        let trailer = match (self.format, self.compression) {
            (Format::Raw, Compression::Gzip) => {
                let field = [b"SM", &(length as u16).to_le_bytes(), stamp.as_bytes()].concat();
                flate2::GzBuilder::new().extra(field).write(Vec::new(), flate2::Compression::none()).finish()?
            }
            (Format::Raw, _) => {
                [&ZSTD_SKIPPABLE.to_le_bytes(), &(length as u32).to_le_bytes(), stamp.as_bytes()].concat()
            }
            _ => Vec::new(),
        };
        self.frames.write_all(&trailer)?;
        Ok(self.frames.into_chunks())
    }
}

fn compress(lines: &[u8], compression: Compression, out: &mut Blocks) -> io::Result<()> {
    thread_local! {
        static ZSTD: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    }
    match compression {
        Compression::None => out.write_all(lines),
        Compression::Zstd => out.write_all(&ZSTD.with_borrow_mut(|zstd| zstd.compress(lines))?),
        Compression::Gzip => {
            let mut gzip = flate2::write::GzEncoder::new(out, flate2::Compression::default());
            gzip.write_all(lines)?;
            gzip.try_finish()
        }
    }
}
