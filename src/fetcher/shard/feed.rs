//! The one queue from all shard tasks of a process to its consumer.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};

use crate::record::{Page, Record, ShardSession, Value};
use crate::util::Watched;

/// A shard reads on only while less than this waits in the feed. More would only fill memory and cool the caches.
const READ_AHEAD_BYTES: usize = 1 << 20;

/// What a shard's session brings, in order. A session that is revoked or stopped just breaks off.
pub(crate) enum ShardNews<T> {
    Opened(Arc<ShardSession>),
    Page(FetchedPage<T>),
    /// No page follows.
    Ended(Arc<ShardSession>),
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

pub(crate) type FeedSender<T> = mpsc::UnboundedSender<ShardNews<T>>;

pub(crate) struct Feed<T>(Mutex<mpsc::UnboundedReceiver<ShardNews<T>>>);

impl<T> Feed<T> {
    pub fn new() -> (FeedSender<T>, Self) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (sender, Self(Mutex::new(receiver)))
    }

    /// The next news of a session that is not cancelled. It is safe to cancel.
    pub async fn next(&self) -> ShardNews<T> {
        let mut receiver = self.0.lock().await;
        while let Some(news) = receiver.recv().await {
            let session = match &news {
                ShardNews::Opened(session) | ShardNews::Ended(session) => session,
                ShardNews::Page(fetched) => &fetched.page.session,
            };
            if !session.is_cancelled() {
                return news;
            }
        }
        std::future::pending().await
    }

    pub async fn next_records(&self) -> Vec<Record<T>> {
        loop {
            if let ShardNews::Page(fetched) = self.next().await {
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
