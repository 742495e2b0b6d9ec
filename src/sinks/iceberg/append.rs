//! One commit: a snapshot that adds the staged files and moves the positions.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::catalog::{Change, Outcome};
use super::data_file::DataFile;
use super::layout::Layout;
use super::manifest::{ManifestFormat, NewManifest};
use super::manifest_list::{self, ListedManifest};
use super::merging;
use super::metadata::{Metadata, Snapshot, Summary};
use super::table::Table;
use crate::sink::{Commit, Transaction};
use crate::util::{backoff, time};
use crate::{Error, ErrorKind, Result};

/// Each try that fails means that another writer has committed, so few are needed even in a large fleet.
const MOST_TRIES: u32 = 20;
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const READS_AT_ONCE: usize = 16;

/// It is kept from one try to the next, or a member that must merge would always be the slowest.
struct Merge {
    sources: Vec<String>,
    manifest: NewManifest,
}

pub(super) struct Append<'a> {
    table: &'a Table,
    layout: &'a Layout,
    files: &'a [DataFile],
    format: ManifestFormat,
    snapshot_id: i64,
    merge: Option<Merge>,
    /// A try had no clear answer, so the table may have the files.
    pub may_have_landed: bool,
}

impl<'a> Append<'a> {
    pub fn new(table: &'a Table, layout: &'a Layout, files: &'a [DataFile]) -> Result<Self> {
        let format = ManifestFormat::new(layout)?;
        Ok(Self { table, layout, files, format, snapshot_id: fastrand::i64(1..), merge: None, may_have_landed: false })
    }

    pub async fn commit(&mut self, transaction: &Transaction) -> Result<Commit> {
        let added =
            if self.files.is_empty() { None } else { Some(self.format.write_added(self.files, self.snapshot_id)?) };
        for tries in 1..=MOST_TRIES {
            let base = self.table.open().await?;
            let stored = self.table.positions(&base).await?;
            let is_same_table = base.table_uuid == self.layout.table_uuid;
            let Some(positions) = moved(stored, transaction).filter(|_| is_same_table) else {
                return Ok(Commit::Conflict);
            };
            let mut written = Vec::new();
            let outcome = match self.write_snapshot(&base, added.as_ref(), &positions, &mut written).await {
                Ok(change) => self.table.catalog.commit(&base, &change).await,
                Err(error) => Outcome::Refused(error),
            };
            match outcome {
                Outcome::Done => return Ok(Commit::Done),
                Outcome::Unknown(error) => {
                    self.may_have_landed = true;
                    return Err(error);
                }
                Outcome::Refused(error) => {
                    self.discard(&written).await;
                    return Err(error);
                }
                Outcome::Outdated => self.discard(&written).await,
            }
            sleep(backoff::delay(FIRST_WAIT, LONGEST_WAIT, tries)).await;
        }
        Err(Error::new(ErrorKind::Store, format_args!("other writers were first {MOST_TRIES} times in a row")))
    }

    async fn discard(&self, locations: &[String]) {
        for location in locations {
            self.table.locations.discard(location).await;
        }
    }

