//! The last line of a file, which a crash can leave without its end.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::codec::lines::LINE_STARTS;

const STEP: u64 = 64 << 10;

fn read(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
}

/// What follows the file's last line end, if anything does.
pub(super) fn unended_line(file: &File) -> io::Result<Option<Range<u64>>> {
    let length = file.metadata()?.len();
    let mut line_start = length;
    while line_start > 0 {
        let start = line_start.saturating_sub(STEP);
        let newline = memchr::memrchr(b'\n', &read(file, start..line_start)?);
        line_start = start + newline.map_or(0, |at| at as u64 + 1);
        if newline.is_some() {
            break;
        }
    }
    Ok(Some(line_start..length).filter(|line| !line.is_empty()))
}

/// Cuts off a torn line of ours, which was never acknowledged. Any other last line is kept, and ended.
pub(super) fn repair(mut file: &File, name: &str) -> io::Result<()> {
    let Some(line) = unended_line(file)? else { return Ok(()) };
    let head = read(file, line.start..line.end.min(line.start + STEP))?;
    if !LINE_STARTS.iter().any(|start| start.bytes().zip(&head).all(|(ours, found)| ours == *found)) {
        return file.write_all(b"\n");
    }
    tracing::info!("cutting a torn last line of {} bytes off {name}", line.end - line.start);
    file.set_len(line.start)
}
