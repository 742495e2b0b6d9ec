//! Where a table keeps a job's positions.
//!
//! They are table properties, since those outlast the expiry of snapshots. But a rollback leaves properties as they are.
//! So each of our manifest lists has all positions too, and those count where the properties are of another snapshot.

use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::metadata::{Metadata, Snapshot};

const LAST_COMMIT: &str = ".last-sequence-number";

/// The names of one job's properties.
#[derive(Clone, Debug)]
pub(super) struct PositionKeys {
    /// They all begin with it, and the summaries of the job's snapshots have it.
    pub prefix: String,
}

/// Where the positions are that belong to the table's current snapshot.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum PositionSource<'a> {
    /// The job has stored nothing.
    Nowhere,
    Properties,
    ManifestList(&'a str),
    /// The table was rolled back to where the job's snapshots have expired.
    Lost,
}

#[derive(Debug, Default)]
pub(super) struct PropertyChanges {
    pub updates: BTreeMap<String, String>,
    pub removals: Vec<String>,
}

impl PositionKeys {
    pub fn of_job(job: &str) -> Self {
        match job {
            "" => Self { prefix: "shardmux".into() },
            named => Self { prefix: format!("shardmux.job.{}", utf8_percent_encode(named, NON_ALPHANUMERIC)) },
        }
    }

    pub fn has_made(&self, snapshot: &Snapshot) -> bool {
        snapshot.summary.job.as_ref() == Some(&self.prefix)
    }

    fn first_commit(&self) -> String {
        format!("{}.first-sequence-number", self.prefix)
    }

    fn last_commit(&self) -> String {
        format!("{}{LAST_COMMIT}", self.prefix)
    }

    fn position(&self, key: &str) -> String {
        format!("{}.position.{key}", self.prefix)
    }

    fn other_jobs(&self, metadata: &Metadata) -> impl Iterator<Item = Self> {
        let prefixes = metadata.properties.keys().filter_map(|name| name.strip_suffix(LAST_COMMIT));
        let others = prefixes.filter(|prefix| prefix.starts_with("shardmux") && *prefix != self.prefix);
        others.map(|prefix| Self { prefix: prefix.into() })
    }

    pub fn source<'a>(&self, metadata: &'a Metadata) -> PositionSource<'a> {
        let last = metadata.number_property(&self.last_commit());
        let mut oldest = i64::MAX;
        for snapshot in metadata.lineage(metadata.head_id()) {
            if self.has_made(snapshot) && Some(snapshot.sequence_number) == last {
                return PositionSource::Properties;
            } else if self.has_made(snapshot) {
                return PositionSource::ManifestList(&snapshot.manifest_list);
            }
            oldest = snapshot.sequence_number;
        }
        match last {
            None => PositionSource::Nowhere,
            // All that is left of the history came after our last commit.
            Some(last) if last < oldest => PositionSource::Properties,
            Some(_) if Some(oldest) < metadata.number_property(&self.first_commit()) => PositionSource::Nowhere,
            Some(_) => PositionSource::Lost,
        }
    }

    pub fn in_properties(&self, metadata: &Metadata) -> BTreeMap<String, String> {
        let prefix = self.position("");
        let ours = metadata.properties.iter().filter_map(|(name, text)| Some((name.strip_prefix(&prefix)?, text)));
        ours.map(|(key, text)| (key.into(), text.clone())).collect()
    }

    /// What makes the properties say `positions`, as of the commit with this sequence number.
    pub fn changes(
        &self,
        metadata: &Metadata,
        positions: &BTreeMap<String, String>,
        sequence_number: i64,
    ) -> PropertyChanges {
        let stored = self.in_properties(metadata);
        let moved = positions.iter().filter(|(key, text)| stored.get(*key) != Some(text));
        let mut updates: BTreeMap<_, _> = moved.map(|(key, text)| (self.position(key), text.clone())).collect();
        updates.insert(self.last_commit(), sequence_number.to_string());
        if self.source(metadata) == PositionSource::Nowhere {
            updates.insert(self.first_commit(), sequence_number.to_string());
        }
        // Our commits let the snapshots expire by which another job would see a rollback. So its properties get a
        // number that no snapshot has, and it never trusts them again.
        for other in self.other_jobs(metadata).filter(|other| other.source(metadata) != PositionSource::Properties) {
            updates.insert(other.last_commit(), i64::MAX.to_string());
        }
        let removals = stored.keys().filter(|key| !positions.contains_key(*key)).map(|key| self.position(key));
        PropertyChanges { updates, removals: removals.collect() }
    }
}
