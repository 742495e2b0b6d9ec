//! A table without a catalog. Its current metadata is the `metadata/vN.metadata.json` with the highest N.
//!
//! 1. A commit creates the next number, only if that name is free.
//! 2. Old files are deleted, which frees their names for a writer that was frozen. So a commit counts only if a listing
//!    then shows that its number is among those that are never deleted.
//! 3. Other readers go by `version-hint.text`. Whoever writes that lists again, and corrects it if it is behind.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::catalog::{Catalog, Change, Outcome};
use super::cleanup::{self, Version};
use super::expiry::{allows_deletes, expired_snapshots};
use super::locations::{Locations, absolute_location, normalized};
use super::metadata::{Metadata, Spec, damaged};
use super::new_columns::NewSchema;
use super::positions::PositionKeys;
use super::versions::{self, KEPT_VERSIONS, path_of, version_of};
use crate::sink::files::FileStore;
use crate::util::{WarningLimit, time};
use crate::{Error, ErrorKind, Result};

const HINT: &str = "metadata/version-hint.text";
/// A search for unused files lists all manifest lists, so it is made only once in so many commits.
const SEARCH_EVERY_VERSIONS: u64 = 10;

pub(super) struct FileCatalog {
    location: String,
    store: Arc<FileStore>,
    locations: Arc<Locations>,
    job: PositionKeys,
    keep_snapshots: usize,
    known: Mutex<Option<Known>>,
    /// Unused files are next searched for when this version is an hour old.
    next_search: Mutex<u64>,
    warnings: WarningLimit,
}

/// The last metadata that was read or written. A table that was restored may have another file under the same number.
struct Known {
    metadata: Arc<Metadata>,
    modified: i64,
}

fn store_error(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Store, problem)
}

impl FileCatalog {
    pub fn new(location: String, locations: Arc<Locations>, job: PositionKeys, keep_snapshots: usize) -> Result<Self> {
        Ok(Self {
            store: locations.store_at(&location)?,
            location,
            locations,
            job,
            keep_snapshots,
            known: Mutex::default(),
            next_search: Mutex::default(),
            warnings: WarningLimit::default(),
        })
    }

    /// Oldest first.
    async fn list_versions(&self) -> Result<Vec<Version>> {
        let files = self.store.list("metadata/v").await?.files;
        if files.iter().any(|file| file.path.ends_with(".gz.metadata.json") || file.path.ends_with(".json.gz")) {
            return Err(Error::setting(
                "sink.path",
                "the table has compressed metadata files, which shardmux cannot write",
            ));
        }
        let has_hint = files.iter().any(|file| file.path == HINT);
        let numbered = files.into_iter().filter_map(|file| Some(Version { number: version_of(&file.path)?, file }));
        let mut versions: Vec<_> = numbered.collect();
        if versions.is_empty() && has_hint {
            return Err(store_error(format_args!(
                "{} has version-hint.text, but no vN.metadata.json",
                self.store.name
            )));
        }
        versions.sort_by_key(|version| version.number);
        Ok(versions)
    }

    async fn read(&self, version: u64) -> Result<Option<Metadata>> {
        self.store.read_whole(&path_of(version)).await?.map(|text| Metadata::parse(text, version)).transpose()
    }

    /// Gives a listing that the hint agrees with.
    async fn write_hint(&self, mut version: u64) -> Result<Vec<Version>> {
        loop {
            self.store.put(HINT, &[version.to_string().into()]).await?;
            let versions = self.list_versions().await?;
            match versions.last() {
                Some(newest) if newest.number != version => version = newest.number,
                _ => return Ok(versions),
            }
        }
    }

    /// A copy of a table still points to the files of the original, and its commits would go there.
    fn require_own_location(&self, metadata: &Metadata) -> Result<()> {
        if absolute_location(&normalized(&metadata.location))? == self.location {
            return Ok(());
        }
        let problem = format!("the table's metadata says that it is at {:?}", metadata.location);
        Err(Error::setting("sink.path", format_args!("{problem}; an Iceberg table cannot be moved or copied")))
    }

    /// Catalogs name their files like `00001-….metadata.json`. A commit behind a catalog's back would never be seen.
    async fn require_no_catalog(&self) -> Result<()> {
        if self.store.list("metadata/0").await?.files.iter().any(|file| file.path.contains(".metadata.json")) {
            let problem = "holds a table that belongs to a catalog; set sink.catalog and sink.table";
            return Err(Error::setting("sink.path", problem));
        }
        Ok(())
    }

