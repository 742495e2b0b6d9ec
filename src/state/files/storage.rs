//! Files on any [`Storage`], so that the chaos test can fail each request.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use super::{Entries, FileBackend, PageStart, StoredFile, Upload, split_path};
use crate::state::Storage;

pub(super) struct OnStorage<S>(pub S);

#[async_trait]
impl<S: Storage> FileBackend for OnStorage<S> {
    async fn create(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<bool> {
        self.0.create(path, chunks.concat()).await
    }

    async fn read(&self, path: &str, range: Range<u64>) -> anyhow::Result<Option<Bytes>> {
        let within = |whole: Vec<u8>| whole.into_iter().take(range.end as usize).skip(range.start as usize).collect();
        Ok(self.0.read(path).await?.map(within))
    }

    async fn list(&self, prefix: &str, _start: PageStart) -> anyhow::Result<Entries> {
        let mut paths = self.0.list(split_path(prefix).0).await?;
        paths.retain(|path| path.starts_with(prefix));
        paths.sort();
        let mut entries = Entries::default();
        for path in paths {
            match path[prefix.len()..].find('/') {
                Some(slash) => entries.folders.push(path[..=prefix.len() + slash].into()),
                None => {
                    let size = self.0.read(&path).await?.unwrap_or_default().len() as u64;
                    entries.files.push(StoredFile { path, size, modified: i64::MAX });
                }
            }
        }
        entries.folders.dedup();
        Ok(entries)
    }

    async fn put(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<()> {
        self.0.delete(path).await?;
        self.create(path, chunks).await.map(drop)
    }

    async fn delete(&self, path: &str) -> anyhow::Result<()> {
        self.0.delete(path).await
    }

    async fn begin_upload(&self, path: &str) -> anyhow::Result<String> {
        Ok(format!("{path}.part"))
    }

    async fn upload_part(&self, upload: &Upload, chunks: &[Bytes]) -> anyhow::Result<String> {
        let part = format!("{}{}", upload.id, upload.receipts.len());
        self.put(&part, chunks).await?;
        Ok(part)
    }

    async fn finish_upload(&self, upload: &Upload) -> anyhow::Result<()> {
        let mut chunks = Vec::new();
        for part in &upload.receipts {
            chunks.push(self.0.read(part).await?.ok_or_else(|| anyhow::anyhow!("{part} is gone"))?.into());
        }
        self.put(&upload.path, &chunks).await?;
        self.abort_upload(upload).await
    }

    async fn abort_upload(&self, upload: &Upload) -> anyhow::Result<()> {
        for part in &upload.receipts {
            self.0.delete(part).await?;
        }
        Ok(())
    }
}
