//! Where lines go. Each write is of whole lines, and is flushed before it counts.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::ioctl_fionread;

use super::reader::Look;
use super::torn::{repair, unended_line};
use crate::codec::lines::{ESCAPED_AT_ONCE, RecordWriter};
use crate::{Error, ErrorKind, RawRecord, Result};

/// Small enough for the buffer to stay in the processor's cache.
pub(super) const WRITE_BYTES: usize = 128 << 10;
/// A pipe is widened only once its reader has taken this much. A slow or stuck reader then still holds the job up early.
const PROOF_OF_A_QUICK_READER: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// A regular file that we opened, and therefore repair and sync.
    OwnFile,
    /// A pipe splits a long write, and so does a socket.
    Pipe,
    Socket,
    Terminal,
    Other,
}

#[derive(Debug)]
pub(crate) struct Output {
    file: File,
    pub name: String,
    kind: Kind,
    /// A failed write may have left part of a line, so nothing may follow it.
    failure: Mutex<Option<io::ErrorKind>>,
    /// Where our last write ended. If the file is longer, a peer wrote, and may have died within a line.
    end: AtomicU64,
    written: AtomicU64,
    /// `written`, and the write in flight.
    begun: AtomicU64,
    /// What a pipe holds, once it was widened. 0 where that failed.
    wide_capacity: OnceLock<usize>,
}

impl Output {
    fn new(file: File, name: String, is_own: bool) -> io::Result<Arc<Self>> {
        let kind = match file.metadata()?.file_type() {
            found if found.is_file() && is_own => Kind::OwnFile,
            found if found.is_fifo() => Kind::Pipe,
            found if found.is_socket() => Kind::Socket,
            _ if file.is_terminal() => Kind::Terminal,
            _ => Kind::Other,
        };
        Ok(Arc::new(Self {
            file,
            name,
            kind,
            failure: Mutex::default(),
            end: AtomicU64::new(0),
            written: AtomicU64::new(0),
            begun: AtomicU64::new(0),
            wide_capacity: OnceLock::new(),
        }))
    }

    pub fn stdout() -> Result<Arc<Self>> {
        let open = || {
            let output = Self::new(io::stdout().as_fd().try_clone_to_owned()?.into(), "stdout".into(), false)?;
            // With `>>` after a crash, the first line must not join a torn one. Stdout itself cannot be read.
            let earlier = output.file.metadata()?.is_file().then(|| File::open("/dev/stdout"));
            if earlier.is_some_and(|file| matches!(file.and_then(|file| unended_line(&file)), Ok(Some(_)))) {
                output.write(b"\n")?;
            }
            Ok(output)
        };
        open().map_err(|cause: io::Error| Error::new(ErrorKind::Sink, format_args!("cannot write to stdout: {cause}")))
    }

    /// It repairs a torn last line only if that is one of our JSON lines. Subtasks may share the file.
    pub async fn append_to(path: &Path) -> Result<Arc<Self>> {
        let found = path.metadata().ok().map(|found| found.file_type());
        let name = format!("{path:?}");
        let owned = path.to_owned();
        if found.is_some_and(|found| found.is_fifo()) {
            tracing::info!("{name} is a pipe; waiting for its reader");
        }
        let open = move || {
            let file = File::options()
                .create(true)
                .append(true)
                .read(found.is_none_or(|found| found.is_file()))
                .open(&owned)?;
            // Syncing a new file does not make its name outlast a power cut. A folder that cannot be read cannot be synced.
            if found.is_none()
                && let Some(Ok(folder)) = owned.canonicalize()?.parent().map(File::open)
            {
                folder.sync_all()?;
            }
            let output = Self::new(file, name, true)?;
            output.write(&[]).map(|()| output)
        };
        let opened = tokio::task::spawn_blocking(open).await.map_err(io::Error::from).flatten();
        opened
            .map_err(|cause| Error::new(ErrorKind::Sink, format_args!("sink.path: cannot append to {path:?}: {cause}")))
    }

    /// Whether it takes lines only as fast as someone reads them.
    pub fn has_reader(&self) -> bool {
        matches!(self.kind, Kind::Pipe | Kind::Socket | Kind::Terminal)
    }

    pub fn is_pipe(&self) -> bool {
        self.kind == Kind::Pipe
    }

    pub fn is_pipe_or_socket(&self) -> bool {
        matches!(self.kind, Kind::Pipe | Kind::Socket)
    }

    pub fn bytes_begun(&self) -> u64 {
        self.begun.load(SeqCst)
    }

    pub fn bytes_written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    /// How far the reader of a pipe or socket has got. What others have put into it makes both figures lower.
    pub(super) fn look(&self) -> Option<Look> {
        let written = self.bytes_written();
        let unread = if self.is_pipe() { ioctl_fionread(&self.file).ok()? } else { unread_in_socket(&self.file)? };
        // A socket that is closed throws away what it held, which must not look like a read.
        if self.kind == Kind::Socket && self.is_closed() {
            return None;
        }
        Some(Look { taken: written.saturating_sub(unread), ceiling: self.bytes_begun().saturating_sub(unread) })
    }

