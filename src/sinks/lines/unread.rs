//! Lines in a pipe or socket wait here until [`ReaderProgress`] says that they are processed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::output::Output;
use super::reader::ReaderProgress;
use crate::codec::lines::SYNC_LINE;
use crate::sink::{AckToken, ShardHandle};
use crate::util::Watched;

/// A pipe tells nobody when it is read, so it is asked this often while lines wait.
const LOOK_INTERVAL: Duration = Duration::from_millis(5);
/// Where nobody waits, the next line has so long to come before a sync line is written in its place.
const SYNC_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Written {
    shard: ShardHandle,
    token: AckToken,
    /// The output's bytes, up to the end of these lines.
    end: u64,
}

#[derive(Debug)]
struct Pending {
    marks: VecDeque<Written>,
    /// The output's bytes, up to the end of the last record's line.
    end: u64,
    /// From then on, a sync line need not wait for a further line to take its place.
    sync_at: Instant,
}

#[derive(Debug)]
pub(super) struct Unread {
    output: Arc<Output>,
    pending: Mutex<Pending>,
    progress: Watched<ReaderProgress>,
    waiters: AtomicUsize,
    added: Arc<Notify>,
}

/// Counts as a waiter until it is dropped.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Unread {
    /// None for an output that has no reader to wait for.
    pub fn watch(output: &Arc<Output>) -> Option<Arc<Self>> {
        if !output.is_pipe_or_socket() {
            return None;
        }
        let unread = Arc::new(Self {
            output: output.clone(),
            pending: Mutex::new(Pending { marks: VecDeque::new(), end: 0, sync_at: Instant::now() }),
            progress: Watched::default(),
            waiters: AtomicUsize::new(0),
            added: Arc::default(),
        });
        tokio::spawn(keep_looking(Arc::downgrade(&unread), unread.added.clone()));
        Some(unread)
    }

    /// Takes lines that were just written, and the token that they settle if they are a shard's.
    pub fn add(&self, settles: Option<(&ShardHandle, AckToken)>) {
        let mut pending = self.pending.lock();
        let end = self.output.bytes_written();
        pending.end = end;
        pending.sync_at = Instant::now() + SYNC_DELAY;
        if let Some((shard, token)) = settles {
            pending.marks.push_back(Written { shard: shard.clone(), token, end });
        }
        self.added.notify_one();
    }

    /// Something waits for the lines so far, such as the children of a shard that has ended.
    pub fn hurry(&self) {
        self.pending.lock().sync_at = Instant::now();
    }

    /// Waits until all lines that were added are processed. False if the reader has gone first.
    pub async fn processed(&self) -> bool {
        let end = self.pending.lock().end;
        self.waiters.fetch_add(1, SeqCst);
        let _waiting = Waiting(&self.waiters);
        self.added.notify_one();
        let outcome = |progress: &mut ReaderProgress| match progress.is_reader_gone {
            _ if progress.processed >= end => Some(true),
            true => Some(false),
            false => None,
        };
        self.progress.until(outcome).await
    }

    pub fn bytes_taken(&self) -> u64 {
        self.progress.read(|progress| progress.taken)
    }

    /// False once there is nothing to look for.
    async fn look(&self) -> bool {
        // Asked first, so that a reader's last read is seen before its exit.
        let is_reader_gone = self.output.is_closed();
        let look = self.output.look();
        let needs_sync = {
            let mut pending = self.pending.lock();
            let (processed, awaits_one_read) = self.progress.update(|progress| {
                if let Some(look) = look {
                    progress.observe(look);
                }
                while let Some(written) = pending.marks.pop_front_if(|written| written.end <= progress.processed) {
                    written.shard.ack_through(&written.token);
                }
                progress.is_reader_gone = is_reader_gone;
                (progress.processed, progress.awaits_one_read(pending.end))
            });
            if is_reader_gone || processed >= pending.end {
                return false;
            }
            let is_due = self.waiters.load(SeqCst) > 0 || Instant::now() >= pending.sync_at;
            is_due && awaits_one_read && look.is_some_and(|look| look.taken == self.output.bytes_begun())
        };
        if needs_sync {
            let output = self.output.clone();
            // A failure stays with the output, and ends the run at its next line.
            tokio::task::spawn_blocking(move || output.write(SYNC_LINE.as_bytes())).await.ok();
        }
        true
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.added.notify_one();
    }
}

async fn keep_looking(unread: Weak<Unread>, added: Arc<Notify>) {
    while let Some(unread) = unread.upgrade() {
        let has_work = unread.look().await;
        drop(unread);
        if !has_work {
            added.notified().await;
        }
        sleep(LOOK_INTERVAL).await;
    }
}
