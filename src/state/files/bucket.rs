//! A prefix of an S3 bucket. A file is one conditional PUT, so it is whole or absent.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};

use super::{Entries, FileBackend, PageStart, StoredFile, Upload};
use crate::state::Bucket;

fn key(bucket: &Bucket, path: &str) -> String {
    if bucket.prefix.as_ref().is_empty() { path.into() } else { format!("{}/{path}", bucket.prefix) }
}

/// `Path::from` would escape the escapes in a partition's name once more.
fn location(bucket: &Bucket, path: &str) -> anyhow::Result<Path> {
    Ok(Path::parse(key(bucket, path))?)
}

#[async_trait]
impl FileBackend for Bucket {
    async fn create(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<bool> {
        let payload = chunks.iter().cloned().collect();
        match self.s3.put_opts(&location(self, path)?, payload, PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            outcome => outcome.map(|_| true).map_err(|error| self.credentials.noting_refusal(error)),
        }
    }

    async fn read(&self, path: &str, range: Range<u64>) -> anyhow::Result<Option<Bytes>> {
        match self.s3.get_range(&location(self, path)?, range).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            outcome => outcome.map(Some).map_err(|error| self.credentials.noting_refusal(error)),
        }
    }

    async fn list(&self, prefix: &str, start: PageStart) -> anyhow::Result<Entries> {
        let root_length = key(self, "").len();
        let relative = |location: &Path| location.as_ref().get(root_length..).map(str::to_owned);
        let mut options = PaginatedListOptions { delimiter: Some("/".into()), ..PaginatedListOptions::default() };
        match start {
            PageStart::First => {}
            PageStart::Token(token) => options.page_token = Some(token),
            PageStart::After(path) => options.offset = Some(key(self, &path)),
        }
        let page = self.s3.list_paginated(Some(&key(self, prefix)), options).await;
        let page = page.map_err(|error| self.credentials.noting_refusal(error))?;
        let files = page.result.objects.iter().filter_map(|object| {
            let modified = object.last_modified.timestamp_millis();
            Some(StoredFile { path: relative(&object.location)?, size: object.size, modified })
        });
        Ok(Entries {
            files: files.collect(),
            folders: page.result.common_prefixes.iter().filter_map(relative).map(|folder| folder + "/").collect(),
            next_page: page.page_token,
        })
    }

    async fn put(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<()> {
        let outcome = self.s3.put(&location(self, path)?, chunks.iter().cloned().collect()).await;
        outcome.map(drop).map_err(|error| self.credentials.noting_refusal(error))
    }

    async fn delete(&self, path: &str) -> anyhow::Result<()> {
        match self.s3.delete(&location(self, path)?).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map_err(|error| self.credentials.noting_refusal(error)),
        }
    }

    async fn begin_upload(&self, path: &str) -> anyhow::Result<String> {
        self.s3.create_multipart(&location(self, path)?).await.map_err(|error| self.credentials.noting_refusal(error))
    }

    async fn upload_part(&self, upload: &Upload, chunks: &[Bytes]) -> anyhow::Result<String> {
        let payload = chunks.iter().cloned().collect();
        let part = self.s3.put_part(&location(self, &upload.path)?, &upload.id, upload.receipts.len(), payload).await;
        Ok(part.map_err(|error| self.credentials.noting_refusal(error))?.content_id)
    }

    async fn finish_upload(&self, upload: &Upload) -> anyhow::Result<()> {
        let parts = upload.receipts.iter().map(|receipt| PartId { content_id: receipt.clone() }).collect();
        let outcome = self.s3.complete_multipart(&location(self, &upload.path)?, &upload.id, parts).await;
        outcome.map(drop).map_err(|error| self.credentials.noting_refusal(error))
    }

    async fn abort_upload(&self, upload: &Upload) -> anyhow::Result<()> {
        Ok(self.s3.abort_multipart(&location(self, &upload.path)?, &upload.id).await?)
    }
}
