//! Reads and writes files by the absolute locations that a table's metadata has.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_config::SdkConfig;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::sink::files::FileStore;
use crate::util::resolve_path;
use crate::{Error, ErrorKind, Result};

pub(super) struct Locations {
    /// None for a table in a folder.
    aws: Option<SdkConfig>,
    /// By their root, which ends in `/`.
    stores: Mutex<BTreeMap<String, Arc<FileStore>>>,
}

pub(super) struct Located {
    pub store: Arc<FileStore>,
    pub path: String,
}

/// What `sink.path` means to a reader in any other folder.
pub(super) fn absolute_location(path: &str) -> Result<String> {
    if path.contains("://") {
        return Ok(path.trim_end_matches('/').into());
    }
    let folder =
        resolve_path(path.as_ref()).map_err(|cause| Error::setting("sink.path", format_args!("{path:?}: {cause}")))?;
    let folder = folder.to_str().ok_or_else(|| Error::setting("sink.path", "must be UTF-8"))?;
    Ok(folder.trim_end_matches('/').into())
}

/// Writers spell the same place in several ways.
pub(super) fn normalized(location: &str) -> String {
    match location.split_once(':') {
        Some(("s3a" | "s3n", rest)) => format!("s3:{rest}"),
        Some(("file", rest)) => format!("/{}", rest.trim_start_matches('/')),
        _ => location.into(),
    }
}

/// A name that no other writer will choose.
pub(super) fn unique_name() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid().to_string()
}

impl Locations {
    pub fn new(aws: Option<SdkConfig>) -> Self {
        Self { aws, stores: Mutex::default() }
    }

    /// The store whose root is the folder `location`.
    pub fn store_at(&self, location: &str) -> Result<Arc<FileStore>> {
        let root = format!("{}/", normalized(location).trim_end_matches('/'));
        let mut stores = self.stores.lock();
        if let Some(store) = stores.get(&root) {
            return Ok(store.clone());
        }
        let store = match &self.aws {
            _ if root.starts_with('/') => FileStore::in_folder(&root),
            Some(aws) if root.starts_with("s3://") => FileStore::at_url(&root, aws)?,
            _ => {
                let problem = format!("the table has files in {location:?}, which is neither a folder nor on S3");
                return Err(Error::setting("sink", problem));
            }
        };
        Ok(stores.entry(root).or_insert(store.into()).clone())
    }

    pub fn locate(&self, location: &str) -> Result<Located> {
        let location = normalized(location);
        for (root, store) in self.stores.lock().iter() {
            if let Some(path) = location.strip_prefix(root) {
                return Ok(Located { store: store.clone(), path: path.into() });
            }
        }
        let (folder, name) = location.rsplit_once('/').unwrap_or_default();
        Ok(Located { store: self.store_at(folder)?, path: name.into() })
    }

    pub async fn read_if_present(&self, location: &str) -> Result<Option<Bytes>> {
        let Located { store, path } = self.locate(location)?;
        store.read_whole(&path).await
    }

    pub async fn read(&self, location: &str) -> Result<Bytes> {
        let missing = || Error::new(ErrorKind::Store, format_args!("the table's file {location:?} is missing"));
        self.read_if_present(location).await?.ok_or_else(missing)
    }

    pub async fn put(&self, location: &str, content: Bytes) -> Result<()> {
        let Located { store, path } = self.locate(location)?;
        store.put(&path, &[content]).await
    }

    pub async fn delete(&self, location: &str) -> Result<()> {
        let Located { store, path } = self.locate(location)?;
        store.delete(&path).await
    }

    /// For a file that no snapshot has. One that stays costs only space, and S3 Tables allows no delete at all.
    pub async fn discard(&self, location: &str) {
        if let Err(error) = self.delete(location).await {
            tracing::debug!("{error}");
        }
    }
}
