//! Lines that lie in a pipe. They are lost if its reader crashes, so they are settled only once it has taken them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::Output;
use crate::fetcher::OpenShard;
use crate::rules::Mark;

/// A pipe tells nobody when it is read, so it is asked this often while it holds lines.
const LOOK_INTERVAL: Duration = Duration::from_millis(5);
/// How long a stop waits for the reader.
const LAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Written {
    shard: OpenShard,
    mark: Mark,
    /// The output's bytes, up to the end of these lines.
    end: u64,
}

#[derive(Debug)]
pub(super) struct Unread {
    output: Arc<Output>,
    queue: Mutex<VecDeque<Written>>,
    added: Arc<Notify>,
}

impl Unread {
    pub fn watch(output: Arc<Output>) -> Arc<Self> {
        let unread = Arc::new(Self { output, queue: Mutex::default(), added: Arc::default() });
        tokio::spawn(keep_settling(Arc::downgrade(&unread), unread.added.clone()));
        unread
    }

    /// Takes lines that were just written.
    pub fn add(&self, shard: &OpenShard, mark: Mark) {
        self.queue.lock().push_back(Written { shard: shard.clone(), mark, end: self.output.bytes_written() });
        if !self.settle_what_was_read() {
            self.added.notify_one();
        }
    }

    /// True if nothing is left.
    fn settle_what_was_read(&self) -> bool {
        let mut queue = self.queue.lock();
        let taken = self.output.bytes_taken();
        while let Some(written) = queue.pop_front_if(|written| written.end <= taken) {
            written.shard.settle_through(&written.mark);
        }
        queue.is_empty()
    }

    /// For a stop. A reader that is slow, but still there, gets the rest after the exit, so that must not come again.
    pub async fn settle_at_stop(&self) {
        let deadline = Instant::now() + LAST_WAIT;
        while !self.settle_what_was_read() && !self.output.is_closed() {
            if Instant::now() >= deadline {
                self.queue.lock().drain(..).for_each(|written| written.shard.settle_through(&written.mark));
            }
            sleep(LOOK_INTERVAL).await;
        }
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.added.notify_one();
    }
}

async fn keep_settling(unread: Weak<Unread>, added: Arc<Notify>) {
    while let Some(is_empty) = unread.upgrade().map(|unread| unread.settle_what_was_read()) {
        if is_empty {
            added.notified().await;
        }
        sleep(LOOK_INTERVAL).await;
    }
}
