//! A local folder. A file is written aside and synced, and then linked into place, which fails if the name is taken.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::{Entries, FileBackend, OWN_FOLDER, PageStart, StoredFile, Upload, split_path};

/// DuckDB reads whatever a pattern matches, hidden or not. A name without a dot escapes every pattern with an extension.
const UNFINISHED_PREFIX: &str = "_unfinished-";
/// An unfinished file that is older was left by a kill. If its writer was only frozen, that writes it again.
const ABANDONED_AFTER: Duration = Duration::from_mins(10);
/// An upload may lie still for a whole commit interval, so it has another name and more time.
const UPLOAD_PREFIX: &str = "_upload-";
const UPLOAD_ABANDONED_AFTER: Duration = Duration::from_hours(24);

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
        let age = entry.metadata()?.modified()?.elapsed().unwrap_or_default();
        let name = entry.file_name().to_string_lossy().into_owned();
        if (name.starts_with(UNFINISHED_PREFIX) && age > ABANDONED_AFTER)
            || (name.starts_with(UPLOAD_PREFIX) && age > UPLOAD_ABANDONED_AFTER)
        {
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

fn write_aside(root: &Path, prefix: &str, chunks: &[Bytes]) -> io::Result<NamedTempFile> {
    let aside = root.join(OWN_FOLDER);
    fs::create_dir_all(&aside)?;
    let open = |path: &Path| File::create_new(path);
    let mut file = tempfile::Builder::new().prefix(prefix).rand_bytes(16).make_in(aside, open)?;
    chunks.iter().try_for_each(|chunk| file.as_file_mut().write_all(chunk))?;
    file.as_file().sync_all()?;
    Ok(file)
}

fn move_into_place(root: &Path, aside: &Path, path: &str) -> io::Result<()> {
    let (folder, _) = split_path(path);
    fs::create_dir_all(root.join(folder))?;
    fs::rename(aside, root.join(path))?;
    sync_folders(root, folder)
}

fn write_part(aside: &Path, offset: u64, chunks: &[Bytes]) -> io::Result<()> {
    let mut file = File::options().write(true).open(aside)?;
    file.seek(SeekFrom::Start(offset))?;
    chunks.iter().try_for_each(|chunk| file.write_all(chunk))?;
    file.sync_data()
}

fn create(root: &Path, path: &str, chunks: &[Bytes]) -> io::Result<bool> {
    let file = write_aside(root, UNFINISHED_PREFIX, chunks)?;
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

    async fn put(&self, path: &str, chunks: &[Bytes]) -> anyhow::Result<()> {
        let root = self.0.clone();
        let path = path.to_owned();
        let chunks = chunks.to_vec();
        let put = move || move_into_place(&root, write_aside(&root, UNFINISHED_PREFIX, &chunks)?.path(), &path);
        Ok(spawn_blocking(put).await??)
    }

    async fn delete(&self, path: &str) -> anyhow::Result<()> {
        unless_missing(tokio::fs::remove_file(self.0.join(path)).await)?;
        Ok(())
    }

    async fn begin_upload(&self, _path: &str) -> anyhow::Result<String> {
        let root = self.0.clone();
        let aside = spawn_blocking(move || write_aside(&root, UPLOAD_PREFIX, &[])).await??.into_temp_path().keep()?;
        Ok(format!("{OWN_FOLDER}{}", aside.file_name().unwrap_or_default().to_string_lossy()))
    }

    async fn upload_part(&self, upload: &Upload, chunks: &[Bytes]) -> anyhow::Result<String> {
        let aside = self.0.join(&upload.id);
        let offset = upload.bytes;
        let chunks = chunks.to_vec();
        spawn_blocking(move || write_part(&aside, offset, &chunks)).await??;
        Ok(String::new())
    }

    async fn finish_upload(&self, upload: &Upload) -> anyhow::Result<()> {
        let root = self.0.clone();
        let aside = root.join(&upload.id);
        let path = upload.path.clone();
        Ok(spawn_blocking(move || move_into_place(&root, &aside, &path)).await??)
    }

    async fn abort_upload(&self, upload: &Upload) -> anyhow::Result<()> {
        self.delete(&upload.id).await
    }
}
