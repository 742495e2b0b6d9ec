//! Folders, S3 and memory, all through `object_store`.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use aws_config::SdkConfig;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode};
use walkdir::WalkDir;

use super::bucket::Bucket;
use super::series::ListPage;
use super::store::{ObjectStart, PartialReads, in_time};
use super::{StateStore, Storage};
use crate::source::credentials::CredentialsCache;
use crate::util::{Error, Result, resolve_path};

/// As many names as S3 gives in one answer.
const PAGE_NAMES: usize = 1000;

impl StateStore {
    /// Opens `s3://bucket/prefix` with the region, credentials and endpoint of `aws`, or else a folder.
    pub fn open(location: &str, aws: &SdkConfig) -> Result<Self> {
        match location.split_once("://") {
            None => Self::folder(location),
            Some(("s3", place)) => {
                let Bucket { s3, prefix, credentials } = Bucket::open("state", place, aws)?;
                let store = Arc::new(PrefixStore::new(s3, prefix));
                Ok(Objects { store, home: Home::S3(credentials) }.into_store(location))
            }
            Some((scheme, _)) => Err(Error::setting(
                "state",
                format_args!("{scheme}:// is not supported; use a folder or s3://bucket/prefix"),
            )),
        }
    }

    /// A folder. If it is absent it is made at the first write, for this user alone.
    pub fn folder(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::setting("state", format_args!("{path:?} cannot be a state folder: {cause}"))
        };
        let folder = resolve_path(&path).map_err(|cause| unusable(&cause))?;
        if folder.is_file() {
            return Err(unusable(&"it is a file"));
        }
        let prefix = Path::from_absolute_path(&folder).map_err(|cause| unusable(&cause))?;
        let files = PrefixStore::new(LocalFileSystem::new().with_fsync(true), prefix);
        Ok(Objects { store: Arc::new(files), home: Home::Folder(folder) }.into_store(&path.to_string_lossy()))
    }

    /// State that ends with the process. Clones share it.
    pub fn memory() -> Self {
        Objects { store: Arc::new(InMemory::new()), home: Home::Memory }.into_store("memory")
    }
}

#[derive(Clone)]
enum Home {
    Memory,
    Folder(PathBuf),
    S3(CredentialsCache),
}

#[derive(Clone)]
struct Objects {
    store: Arc<dyn ObjectStore>,
    home: Home,
}

impl Objects {
    fn into_store(self, location: &str) -> StateStore {
        StateStore::with_partial_reads(location, self)
    }

    fn failed(&self, error: object_store::Error) -> anyhow::Error {
        match &self.home {
            Home::S3(credentials) => credentials.noting_refusal(error),
            Home::Memory | Home::Folder(_) => error.into(),
        }
    }
}

/// The files under `root/folder`. `object_store`'s own listing fails on a name that it could not have written, and on
/// a broken link, such as an editor's lock.
fn list_files(root: &std::path::Path, folder: &str, found: &AtomicUsize) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in WalkDir::new(root.join(folder)).follow_links(true).min_depth(1) {
        let entry = match entry {
            Ok(entry) => entry,
            Err(cause) if cause.io_error().is_none_or(|cause| cause.kind() == io::ErrorKind::NotFound) => continue,
            Err(cause) => return Err(cause.into()),
        };
        let name = entry.path().strip_prefix(root).ok().and_then(std::path::Path::to_str);
        if entry.file_type().is_file() {
            names.extend(name.map(str::to_owned));
        }
        found.fetch_add(1, Relaxed);
    }
    Ok(names)
}

/// It takes as long as it needs, provided that it keeps finding files.
async fn list_folder(root: PathBuf, folder: String) -> anyhow::Result<Vec<String>> {
    let found = Arc::new(AtomicUsize::new(0));
    let counter = found.clone();
    let mut listing = tokio::task::spawn_blocking(move || list_files(&root, &folder, &counter));
    loop {
        let found_before = found.load(Relaxed);
        match in_time(async { Ok((&mut listing).await) }).await {
            Ok(names) => return Ok(names??),
            Err(timeout) if found.load(Relaxed) == found_before => return Err(timeout),
            Err(_) => {}
        }
    }
}

/// Parked records and their keys lie in the state. A folder that exists keeps the access that its owner gave it.
async fn create_private_folder(folder: &std::path::Path) -> io::Result<()> {
    if tokio::fs::try_exists(folder).await? {
        return Ok(());
    }
    if let Some(parent) = folder.parent() {
        tokio::fs::create_dir_all(parent).await?;
    }
    let mut builder = tokio::fs::DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    // Another subtask may be making it too, which a recursive builder accepts.
    builder.recursive(true).create(folder).await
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
        if let Home::Folder(folder) = &self.home {
            create_private_folder(folder).await?;
        }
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
        let mut names = Vec::<String>::new();
        loop {
            let page = self.list_after(folder, names.last().map_or("", String::as_str)).await?;
            names.extend(page.entries);
            if page.is_last {
                return Ok(names);
            }
        }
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

#[async_trait]
impl PartialReads for Objects {
    async fn list_after(&self, folder: &str, after: &str) -> anyhow::Result<ListPage<String>> {
        if let Home::Folder(root) = &self.home {
            // A file system lists in no order, so it is one page.
            return Ok(ListPage { entries: list_folder(root.clone(), folder.into()).await?, is_last: true });
        }
        let objects = match after {
            "" => self.store.list(Some(&folder.into())),
            _ => self.store.list_with_offset(Some(&folder.into()), &Path::parse(after)?),
        };
        let mut objects = objects.map_err(|error| self.failed(error));
        let mut entries = Vec::new();
        while entries.len() < PAGE_NAMES
            && let Some(object) = in_time(objects.try_next()).await?
        {
            // Not every store that is compatible with S3 starts where it is asked to.
            if object.location.as_ref() > after {
                entries.push(object.location.into());
            }
        }
        Ok(ListPage { is_last: entries.len() < PAGE_NAMES, entries })
    }

    async fn read_start(&self, name: &str, limit: usize) -> anyhow::Result<Option<ObjectStart>> {
        let options = GetOptions { range: Some((0..limit as u64).into()), ..GetOptions::default() };
        let object = match self.store.get_opts(&name.into(), options).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            Err(error) => return Err(self.failed(error)),
            Ok(object) => object,
        };
        let size = object.meta.size.try_into()?;
        Ok(Some(ObjectStart { bytes: object.bytes().await?.into(), size }))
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
            let objects = Objects { store: Arc::new(ThrottledStore::new(InMemory::new(), slow)), home: Home::Memory };
            for number in 0..20 {
                objects.create(&numbered("probes", number), Vec::new()).await.unwrap();
            }
            let listed = objects.into_store("slow").list("probes").await;
            assert_eq!(listed.ok().map(|names| names.len()), expected);
        }
    }
}
