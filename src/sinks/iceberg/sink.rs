//! The table as a transactional sink that stages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use super::append::Append;
use super::file_set::{FileSet, Limits, Output};
use super::layout::Layout;
use super::table::Table;
use super::uploads::Uploads;
use crate::sink::{Commit, Failure, Slice, Staged, Transaction, TransactionalOptions, TransactionalSink};
use crate::sinks::encoders::encoders;
use crate::{Error, ErrorKind};

const STAGED_AT_ONCE: usize = 4 << 20;
/// What the manifest says of each file waits in memory for the commit.
const MOST_FILES_IN_A_COMMIT: usize = 2000;

pub(super) struct IcebergSink {
    table: Table,
    limits: Limits,
    commit_interval: Duration,
    /// None while nothing is staged.
    batch: Mutex<Option<Batch>>,
}

/// The files of the next commit.
struct Batch {
    layout: Arc<Layout>,
    /// An encoder's thread borrows it.
    open: Arc<parking_lot::Mutex<FileSet>>,
    uploads: Uploads,
    may_be_committed: bool,
}

fn failure(error: Error) -> Failure {
    if error.kind() == ErrorKind::Store { Failure::outage(error) } else { Failure::fatal(error) }
}

impl Batch {
    async fn encode_and_store(
        &mut self,
        encode: impl FnOnce(&mut FileSet) -> parquet::errors::Result<Output> + Send + 'static,
    ) -> Result<(), Failure> {
        let open = self.open.clone();
        let encoded = encoders().spawn_blocking(move || encode(&mut open.lock())).await.map_err(Failure::fatal)?;
        self.uploads.store(encoded.map_err(Failure::fatal)?).await.map_err(failure)
    }
}

impl IcebergSink {
    pub fn new(table: Table, limits: Limits, commit_interval: Duration) -> Self {
        Self { table, limits, commit_interval, batch: Mutex::default() }
    }

    fn new_batch(&self) -> Batch {
        let layout = self.table.layout();
        Batch {
            open: Arc::new(FileSet::new(layout.clone(), self.limits).into()),
            layout,
            uploads: Uploads::new(self.table.locations.clone()),
            may_be_committed: false,
        }
    }
}

impl TransactionalSink for IcebergSink {
    fn options(&self) -> TransactionalOptions {
        TransactionalOptions {
            commit_interval: self.commit_interval,
            max_bytes: STAGED_AT_ONCE,
            stages: true,
            ..TransactionalOptions::default()
        }
    }

    async fn positions(&self) -> Result<BTreeMap<String, String>, Failure> {
        let metadata = self.table.open().await.map_err(failure)?;
        self.table.positions(&metadata).await.map_err(failure)
    }

    async fn stage(&self, slices: Vec<Slice>) -> Result<Staged, Failure> {
        let mut batch = self.batch.lock().await;
        let batch = batch.get_or_insert_with(|| self.new_batch());
        batch.encode_and_store(move |open| open.add(slices.iter().flat_map(Slice::records))).await?;
        Ok(if batch.uploads.files.len() >= MOST_FILES_IN_A_COMMIT { Staged::Full } else { Staged::HasRoom })
    }

    async fn prepare(&self) -> Result<(), Failure> {
        self.batch.lock().await.get_or_insert_with(|| self.new_batch()).encode_and_store(FileSet::close_all).await
    }

    async fn commit(&self, transaction: &Transaction) -> Result<Commit, Failure> {
        let mut staged = self.batch.lock().await;
        let batch = staged.as_mut().ok_or_else(|| Failure::fatal("a commit that was not prepared"))?;
        let mut append = Append::new(&self.table, &batch.layout, &batch.uploads.files).map_err(failure)?;
        let outcome = append.commit(transaction).await;
        batch.may_be_committed |= append.may_have_landed;
        if matches!(outcome, Ok(Commit::Done)) {
            *staged = None;
        }
        outcome.map_err(failure)
    }

    async fn discard(&self) {
        if let Some(batch) = self.batch.lock().await.take()
            && !batch.may_be_committed
        {
            batch.uploads.remove_all().await;
        }
    }
}
