//! Log lines go to stderr through a queue and a thread of their own, so a stderr that nobody reads holds nothing up.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Once;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::terminal::write_above_bars;

const MOST_BYTES: usize = 1 << 20;
/// How long a flush waits for stderr to take the next line.
const TIME_LIMIT: Duration = Duration::from_secs(1);

struct Queue {
    lines: VecDeque<Vec<u8>>,
    /// Counts the line that is being written too.
    bytes: usize,
    dropped: u64,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, dropped: 0 });
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();
static WRITER: Once = Once::new();

/// Each write is one line. It is dropped, and counted, if the queue is full.
pub(crate) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        WRITER.call_once(|| drop(std::thread::spawn(write_lines)));
        let mut queue = QUEUE.lock();
        if queue.bytes >= MOST_BYTES {
            queue.dropped += 1;
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.into());
            QUEUED.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines() {
    loop {
        let mut queue = QUEUE.lock();
        QUEUED.wait_while(&mut queue, |queue| queue.lines.is_empty());
        let line = queue.lines.pop_front().unwrap_or_default();
        let dropped = if queue.lines.is_empty() { std::mem::take(&mut queue.dropped) } else { 0 };
        drop(queue);
        write_above_bars(&line).ok();
        if dropped > 0 {
            tracing::warn!("{dropped} log lines were dropped, since stderr did not take them");
        }
        QUEUE.lock().bytes -= line.len();
        WRITTEN.notify_all();
    }
}

/// Waits until the queue is empty, or stderr has stopped taking lines.
pub(crate) fn flush() {
    let mut queue = QUEUE.lock();
    while queue.bytes > 0 && !WRITTEN.wait_for(&mut queue, TIME_LIMIT).timed_out() {}
}

/// As [`flush`], however slowly stderr goes on.
pub(crate) fn flush_briefly() {
    WRITTEN.wait_while_for(&mut QUEUE.lock(), |queue| queue.bytes > 0, TIME_LIMIT / 4);
}
