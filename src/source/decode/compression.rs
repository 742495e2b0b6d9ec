//! gzip, zlib and zstd, each with any number of members, streams or frames.

use std::io::{self, Read, Write};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use super::{Room, Undecodable};

/// The largest window that the format has on 64-bit machines. Only the part of it that is filled takes memory.
const LARGEST_WINDOW_LOG: u32 = 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codec {
    Gzip,
    Zlib,
    Zstd,
}

pub(super) fn is_gzip(data: &[u8]) -> bool {
    data.starts_with(&[0x1f, 0x8b])
}

pub(super) fn decompress(codec: Codec, data: &[u8], room: Room) -> Result<Vec<u8>, Undecodable> {
    let malformed = |cause: io::Error| {
        Undecodable::Malformed(format!("it is not {}: {cause}", format!("{codec:?}").to_lowercase()))
    };
    let within_room = |length: u64| {
        usize::try_from(length).ok().filter(|length| *length <= room.bytes()).ok_or(Undecodable::TooLarge)
    };
    if data.is_empty() {
        return Err(malformed(io::ErrorKind::UnexpectedEof.into()));
    }
    let limit = room.bytes() as u64 + 1;
    let capacity = match room {
        Room::Small => data.len().saturating_mul(4).min(room.bytes()),
        // Counting first keeps a bomb out of memory, and a large record from growing by doubling.
        Room::Large => within_room(pour(codec, data, limit, &mut io::sink()).map_err(malformed)?)?,
    };
    if (codec, room) == (Codec::Zstd, Room::Large) {
        // Unlike the stream, this needs no window beside its output.
        return zstd::bulk::decompress(data, capacity).map_err(malformed);
    }
    let mut bytes = Vec::with_capacity(capacity);
    within_room(pour(codec, data, limit, &mut bytes).map_err(malformed)?)?;
    Ok(bytes)
}

/// Decompresses up to `limit` bytes into `out`, and gives their number.
fn pour(codec: Codec, mut data: &[u8], limit: u64, out: &mut impl Write) -> io::Result<u64> {
    // Without a writer of its own, `io::copy` would grow a full vector just to find the end.
    let out: &mut dyn Write = out;
    match codec {
        Codec::Gzip => io::copy(&mut MultiGzDecoder::new(data).take(limit), out),
        Codec::Zlib => {
            let mut length = 0;
            while !data.is_empty() && length < limit {
                length += io::copy(&mut ZlibDecoder::new(&mut data).take(limit - length), out)?;
            }
            Ok(length)
        }
        Codec::Zstd => {
            let mut frames = zstd::Decoder::with_buffer(data)?;
            frames.window_log_max(LARGEST_WINDOW_LOG)?;
            io::copy(&mut frames.take(limit), out)
        }
    }
}
