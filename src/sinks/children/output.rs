//! What a child prints. It is always read, so that a child never waits for our stderr.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::time::timeout;

use crate::util::text::printable;

/// A longer line comes in pieces.
const LONGEST_LINE: usize = 64 << 10;
/// Some programs end no line of their log.
const LINE_TIMEOUT: Duration = Duration::from_millis(500);

pub(in crate::sinks) struct Lines<R> {
    pipe: BufReader<R>,
    partial: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(pipe: R) -> Self {
        Self { pipe: BufReader::new(pipe), partial: Vec::new() }
    }

    /// None at the end. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let room = LONGEST_LINE.saturating_sub(self.partial.len());
        (&mut self.pipe).take(room as u64).read_until(b'\n', &mut self.partial).await.ok();
        Some(std::mem::take(&mut self.partial)).filter(|line| !line.is_empty())
    }

    pub async fn log_all(mut self, child: String) {
        while self.pipe.fill_buf().await.is_ok_and(|waiting| !waiting.is_empty()) {
            let line =
                timeout(LINE_TIMEOUT, self.next()).await.unwrap_or_else(|_| Some(std::mem::take(&mut self.partial)));
            log_line(&child, &line.unwrap_or_default());
        }
    }
}

pub(in crate::sinks) fn log_line(child: &str, line: &[u8]) {
    let line = line.trim_ascii_end();
    if !line.is_empty() {
        tracing::info!(child, "{}", printable(&String::from_utf8_lossy(line).replace('\t', " ")));
    }
}
