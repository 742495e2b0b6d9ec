//! A sink's files, in a folder or on S3. Paths are relative to `sink.path`, and a folder's path ends in `/`.

mod bucket;
mod folder;
mod storage;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::state::{Bucket, Found, ListPage, Storage, create_and_verify, list_ends_of_series};
use crate::util::{Error, ErrorKind, Result, chain};

pub use super::series::Naming;

/// Holds what is no data, such as files that are not whole yet.
pub const OWN_FOLDER: &str = "_shardmux/";
/// The most requests that run at once. Each takes a connection or a file handle.
pub const PARALLEL_REQUESTS: usize = 32;
const TIME_LIMIT: Duration = Duration::from_secs(15);
const SLOWEST_BYTES_A_SECOND: u64 = 256 << 10;

/// One file of a listing.
#[derive(Clone, Debug)]
pub struct StoredFile {
    /// Relative to the store.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// In epoch milliseconds, by the store's clock.
    pub modified: i64,
}

impl AsRef<str> for StoredFile {
    fn as_ref(&self) -> &str {
        &self.path
    }
}

/// What a listing has found.
#[derive(Debug, Default)]
pub struct Entries {
    /// The files at the listed level.
    pub files: Vec<StoredFile>,
    /// The paths of the folders at that level.
    pub folders: Vec<String>,
    /// Set if this is only one page of a listing, and another follows.
    next_page: Option<String>,
}

/// Where a page of a listing starts.
enum PageStart {
    First,
    /// An earlier page's `next_page`.
    Token(String),
    /// After this path. A backend that gives all in one page may ignore it.
    After(String),
}

/// Listings and reads must show every file whose creation has returned. A call that fails may have taken effect.
#[async_trait]
trait FileBackend: Send + Sync {
    /// Stores a whole file durably. Gives false, and changes nothing, if the path is taken.
    async fn create(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<bool>;

    /// None if there is no such file. `range` may reach past its end.
    async fn read(&self, path: &str, range: Range<u64>) -> anyhow::Result<Option<Bytes>>;

    /// The files and folders whose path begins with `prefix`, and has no further level.
    async fn list(&self, prefix: &str, start: PageStart) -> anyhow::Result<Entries>;
}

/// Files that are created once, whole or not at all. Each request has a time limit, and fails with [`ErrorKind::Store`].
pub struct FileStore {
    /// The path or URL, as messages show it.
    pub name: String,
    backend: Box<dyn FileBackend>,
    requests: Semaphore,
    /// Doubles when a large request times out, since a slow link would otherwise fail every retry too.
    slowness: AtomicU64,
}

impl FileStore {
    fn new(name: &str, backend: impl FileBackend + 'static) -> Self {
        let name = name.trim_end_matches('/').escape_debug().to_string();
        Self {
            name,
            backend: Box::new(backend),
            requests: Semaphore::new(PARALLEL_REQUESTS),
            slowness: AtomicU64::new(1),
        }
    }

    /// A local folder, which is created with its first file.
    pub fn in_folder(path: &str) -> Self {
        Self::new(path, folder::Folder::new(path.into()))
    }

    /// The prefix of a bucket, as `s3://bucket/prefix`.
    pub fn at_url(url: &str, aws: &SdkConfig) -> Result<Self> {
        let unsupported = || Error::setting("sink.path", "must be a folder or s3://bucket/prefix");
        let place = url.strip_prefix("s3://").ok_or_else(unsupported)?;
        Ok(Self::new(url, Bucket::open("sink.path", place, aws)?))
    }

    /// Storage of your own, for tests. It reads whole files to learn their size.
    pub fn on_storage(name: &str, storage: impl Storage) -> Self {
        Self::new(name, storage::OnStorage(storage))
    }

    async fn request<T>(&self, verb: &str, bytes: u64, call: impl Future<Output = anyhow::Result<T>>) -> Result<T> {
        let _turn = self.requests.acquire().await;
        let slowness = self.slowness.load(Relaxed);
        let time_limit = TIME_LIMIT + Duration::from_secs(bytes * slowness / SLOWEST_BYTES_A_SECOND);
        let outcome = timeout(time_limit, call).await.unwrap_or_else(|_| {
            if time_limit > TIME_LIMIT {
                self.slowness.store((2 * slowness).min(PARALLEL_REQUESTS as u64), Relaxed);
            }
            Err(anyhow::anyhow!("no answer in {time_limit:?}"))
        });
        outcome.map_err(|cause| {
            Error::new(ErrorKind::Store, format_args!("cannot {verb} {}: {}", self.name, chain(cause.as_ref())))
        })
    }

    /// Makes sure that a file is at `path`, and stores `chunks` there if none is. False if one was there already.
    ///
    /// A file can be large, so it is not compared. A caller that cares whose it is looks at its end.
    pub async fn create(&self, path: &str, chunks: &[Bytes]) -> Result<bool> {
        let find = || async {
            let is_there = self.list(path).await?.files.iter().any(|file| file.path == path);
            Ok(if is_there { Found::Other } else { Found::Nothing })
        };
        create_and_verify(&format!("{}/{path}", self.name), || self.try_create(path, chunks), find).await
    }

    /// One request, and the store's own answer to it.
    async fn try_create(&self, path: &str, chunks: &[Bytes]) -> Result<bool> {
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.request("write to", bytes, self.backend.create(path, chunks)).await
    }

    /// None if there is no such file. `range` may reach past its end.
    pub async fn read(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.request("read", range.end - range.start, self.backend.read(path, range)).await
    }

    /// What begins with `prefix` and has no further level. Each page has its own time limit.
    pub async fn list(&self, prefix: &str) -> Result<Entries> {
        let mut entries = self.request("list", 0, self.backend.list(prefix, PageStart::First)).await?;
        while let Some(token) = entries.next_page.take() {
            let page = self.request("list", 0, self.backend.list(prefix, PageStart::Token(token))).await?;
            entries.files.extend(page.files);
            entries.folders.extend(page.folders);
            entries.next_page = page.next_page;
        }
        Ok(entries)
    }

    /// The files that begin with `prefix`, but for the middle of long series.
    pub async fn list_ends(&self, prefix: &str, naming: Naming) -> Result<Vec<StoredFile>> {
        let list_after = |after: String| async move {
            let start = if after.is_empty() { PageStart::First } else { PageStart::After(after.clone()) };
            let mut page = self.request("list", 0, self.backend.list(prefix, start)).await?;
            // A page may be empty although more follow, as over many delete markers.
            page.files.retain(|file| file.path > after);
            while let Some(token) = page.next_page.take_if(|_| page.files.is_empty()) {
                page = self.request("list", 0, self.backend.list(prefix, PageStart::Token(token))).await?;
                page.files.retain(|file| file.path > after);
            }
            Ok(ListPage { is_last: page.next_page.is_none(), entries: page.files })
        };
        list_ends_of_series(naming, list_after).await
    }

    /// Proves that files can be written, listed and read, and are not overwritten. It needs no right to delete.
    pub async fn probe(&self) -> Result<()> {
        let path = format!("{OWN_FOLDER}_probe");
        let content = [Bytes::from_static(b"\n")];
        self.create(&path, &content).await?;
        let problem = if self.try_create(&path, &content).await? {
            "ignores If-None-Match, so a record could be stored twice"
        } else if self.list(&path).await?.files.is_empty() || self.read(&path, 0..1).await?.is_none() {
            "does not show what was just written"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Sink, format_args!("{} {problem}; use S3 or a folder", self.name)))
    }
}

/// The folder of `path`, and the rest of it.
fn split_path(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}
