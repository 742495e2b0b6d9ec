//! A local folder. A file is written aside and synced, and then linked into place, which fails if the name is taken.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::task::spawn_blocking;

use super::{Entries, FileBackend, OWN_FOLDER, PageStart, StoredFile, split_path};

/// DuckDB reads whatever a pattern matches, hidden or not. A name without a dot escapes every pattern with an extension.
const UNFINISHED_PREFIX: &str = "_unfinished-";
/// An unfinished file that is older was left by a kill. If its writer was only frozen, that writes it again.
const ABANDONED_AFTER: Duration = Duration::from_mins(10);

pub(super) struct Folder(Arc<Path>);

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        remove_abandoned(&root.join(OWN_FOLDER)).ok();
        Self(root.into())
    }
}

fn remove_abandoned(own_folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(own_folder)? {
        let entry = entry?;
        let is_old = entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > ABANDONED_AFTER);
        if is_old && entry.file_name().to_string_lossy().starts_with(UNFINISHED_PREFIX) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Makes the entries of `folder`, and the way to it, outlast a power cut.
fn sync_folders(root: &Path, folder: &str) -> io::Result<()> {
    Path::new(folder).ancestors().try_for_each(|level| File::open(root.join(level))?.sync_all())
}

fn create(root: &Path, path: &str, chunks: &[Bytes]) -> io::Result<bool> {
    let aside = root.join(OWN_FOLDER);
    fs::create_dir_all(&aside)?;
    let open = |path: &Path| File::create_new(path);
    let mut file = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).rand_bytes(16).make_in(aside, open)?;
    chunks.iter().try_for_each(|chunk| file.as_file_mut().write_all(chunk))?;
    file.as_file().sync_all()?;

    let (folder, _) = split_path(path);
    fs::create_dir_all(root.join(folder))?;
    match fs::hard_link(file.path(), root.join(path)) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        linked => linked.and_then(|()| sync_folders(root, folder)).map(|()| true),
    }
}

fn read(root: &Path, path: &str, range: Range<u64>) -> io::Result<Option<Bytes>> {
    let Some(mut file) = unless_missing(File::open(root.join(path)))? else { return Ok(None) };
    // Records are settled on the strength of this file, and its writer may have died before the sync.
    sync_folders(root, split_path(path).0)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(range.start))?;
    file.take(range.end - range.start).read_to_end(&mut bytes)?;
    Ok(Some(bytes.into()))
}

fn list(root: &Path, prefix: &str) -> io::Result<Entries> {
    let (folder, start) = split_path(prefix);
    let mut entries = Entries::default();
    for entry in unless_missing(fs::read_dir(root.join(folder)))?.into_iter().flatten() {
        let entry = entry?;
        let Some(name) = entry.file_name().into_string().ok().filter(|name| name.starts_with(start)) else { continue };
        match unless_missing(fs::metadata(entry.path()))? {
            Some(found) if found.is_dir() => entries.folders.push(format!("{folder}{name}/")),
            Some(found) => {
                let modified = jiff::Timestamp::try_from(found.modified()?).map_err(io::Error::other)?.as_millisecond();
                entries.files.push(StoredFile { path: format!("{folder}{name}"), size: found.len(), modified });
            }
            None => {}
        }
    }
    Ok(entries)
}

#[async_trait]
impl FileBackend for Folder {
    async fn create(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<bool> {
        let root = self.0.clone();
        let path = path.to_owned();
        let chunks = chunks.to_vec();
        Ok(spawn_blocking(move || create(&root, &path, &chunks)).await??)
    }

    async fn read(&self, path: &str, range: Range<u64>) -> anyhow::Result<Option<Bytes>> {
        let root = self.0.clone();
        let path = path.to_owned();
        Ok(spawn_blocking(move || read(&root, &path, range)).await??)
    }

    async fn list(&self, prefix: &str, _start: PageStart) -> anyhow::Result<Entries> {
        let root = self.0.clone();
        let prefix = prefix.to_owned();
        Ok(spawn_blocking(move || list(&root, &prefix)).await??)
    }
}
