//! Where lines go. Each write is of whole lines, and is flushed before it counts.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::model::{Error, ErrorKind, Result};

const LINE_START: &[u8] = br#"{"type":""#;

#[derive(Debug)]
pub(crate) struct Output {
    file: File,
    pub name: String,
    /// A pipe, socket or terminal, which takes lines only as fast as its reader does.
    pub has_reader: bool,
    /// A file that we opened, and therefore mend and sync.
    is_own_file: bool,
    /// A failed write may have left part of a line, so nothing may follow it.
    failure: Mutex<Option<io::ErrorKind>>,
    /// Where our last write ended. If the file is longer, a peer wrote, and may have died within a line.
    end: AtomicU64,
}

impl Output {
    fn new(file: File, name: String, is_own_file: bool) -> io::Result<Arc<Self>> {
        let kind = file.metadata()?.file_type();
        let has_reader = kind.is_fifo() || kind.is_socket() || file.is_terminal();
        let output = Self { file, name, has_reader, is_own_file, failure: Mutex::default(), end: AtomicU64::new(0) };
        output.write(&[]).map(|()| Arc::new(output))
    }

    pub fn stdout() -> Result<Arc<Self>> {
        let opened = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .and_then(|stdout| Self::new(stdout.into(), "stdout".into(), false));
        opened.map_err(|cause| Error::new(ErrorKind::Sink, format_args!("cannot write to stdout: {cause}")))
    }

    pub fn append_to(path: &Path) -> Result<Arc<Self>> {
        let is_regular = path.metadata().map_or(true, |metadata| metadata.is_file());
        let file = File::options().create(true).append(true).read(is_regular).open(path);
        let opened = file.and_then(|file| Self::new(file, format!("{path:?}"), is_regular));
        opened
            .map_err(|cause| Error::new(ErrorKind::Sink, format_args!("sink.path: cannot append to {path:?}: {cause}")))
    }

    pub fn write(&self, lines: &[u8]) -> io::Result<()> {
        let mut failure = self.failure.lock();
        if let Some(kind) = *failure {
            return Err(kind.into());
        }
        let written = if self.is_own_file {
            locked(&self.file, |file| self.append(file, lines))
        } else {
            (&self.file).write_all(lines)
        };
        written.inspect_err(|cause| *failure = Some(cause.kind()))
    }

    fn append(&self, mut file: &File, lines: &[u8]) -> io::Result<()> {
        if file.metadata()?.len() != self.end.load(Relaxed) {
            mend(file)?;
        }
        file.write_all(lines)?;
        file.seek(SeekFrom::End(0)).map(|end| self.end.store(end, Relaxed))
    }

    /// Makes what was written outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        if self.is_own_file { self.file.sync_data() } else { Ok(()) }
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
