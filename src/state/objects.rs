//! Folders, S3 and memory, all through `object_store`.

use std::io;
use std::path::PathBuf;

use async_trait::async_trait;
use aws_config::SdkConfig;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use walkdir::WalkDir;

use super::bucket::Bucket;
use super::store::in_time;
use super::{StateStore, Storage};
use crate::credentials::Keyring;
use crate::model::{Error, Result};

impl StateStore {
    /// Opens `s3://bucket/prefix` with the region, credentials and endpoint of `aws`, or else a folder.
    pub fn open(location: &str, aws: &SdkConfig) -> Result<Self> {
        match location.split_once("://") {
            None => Self::folder(location),
            Some(("s3", place)) => {
                let Bucket { s3, prefix, keyring } = Bucket::open("state", place, aws)?;
                let store = Box::new(PrefixStore::new(s3, prefix));
                Ok(Objects { store, home: Home::S3(keyring) }.into_store(location))
            }
            Some((scheme, _)) => Err(Error::setting(
                "state",
                format_args!("{scheme}:// is not supported; use a folder or s3://bucket/prefix"),
            )),
        }
    }

    /// A folder, which is made at the first write.
    pub fn folder(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::setting("state", format_args!("{path:?} cannot be a state folder: {cause}"))
        };
        let folder = resolve(&path).map_err(|cause| unusable(&cause))?;
        if folder.is_file() {
            return Err(unusable(&"it is a file"));
        }
        let prefix = Path::from_absolute_path(&folder).map_err(|cause| unusable(&cause))?;
        let files = PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix);
        Ok(Objects { store: Box::new(files), home: Home::Folder(folder) }.into_store(&path.to_string_lossy()))
    }

    /// State that ends with the process. Clones share it.
    pub fn memory() -> Self {
        Objects { store: Box::new(InMemory::new()), home: Home::Memory }.into_store("memory")
    }
}

/// The canonical form of a path whose last parts may not exist yet.
fn resolve(path: &std::path::Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(cause), Some(parent), Some(name)) if cause.kind() == io::ErrorKind::NotFound => {
            Ok(resolve(parent)?.join(name))
        }
        (outcome, ..) => outcome,
    }
}

enum Home {
    Memory,
    Folder(PathBuf),
    S3(Keyring),
}

struct Objects {
    store: Box<dyn ObjectStore>,
    home: Home,
}

impl Objects {
    fn into_store(self, location: &str) -> StateStore {
        let lists_by_page = !matches!(self.home, Home::Folder(_));
        let mut store = StateStore::new(location, self);
        store.lists_by_page = lists_by_page;
        store
    }

    fn failed(&self, error: object_store::Error) -> anyhow::Error {
        match &self.home {
            Home::S3(keyring) => keyring.noting_refusal(error),
            Home::Memory | Home::Folder(_) => error.into(),
        }
    }
}

/// The files under `root/folder`. `object_store`'s own listing fails on a name that it could not have written, and on
/// a broken link, such as an editor's lock.
fn list_files(root: &std::path::Path, folder: &str) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in WalkDir::new(root.join(folder)).follow_links(true).min_depth(1) {
        let entry = match entry {
            Ok(entry) => entry,
            Err(cause) if cause.io_error().is_none_or(|cause| cause.kind() == io::ErrorKind::NotFound) => continue,
            Err(cause) => return Err(cause.into()),
        };
        let name = entry.path().strip_prefix(root).ok().and_then(std::path::Path::to_str);
        names.extend(name.filter(|_| entry.file_type().is_file()).map(str::to_owned));
    }
    Ok(names)
}

/// `object_store` writes a file as `NAME#1`, or the next free number, and neither lists nor removes what a kill leaves.
///
/// These go only with their object. Any earlier, a frozen writer could wake and publish another's file as its own.
async fn remove_unfinished_writes(folder: &std::path::Path, name: &str) {
    let mut attempt = 1;
    while tokio::fs::remove_file(folder.join(format!("{name}#{attempt}"))).await.is_ok() {
        attempt += 1;
    }
}

#[async_trait]
impl Storage for Objects {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        match self.store.put_opts(&name.into(), body.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            outcome => outcome.map(|_| true).map_err(|error| self.failed(error)),
        }
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        match self.store.get(&name.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            outcome => Ok(Some(outcome.map_err(|error| self.failed(error))?.bytes().await?.into())),
        }
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        if let Home::Folder(root) = &self.home {
            let root = root.clone();
            let folder = folder.to_owned();
            return Ok(tokio::task::spawn_blocking(move || list_files(&root, &folder)).await??);
        }
        let mut objects = self.store.list(Some(&folder.into())).map_err(|error| self.failed(error));
        let mut names = Vec::new();
        while let Some(object) = in_time(objects.try_next()).await? {
            names.push(object.location.into());
        }
        Ok(names)
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        if let Home::Folder(folder) = &self.home {
            remove_unfinished_writes(folder, name).await;
        }
        match self.store.delete(&name.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map_err(|error| self.failed(error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use object_store::throttle::{ThrottleConfig, ThrottledStore};

    use super::*;
    use crate::state::names::numbered;

    #[tokio::test(start_paused = true)]
    async fn a_listing_fails_only_if_one_of_its_pages_is_late() {
        for (seconds, expected) in [(10, Some(20)), (20, None)] {
            let slow = ThrottleConfig { wait_list_per_entry: Duration::from_secs(seconds), ..Default::default() };
            let objects = Objects { store: Box::new(ThrottledStore::new(InMemory::new(), slow)), home: Home::Memory };
            for number in 0..20 {
                objects.create(&numbered("probes", number), Vec::new()).await.unwrap();
            }
            let listed = objects.into_store("slow").list("probes").await;
            assert_eq!(listed.ok().map(|names| names.len()), expected);
        }
    }
}
