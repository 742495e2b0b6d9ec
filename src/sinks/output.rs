//! Where lines go. Each write is of whole lines, and is flushed before it counts.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::{Error, ErrorKind, Result};

const LINE_START: &[u8] = br#"{"type":""#;

#[derive(Debug)]
pub(crate) struct Output {
    /// None for stdout.
    file: Option<File>,
    pub name: String,
    /// A failed write may have left part of a line, so nothing may follow it.
    failure: Mutex<Option<io::ErrorKind>>,
    /// Where our last write to a regular file ended. If the file is longer, a peer wrote, and may have died in a line.
    end: Mutex<Option<u64>>,
}

impl Output {
    pub fn stdout() -> Arc<Self> {
        Arc::new(Self { file: None, name: "stdout".into(), failure: Mutex::default(), end: Mutex::default() })
    }

    pub fn append_to(path: &Path) -> Result<Arc<Self>> {
        let is_regular = path.metadata().map_or(true, |metadata| metadata.is_file());
        let open = || {
            let file = File::options().create(true).append(true).read(is_regular).open(path)?;
            let output = Self {
                file: Some(file),
                name: format!("{path:?}"),
                failure: Mutex::default(),
                end: Mutex::new(is_regular.then_some(0)),
            };
            output.write(&[]).map(|()| Arc::new(output))
        };
        open()
            .map_err(|cause| Error::new(ErrorKind::Sink, format_args!("sink.path: cannot append to {path:?}: {cause}")))
    }

    fn append(&self, mut file: &File, lines: &[u8]) -> io::Result<()> {
        let Some(end) = &mut *self.end.lock() else { return file.write_all(lines) };
        if file.metadata()?.len() != *end {
            mend(file)?;
        }
        file.write_all(lines)?;
        *end = file.stream_position()?;
        Ok(())
    }

    pub fn write(&self, lines: &[u8]) -> io::Result<()> {
        let mut failure = self.failure.lock();
        if let Some(kind) = *failure {
            return Err(kind.into());
        }
        let written = match &self.file {
            Some(file) => locked(file, |file| self.append(file, lines)),
            None => io::stdout().write_all(lines).and_then(|()| io::stdout().flush()),
        };
        written.inspect_err(|cause| *failure = Some(cause.kind()))
    }

    /// Makes what was written outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        match &self.file {
            Some(file) if file.metadata()?.is_file() => file.sync_data(),
            _ => Ok(()),
        }
    }

    /// The reader has gone, as `head` does.
    pub fn is_closed(&self) -> bool {
        self.failure.try_lock().is_some_and(|failure| *failure == Some(io::ErrorKind::BrokenPipe))
    }
}

/// Subtasks may share a file, and one must not mend a line that another is writing. Not every file can be locked.
fn locked(file: &File, change: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    file.lock().ok();
    let outcome = change(file);
    file.unlock().ok();
    outcome
}

/// Cuts off a line of ours that a crash tore, which was never acknowledged. Any other last line is kept, and ended.
fn mend(mut file: &File) -> io::Result<()> {
    const STEP: u64 = 64 << 10;
    let length = file.metadata()?.len();
    let read = |start: u64, count: u64| {
        let (mut file, mut bytes) = (file, Vec::new());
        file.seek(SeekFrom::Start(start))?;
        file.take(count).read_to_end(&mut bytes).map(|_| bytes)
    };
    let mut line_start = length;
    while line_start > 0 {
        let start = line_start.saturating_sub(STEP);
        let newline = memchr::memrchr(b'\n', &read(start, line_start - start)?);
        line_start = start + newline.map_or(0, |at| at as u64 + 1);
        if newline.is_some() {
            break;
        }
    }
    if line_start == length {
        return Ok(());
    }
    if LINE_START.starts_with(&read(line_start, LINE_START.len() as u64)?) {
        file.set_len(line_start)
    } else {
        file.write_all(b"\n")
    }
}
