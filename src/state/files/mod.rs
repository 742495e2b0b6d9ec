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
const USUAL_WHOLE_FILE: u64 = 4 << 20;
const LARGEST_WHOLE_FILE: u64 = 256 << 20;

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

/// A large file on its way to the store. Nobody sees it before it is finished.
#[derive(Debug)]
pub struct Upload {
    path: String,
    /// The backend's name for it.
    id: String,
    /// What the backend gave for each part.
    receipts: Vec<String>,
    bytes: u64,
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

    /// Stores a whole file durably, in the place of any other.
    async fn put(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<()>;

    /// A missing file is no error.
    async fn delete(&self, path: &str) -> anyhow::Result<()>;

    /// Gives the upload's id.
    async fn begin_upload(&self, path: &str) -> anyhow::Result<String>;

    /// Stores the part after those that `upload` notes, and gives its receipt. The same part may come again.
    async fn upload_part(&self, upload: &Upload, chunks: &[Bytes]) -> anyhow::Result<String>;

    async fn finish_upload(&self, upload: &Upload) -> anyhow::Result<()>;

    async fn abort_upload(&self, upload: &Upload) -> anyhow::Result<()>;
}

fn size_of_chunks(chunks: &[Bytes]) -> u64 {
    chunks.iter().map(|chunk| chunk.len() as u64).sum()
}

/// Files that are stored whole or not at all. Each request has a time limit, and fails with [`ErrorKind::Store`].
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
        self.request("write to", size_of_chunks(chunks), self.backend.create(path, chunks)).await
    }

    /// Stores a file in one request, in the place of any other.
    pub async fn put(&self, path: &str, chunks: &[Bytes]) -> Result<()> {
        self.request("write to", size_of_chunks(chunks), self.backend.put(path, chunks)).await
    }

    /// A missing file is no error.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.request("delete from", 0, self.backend.delete(path)).await
    }

    /// Begins a file that is stored in parts. It must be finished or aborted.
    pub async fn begin_upload(&self, path: &str) -> Result<Upload> {
        let id = self.request("write to", 0, self.backend.begin_upload(path)).await?;
        Ok(Upload { path: path.into(), id, receipts: Vec::new(), bytes: 0 })
    }

    /// S3 wants at least 5 MiB in each part but the last. After a failure, the same part may be given again.
    pub async fn upload_part(&self, upload: &mut Upload, chunks: &[Bytes]) -> Result<()> {
        let bytes = size_of_chunks(chunks);
        let receipt = self.request("write to", bytes, self.backend.upload_part(upload, chunks)).await?;
        upload.receipts.push(receipt);
        upload.bytes += bytes;
        Ok(())
    }

    /// Makes the parts one file.
    pub async fn finish_upload(&self, upload: &Upload) -> Result<()> {
        self.request("write to", upload.bytes / 16, self.backend.finish_upload(upload)).await
    }

    /// Removes the parts.
    pub async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        self.request("delete from", 0, self.backend.abort_upload(upload)).await
    }

    /// A whole file of unknown size, up to 256 MiB. None if there is no such file.
    pub async fn read_whole(&self, path: &str) -> Result<Option<Bytes>> {
        self.request("read", USUAL_WHOLE_FILE, self.backend.read(path, 0..LARGEST_WHOLE_FILE)).await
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
