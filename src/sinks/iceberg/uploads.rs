//! Stores the data files of one commit, and removes them again if that certainly fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;

use super::data_file::DataFile;
use super::file_set::{ClosedFile, Output, Part};
use super::locations::{Located, Locations};
use crate::sink::files::Upload;
use crate::util::backoff;
use crate::{Error, ErrorKind, Result};

const FILES_AT_ONCE: usize = 8;
/// After so many, the records are read again and `status` shows the failure.
const RETRIES: usize = 4;

pub(super) struct Uploads {
    locations: Arc<Locations>,
    /// Of the files that have some parts in the store. The lock lets a retry borrow one.
    unfinished: BTreeMap<String, Mutex<Upload>>,
    /// They are all stored, unless a call has failed.
    pub files: Vec<DataFile>,
}

async fn with_retries<R, F: Future<Output = Result<R>>>(call: impl FnMut() -> F) -> Result<R> {
    let waits = backoff::waits_up_to(Duration::from_secs(2)).take(RETRIES);
    call.retry(waits).when(|error: &Error| error.kind() == ErrorKind::Store).await
}

impl Uploads {
    pub fn new(locations: Arc<Locations>) -> Self {
        Self { locations, unfinished: BTreeMap::new(), files: Vec::new() }
    }

    pub async fn store(&mut self, Output { parts, closed }: Output) -> Result<()> {
        for part in parts {
            self.store_part(part).await?;
        }
        let calls: Vec<_> = closed.iter().map(|closed| self.finish(closed)).collect();
        // None is cut short, so that no file appears after `remove_all`.
        let outcomes: Vec<_> = stream::iter(calls).buffered(FILES_AT_ONCE).collect().await;
        for (ClosedFile { file, .. }, outcome) in closed.into_iter().zip(&outcomes) {
            if outcome.is_ok() {
                self.unfinished.remove(&file.location);
            }
            self.files.push(file);
        }
        outcomes.into_iter().collect()
    }

    async fn store_part(&mut self, Part { location, chunks }: Part) -> Result<()> {
        let Located { store, path } = self.locations.locate(&location)?;
        if !self.unfinished.contains_key(&location) {
            self.unfinished.insert(location.clone(), with_retries(|| store.begin_upload(&path)).await?.into());
        }
        let upload = &self.unfinished[&location];
        with_retries(|| async { store.upload_part(&mut *upload.lock().await, &chunks).await }).await
    }

    async fn finish(&self, ClosedFile { file, rest }: &ClosedFile) -> Result<()> {
        let Located { store, path } = self.locations.locate(&file.location)?;
        let Some(upload) = self.unfinished.get(&file.location) else {
            return with_retries(|| store.put(&path, rest)).await;
        };
        with_retries(|| async { store.upload_part(&mut *upload.lock().await, rest).await }).await?;
        with_retries(|| async { store.finish_upload(&*upload.lock().await).await }).await
    }

    pub async fn remove_all(self) {
        for (location, upload) in self.unfinished {
            if let Ok(Located { store, .. }) = self.locations.locate(&location) {
                store.abort_upload(&upload.into_inner()).await.ok();
            }
        }
        let calls: Vec<_> = self.files.iter().map(|file| self.locations.discard(&file.location)).collect();
        stream::iter(calls).buffered(FILES_AT_ONCE).count().await;
    }
}
