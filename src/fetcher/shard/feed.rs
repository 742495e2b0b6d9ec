//! How pages leave a shard's task: through one queue for a keyed consumer, or through an inbox for each shard.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};

use crate::record::{Page, Record, Value};
use crate::util::Watched;

/// A shard reads on only while less than this waits in the feed. More would only fill memory and cool the caches.
const READ_AHEAD_BYTES: usize = 1 << 20;

/// What comes through a shard's inbox, in order. A session that is revoked or stopped just breaks off.
#[derive(Debug)]
pub(crate) enum ShardMessage {
    Open,
    Page {
        page: Arc<Page>,
        queued: Queued,
    },
    /// No page follows until all is settled.
    Flush,
    /// No page follows until memory is freed.
    MemoryFull,
    /// No page follows.
    End,
}

pub(crate) struct FetchedPage<T> {
    pub page: Arc<Page>,
    /// One for each record that is not dropped.
    pub values: Vec<Value<T>>,
    pub _queued: Queued,
}

impl<T> FetchedPage<T> {
    pub fn into_records(self) -> Vec<Record<T>> {
        let page = self.page;
        let mut records = Vec::with_capacity(self.values.len());
        let indexes = page.records.entries.iter().enumerate().filter(|(_, entry)| !entry.is_dropped);
        records.extend(indexes.zip(self.values).map(|((index, _), value)| Record { page: page.clone(), index, value }));
        records
    }
}

pub(crate) type FeedSender<T> = mpsc::UnboundedSender<FetchedPage<T>>;

pub(crate) struct Feed<T>(Mutex<Queue<T>>);

struct Queue<T> {
    receiver: mpsc::UnboundedReceiver<FetchedPage<T>>,
    /// Received, and kept here in case its reader's wait is cancelled.
    first: Option<FetchedPage<T>>,
}

impl<T> Feed<T> {
    pub fn new() -> (FeedSender<T>, Self) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (sender, Self(Mutex::new(Queue { receiver, first: None })))
    }

    /// The next records of a session that is not cancelled, once they have come and `ready` is done. It is safe to cancel.
    pub async fn next_when<F: Future<Output = ()>>(&self, ready: impl Fn() -> F) -> Vec<Record<T>> {
        let mut queue = self.0.lock().await;
        loop {
            if queue.first.is_none() {
                let Some(fetched) = queue.receiver.recv().await else { return std::future::pending().await };
                queue.first = Some(fetched);
            }
            ready().await;
            if let Some(fetched) = queue.first.take()
                && !fetched.page.session.is_cancelled()
            {
                return fetched.into_records();
            }
        }
    }
}

/// Counts the bytes of one shard's pages that wait in the feed.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReadAhead(Arc<Watched<usize>>);

impl ReadAhead {
    pub fn add(&self, bytes: usize) -> Queued {
        self.0.update_quietly(|queued| *queued += bytes);
        Queued { count: self.clone(), bytes }
    }

    pub fn is_full(&self) -> bool {
        self.0.read(|queued| *queued >= READ_AHEAD_BYTES)
    }

    pub async fn room(self) {
        self.0.until(|queued| (*queued < READ_AHEAD_BYTES).then_some(())).await;
    }
}

/// One page's bytes, counted until it is dropped.
#[derive(Debug)]
pub(crate) struct Queued {
    count: ReadAhead,
    bytes: usize,
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.count.0.update(|queued| *queued -= self.bytes);
    }
}