    /// Each try has files of its own, since a cleanup may delete those of one that has failed. They go into `written`.
    async fn write_snapshot(
        &mut self,
        base: &Metadata,
        added: Option<&NewManifest>,
        positions: &BTreeMap<String, String>,
        written: &mut Vec<String>,
    ) -> Result<Change> {
        let locations = &self.table.locations;
        let parent = base.head()?;
        let mut kept = match parent {
            Some(parent) => manifest_list::read(&locations.read(&parent.manifest_list).await?)?,
            None => Vec::new(),
        };
        self.update_merge(&kept).await?;
        if let Some(merge) = &self.merge {
            kept.retain(|manifest| !merge.sources.contains(&manifest.location));
        }

        let folder = base.metadata_folder();
        let sequence_number = base.last_sequence_number + 1;
        let mut manifests = Vec::new();
        let mut contents = Vec::new();
        for new in added.into_iter().chain(self.merge.as_ref().map(|merge| &merge.manifest)) {
            let location = format!("{folder}/{}", self.format.new_name());
            let min_sequence_number = new.listed.min_sequence_number.min(sequence_number);
            contents.push((location.clone(), new.content.clone()));
            manifests.push(ListedManifest { location, sequence_number, min_sequence_number, ..new.listed.clone() });
        }
        manifests.append(&mut kept);
        let snapshot = Snapshot {
            snapshot_id: self.snapshot_id,
            parent_snapshot_id: parent.map(|parent| parent.snapshot_id),
            sequence_number,
            timestamp_ms: time::local_now().max(base.last_updated_ms),
            manifest_list: format!("{folder}/{}", manifest_list::new_name(sequence_number)),
            schema_id: Some(base.current_schema_id),
            summary: self.summary(parent.map(|parent| &parent.summary)),
        };
        contents.push((snapshot.manifest_list.clone(), manifest_list::write(&snapshot, &manifests, positions)?));
        written.extend(contents.iter().map(|(location, _)| location.clone()));
        let puts = contents.iter().map(|(location, content)| locations.put(location, content.clone()));
        futures_util::future::join_all(puts).await.into_iter().collect::<Result<()>>()?;
        let properties = self.table.job.changes(base, positions, sequence_number);
        Ok(Change::Append { snapshot: snapshot.into(), properties })
    }

    async fn update_merge(&mut self, listed: &[ListedManifest]) -> Result<()> {
        let is_listed = |source: &String| listed.iter().any(|manifest| manifest.location == *source);
        if self.merge.as_ref().is_some_and(|merge| merge.sources.iter().all(is_listed)) {
            return Ok(());
        }
        self.merge = None;
        let chosen = merging::choose(listed, |manifest| self.format.can_merge(manifest));
        if chosen.len() < 2 {
            return Ok(());
        }
        let reads: Vec<_> = chosen.iter().map(|manifest| self.table.locations.read(&manifest.location)).collect();
        let contents: Vec<_> = stream::iter(reads).buffered(READS_AT_ONCE).try_collect().await?;
        let sources = chosen.iter().map(|manifest| manifest.location.clone()).collect();
        let pairs: Vec<_> = chosen.into_iter().zip(contents).collect();
        self.merge = Some(Merge { sources, manifest: self.format.write_merged(&pairs, self.snapshot_id).await? });
        Ok(())
    }

    /// A total is left out where the parent has none.
    fn summary(&self, parent: Option<&Summary>) -> Summary {
        let files = self.files.len() as i64;
        let records: i64 = self.files.iter().map(|file| file.records).sum();
        let bytes: i64 = self.files.iter().map(|file| file.bytes).sum();
        let total = |of: fn(&Summary) -> &Option<String>, added: i64| {
            let before = parent.map_or(Some(0), |parent| of(parent).as_ref()?.parse::<i64>().ok());
            before.map(|before| (before + added).to_string())
        };
        Summary {
            operation: "append".into(),
            job: Some(self.table.job.prefix.clone()),
            added_data_files: files.to_string(),
            added_records: records.to_string(),
            added_files_size: bytes.to_string(),
            total_data_files: total(|summary| &summary.total_data_files, files),
            total_records: total(|summary| &summary.total_records, records),
            total_files_size: total(|summary| &summary.total_files_size, bytes),
            total_delete_files: total(|summary| &summary.total_delete_files, 0),
            total_position_deletes: total(|summary| &summary.total_position_deletes, 0),
            total_equality_deletes: total(|summary| &summary.total_equality_deletes, 0),
        }
    }
}

/// The positions after the transaction. None unless each of its moves begins at the stored position.
fn moved(mut positions: BTreeMap<String, String>, transaction: &Transaction) -> Option<BTreeMap<String, String>> {
    for step in transaction.moves() {
        if positions.insert(step.key.clone(), step.to.clone()) != step.from {
            return None;
        }
    }
    for key in transaction.obsolete_keys() {
        positions.remove(key);
    }
    Some(positions)
}
