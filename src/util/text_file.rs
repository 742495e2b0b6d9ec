//! Files that users write, as their editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

use super::error::{Error, Result};

/// A text file of at most `limit` bytes: UTF-8, or UTF-16 with its byte order mark.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    decode(path, &read_bytes(path, limit)?, UTF_8)
}

/// As [`read_text`], or ISO 8859-1, which is how Java reads properties.
pub(crate) fn read_java_text(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    decode(path, &bytes, if str::from_utf8(&bytes).is_ok() { UTF_8 } else { WINDOWS_1252 })
}

fn refuse(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::setting(&path.display().to_string(), problem)
}

fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let too_large = || refuse(path, format_args!("is larger than the limit of {} MiB", limit >> 20));
    let file = File::open(path).map_err(|cause| refuse(path, cause))?;
    let length = file.metadata().map_or(0, |found| found.len());
    if length > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(length as usize);
    // A pipe has no length.
    if file.take(limit + 1).read_to_end(&mut bytes).map_err(|cause| refuse(path, cause))? as u64 > limit {
        return Err(too_large());
    }
    Ok(bytes)
}

/// A byte order mark wins over `encoding`.
fn decode(path: &Path, bytes: &[u8], encoding: &'static Encoding) -> Result<String> {
    match encoding.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into()),
        _ => Err(refuse(path, "is not UTF-8 text; save it as UTF-8, and unpack it if it is compressed")),
    }
}
