//! Files that users write, as their editors save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::model::{Error, Result};

/// A text file of at most `limit` bytes: UTF-8, or UTF-16 with its byte order mark.
pub(crate) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let refuse = |problem: &dyn std::fmt::Display| Error::setting(&path.display().to_string(), problem);
    let too_large = || refuse(&format_args!("is larger than the limit of {} MiB", limit >> 20));
    let file = File::open(path).map_err(|cause| refuse(&cause))?;
    let length = file.metadata().map_or(0, |found| found.len());
    if length > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(length as usize);
    // A pipe has no length.
    if file.take(limit + 1).read_to_end(&mut bytes).map_err(|cause| refuse(&cause))? as u64 > limit {
        return Err(too_large());
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into()),
        _ => Err(refuse(&"is not UTF-8 text; save it as UTF-8, and unpack it if it is compressed")),
    }
}