    /// Creates the file of `version`. False if another writer has.
    async fn create_version(&self, version: u64, text: &Bytes) -> Result<bool> {
        if self.store.create(&path_of(version), std::slice::from_ref(text)).await? {
            return Ok(true);
        }
        // The file may be our own, from a request whose answer was lost.
        match self.store.read_whole(&path_of(version)).await? {
            Some(found) => Ok(found == text),
            None => Err(store_error("a metadata file was deleted during a commit")),
        }
    }

    async fn commit_text(&self, version: u64, text: Bytes) -> Result<Outcome> {
        if !self.create_version(version, &text).await? {
            return Ok(Outcome::Outdated);
        }
        let versions = self.write_hint(version).await?;
        if versions.last().is_none_or(|newest| newest.number > version + KEPT_VERSIONS) {
            return Err(store_error("the table has moved on during a commit"));
        }
        let metadata = Arc::new(Metadata::parse(text, version)?);
        if let Some(own) = versions.iter().find(|found| found.number == version) {
            *self.known.lock() = Some(Known { metadata: metadata.clone(), modified: own.file.modified });
        }
        if let Err(error) = self.clean_up(&versions, &metadata).await {
            self.warnings.warn(format_args!("old files of the table stay for now: {error}"));
        }
        Ok(Outcome::Done)
    }

    async fn clean_up(&self, versions: &[Version], current: &Metadata) -> Result<()> {
        if !allows_deletes(current) {
            return Ok(());
        }
        let milestone =
            cleanup::hour_old(versions).map(|version| version.number).filter(|number| *number <= current.version);
        if let Some(number) = milestone.filter(|number| *number >= *self.next_search.lock())
            && let Some(earlier) = self.read(number).await?
            && earlier.table_uuid == current.table_uuid
        {
            // A catalog that has adopted the table meanwhile may still need the files.
            self.require_no_catalog().await?;
            if cleanup::delete_unused_files(&self.locations, &earlier, current).await? {
                *self.next_search.lock() = number + SEARCH_EVERY_VERSIONS;
            }
        }
        cleanup::delete_old_versions(&self.store, versions, current).await
    }
}

#[async_trait]
impl Catalog for FileCatalog {
    fn table_name(&self) -> String {
        self.store.name.clone()
    }

    async fn load(&self) -> Result<Option<Arc<Metadata>>> {
        let Some(Version { number, file }) = self.list_versions().await?.pop() else { return Ok(None) };
        let is_same = |known: &&Known| {
            known.metadata.version == number
                && known.modified == file.modified
                && known.metadata.text.len() as u64 == file.size
        };
        if self.known.lock().is_none() {
            self.require_no_catalog().await?;
        }
        let known = self.known.lock().as_ref().filter(is_same).map(|known| known.metadata.clone());
        let metadata = match known {
            Some(metadata) => metadata,
            None => Arc::new(self.read(number).await?.ok_or_else(|| damaged("metadata", "it was just deleted"))?),
        };
        self.require_own_location(&metadata)?;
        *self.known.lock() = Some(Known { metadata: metadata.clone(), modified: file.modified });
        // Its writer may have been killed before it wrote the hint.
        let hint = self.store.read_whole(HINT).await?.unwrap_or_default();
        if hint.trim_ascii() != number.to_string().as_bytes() {
            self.write_hint(number).await?;
        }
        Ok(Some(metadata))
    }

    async fn create(&self, schema: &NewSchema, spec: &Spec) -> Result<()> {
        self.probe().await?;
        self.create_version(1, &versions::first_text(&self.location, schema, spec)).await.map(drop)
    }

    async fn commit(&self, base: &Metadata, change: &Change) -> Outcome {
        let expired = expired_snapshots(base, &self.job, self.keep_snapshots, time::local_now());
        match versions::next_text(base, change, &expired) {
            Ok(text) => self.commit_text(base.version + 1, text).await.unwrap_or_else(Outcome::Unknown),
            Err(cause) => Outcome::Refused(damaged("metadata", cause)),
        }
    }

    async fn probe(&self) -> Result<()> {
        self.require_no_catalog().await?;
        self.store.probe().await
    }
}
