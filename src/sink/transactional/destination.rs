//! The sink with what is known of its positions. The subtasks and the committer share it.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::api::TransactionalSink;
use super::book::{PositionBook, StreamEntry};
use super::definition::{claim_positions, definition_of};
use super::position::Era;
use crate::dmux::FailureKind;
use crate::fetcher::{DestinationPositions, DestinationView, FetcherHandle, replaced_by_reset};
use crate::record::StreamStart;
use crate::source::Listed;
use crate::state::{JobState, StateStore};
use crate::util::{Error, ErrorKind, Result, Watched};

pub(super) struct Destination<K> {
    pub sink: Arc<K>,
    /// It is locked for each call of the sink, so that no read is overtaken by our own commit.
    pub book: Mutex<PositionBook>,
    /// The digest of the job's filter and statement.
    pub definition: String,
    store: StateStore,
    fetcher: FetcherHandle,
    /// The book's count, for those who must not wait for its lock.
    restores: Watched<u64>,
}

impl<K: TransactionalSink> Destination<K> {
    pub fn new(sink: Arc<K>, store: StateStore, fetcher: FetcherHandle, filter: &[String]) -> Self {
        let definition = definition_of(filter, &sink.definition());
        Self { sink, definition, book: Mutex::default(), store, fetcher, restores: Watched::default() }
    }

    pub fn listings(&self) -> Vec<Arc<Listed>> {
        self.fetcher.streams.listings()
    }

    /// A failure that may heal has the kind `Store`.
    pub async fn read(&self, book: &mut PositionBook) -> Result<()> {
        if book.generation.is_none() {
            return Ok(());
        }
        let texts = self.sink.positions().await.map_err(|failure| {
            let kind = if failure.kind == FailureKind::Fatal { ErrorKind::Sink } else { ErrorKind::Store };
            Error::new(kind, format_args!("{failure}, while reading the sink's positions"))
        })?;
        let fresh = book.parse(texts)?;
        claim_positions(&self.store, &self.definition, &mut book.definitions, &Vec::from_iter(fresh.values())).await?;
        if let Some(shard) = book.take_read(fresh, &self.listings()) {
            tracing::warn!(
                stream = &*shard.stream,
                shard = &*shard.shard,
                "the destination's position of {shard} has gone back, as after a restore; the job goes back too"
            );
            self.restores.update(|restores| *restores = book.restores);
        }
        Ok(())
    }
}

#[async_trait]
impl<K: TransactionalSink> DestinationPositions for Destination<K> {
    async fn prepare(&self, state: &JobState, listings: &[Arc<Listed>], starts: &[StreamStart]) -> Result<()> {
        let mut book = self.book.lock().await;
        match book.generation {
            Some(known) if known == state.generation() => return Ok(()),
            Some(known) if known > state.generation() => return Err(replaced_by_reset()),
            _ => {}
        }
        let mut streams = BTreeMap::new();
        for (listed, start) in listings.iter().zip(starts) {
            let entry = StreamEntry {
                prefix: format!("{}/", listed.arn.as_deref().unwrap_or(&listed.stream)),
                era: Era::new(start, state.generation_of(&listed.stream)),
                baseline: self.store.get_or_create_baseline(state, start).await?,
            };
            streams.insert(listed.stream.clone(), entry);
        }
        book.begin_generation(state.generation(), streams);
        self.restores.update(|restores| *restores = book.restores);
        Ok(())
    }

    async fn apply_to(&self, state: &mut JobState) -> Result<DestinationView> {
        let mut book = self.book.lock().await;
        if book.generation != Some(state.generation()) {
            return Err(replaced_by_reset());
        }
        self.read(&mut book).await?;
        Ok(DestinationView { unended: book.apply_to(state), restores: book.restores })
    }

    async fn restored_after(&self, seen: u64) -> u64 {
        self.restores.until(|restores| (*restores > seen).then_some(*restores)).await
    }
}