    /// Writes `lines` only if that cannot block, which saves waking a thread for it. None if nothing was written.
    pub fn write_at_once(&self, lines: &[u8]) -> Option<io::Result<()>> {
        let capacity = self.widen()?;
        let mut failure = self.failure.try_lock().filter(|failure| failure.is_none())?;
        fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive).ok()?;
        // A pipe fills by pages, of which up to half may stay empty. The rest is a margin for writers that take no lock.
        let has_room = ioctl_fionread(&self.file).is_ok_and(|unread| unread as usize + lines.len() <= capacity / 3);
        let outcome = has_room.then(|| self.put(lines).inspect_err(|cause| *failure = Some(cause.kind())));
        fcntl_lock(&self.file, FlockOperation::Unlock).ok();
        outcome
    }

    /// The capacity of a pipe that was widened.
    fn widen(&self) -> Option<usize> {
        let is_due = self.is_pipe() && self.bytes_written() >= PROOF_OF_A_QUICK_READER;
        is_due.then(|| *self.wide_capacity.get_or_init(|| widen_pipe(&self.file)))
    }

    fn put(&self, piece: &[u8]) -> io::Result<()> {
        self.begun.fetch_add(piece.len() as u64, SeqCst);
        Blocking(&self.file).write_all(piece)?;
        self.written.fetch_add(piece.len() as u64, SeqCst);
        Ok(())
    }

    pub fn write(&self, lines: &[u8]) -> io::Result<()> {
        self.write_pieces(|put| put(lines))
    }

    /// Writes a line for each record. `buffer` is only for reuse, and is left empty.
    pub fn write_records<'a>(
        &self,
        records: impl Iterator<Item = RawRecord<'a>>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        let mut records = records.peekable();
        while let Some(shard) = records.peek().map(|first| first.shard()) {
            let writer = RecordWriter::for_shard(shard);
            while let Some(record) = records.next_if(|record| std::ptr::eq(record.shard(), shard)) {
                self.write_or_buffer(&writer, record, buffer)?;
            }
        }
        if !buffer.is_empty() {
            self.write(buffer)?;
            buffer.clear();
        }
        Ok(())
    }

    fn write_or_buffer(&self, writer: &RecordWriter, record: RawRecord<'_>, buffer: &mut Vec<u8>) -> io::Result<()> {
        if record.data().len() > ESCAPED_AT_ONCE {
            // A long line is never whole in memory.
            return self.write_pieces(|put| {
                writer.write_in_pieces(buffer, record, |piece| put(piece).map(|()| piece.clear()))?;
                buffer.push(b'\n');
                put(buffer).map(|()| buffer.clear())
            });
        }
        writer.write(buffer, record);
        buffer.push(b'\n');
        if buffer.len() >= WRITE_BYTES {
            self.write(buffer)?;
            buffer.clear();
        }
        Ok(())
    }

    /// All that `produce` puts out is written in one turn, and must be whole lines together.
    pub fn write_pieces(
        &self,
        produce: impl FnOnce(&mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut failure = self.failure.lock();
        if let Some(kind) = *failure {
            return Err(kind.into());
        }
        let mut put = |piece: &[u8]| self.put(piece);
        let written = match self.kind {
            Kind::OwnFile => self.in_turn(|| self.append(|| produce(&mut put))),
            Kind::Pipe | Kind::Socket => self.in_turn(|| produce(&mut put)),
            Kind::Terminal | Kind::Other => produce(&mut put),
        };
        written.inspect_err(|cause| *failure = Some(cause.kind()))
    }

    /// Subtasks may share a file or a pipe. This kind of lock is the process's, so it also parts those that inherited
    /// one descriptor. Not every file can be locked.
    fn in_turn(&self, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        fcntl_lock(&self.file, FlockOperation::LockExclusive).ok();
        let outcome = write();
        fcntl_lock(&self.file, FlockOperation::Unlock).ok();
        outcome
    }

    fn append(&self, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut file = &self.file;
        if file.metadata()?.len() != self.end.load(Relaxed) {
            repair(file, &self.name)?;
        }
        write()?;
        file.seek(SeekFrom::End(0)).map(|end| self.end.store(end, Relaxed))
    }

    /// Makes what was written outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        match self.kind {
            Kind::OwnFile => self.file.sync_data(),
            _ => Ok(()),
        }
    }

    /// The reader has gone, as `head` does.
    pub fn is_closed(&self) -> bool {
        let mut asked = [PollFd::new(&self.file, PollFlags::OUT)];
        self.is_pipe_or_socket()
            && poll(&mut asked, Some(&Timespec::default())).is_ok()
            && asked[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
    }
}

/// The memory that a socket's unread bytes take, which is at least their number, and 0 without any.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "no safe wrapper for SIOCOUTQ exists")]
fn unread_in_socket(socket: &File) -> Option<u64> {
    use rustix::ioctl::{Getter, Opcode, ioctl};

    const SIOCOUTQ: Opcode = libc::TIOCOUTQ as Opcode;
    // SAFETY: the kernel answers SIOCOUTQ on any socket with one `int`, or fails.
    let unread = unsafe { ioctl(socket, Getter::<SIOCOUTQ, std::ffi::c_int>::new()) };
    unread.ok()?.try_into().ok()
}

/// Other systems do not tell, so no line in a socket is ever settled.
#[cfg(not(target_os = "linux"))]
fn unread_in_socket(_socket: &File) -> Option<u64> {
    None
}

/// Gives the new capacity, or 0. Any user may ask for 1 MiB.
#[cfg(target_os = "linux")]
fn widen_pipe(pipe: &File) -> usize {
    rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20).unwrap_or(0)
}

#[cfg(not(target_os = "linux"))]
fn widen_pipe(_pipe: &File) -> usize {
    0
}

/// Waits for room, also where the parent process left the descriptor non-blocking, as Node.js can.
struct Blocking<'a>(&'a File);

impl Write for Blocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    poll(&mut [PollFd::new(self.0, PollFlags::OUT)], None)?;
                }
                written => return written,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
