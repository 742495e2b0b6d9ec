//! The settings that decide which chain a record belongs to. An archive stores them, and belongs to one job.
//!
//! Under other settings a record that is read again would find another chain, and be stored twice. So they change only
//! while no subtask runs, and no file lies past a stored position or may yet land there. Each layout has its own chains.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::ArchiveSettings;
use super::chain::read_end;
use super::names::{FileName, Letters, MOVED, shard_stem};
use super::settings::Encoding;
use super::state::job_id;
use crate::sink::files::{FileStore, OWN_FOLDER, PARALLEL_REQUESTS, StoredFile};
use crate::sink::{EarlierRecords, SinkContext};
use crate::util::lenient::read_table;
use crate::util::{retry_briefly, time};
use crate::{Checkpoint, Error, ErrorKind, JobState, Result, StateStore};

/// The archive came with format 2 of the state. Format 3 finds some records' partitions differently, and has more fields.
const HIGHEST_FORMAT: u32 = 3;
const TAG_DIGITS: usize = 8;
const LARGEST_LAYOUT: u64 = 64 << 10;
/// How far the clocks of the archive and of the stream may differ.
const CLOCK_SLACK_MS: i64 = 3_600_000;
const DECODE: &str = "source.decode";
const WAY_TO_CHANGE: &str = "run the job with the old settings and --until-caught-up until all its subtasks have \
    exited, and then change them; or use another sink.path";

/// Each setting by its key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Rules(BTreeMap<String, String>);

impl Rules {
    pub fn of(settings: &ArchiveSettings, job: &SinkContext<'_>) -> Self {
        let Encoding { format, compression } = settings.encoding();
        let mut rules = vec![
            ("sink.partition", settings.partition.to_string()),
            ("sink.format", format.to_string()),
            ("sink.compression", compression.to_string()),
            (DECODE, job.source.decode_names().to_string()),
        ];
        if settings.partition.has_time() && job.watermarks.has_event_time() {
            rules.push(("watermarks.timestamp", job.watermarks.timestamp.clone()));
            rules.push(("watermarks.time_zone", job.watermarks.time_zone.clone().unwrap_or_default()));
        }
        Self(rules.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }

    fn encoding(&self) -> Result<Encoding> {
        let format = read_table("", &self.get("sink.format").into())?;
        let compression = read_table("", &self.get("sink.compression").into())?;
        Ok(Encoding { format, compression })
    }

    /// As in `sink.format was "json"`.
    fn differences_from(&self, old: &Self) -> String {
        let keys: std::collections::BTreeSet<_> = self.0.keys().chain(old.0.keys()).collect();
        let changed = keys.into_iter().filter(|key| self.get(key) != old.get(key)).map(|key| match old.get(key) {
            "" => format!("{key} was not set"),
            value => format!("{key} was {value:?}"),
        });
        changed.collect::<Vec<_>>().join(" and ")
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    format: u32,
    /// From 1.
    pub number: u64,
    job: String,
    settings: Rules,
    /// Goes into the names of a job that has taken the archive over. A chain tells only where it ends, so in its
    /// predecessor's chains it would pass over records that were never stored.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    tag: String,
    /// What the job had settled before it began this archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_records: Option<EarlierRecords>,
    #[serde(default)]
    pub letters: Letters,
}

/// No reader takes such a name for data, whatever pattern it is given.
fn prefix() -> String {
    format!("{OWN_FOLDER}_layout-")
}

fn path(number: u64) -> String {
    format!("{}{number:06}", prefix())
}

pub(super) enum Proposal {
    Keep(Layout),
    Begin(Layout),
}

impl Layout {
    /// The layout to write in. A new one is stored first.
    pub async fn agree(file_store: &FileStore, store: &StateStore, rules: Rules) -> Result<Self> {
        retry_briefly(|| async {
            let layout = match Self::propose(file_store, store, &rules).await? {
                Proposal::Keep(layout) => return Ok(layout),
                Proposal::Begin(layout) => layout,
            };
            file_store.probe().await?;
            if layout.number == 1 && layout.earlier_records.is_some() {
                let news = format!(
                    "the archive {} is new, and gets only what follows the positions in {store}",
                    file_store.name
                );
                tracing::warn!("{news}; for earlier records, give it a --state of its own");
            }
            let text = serde_json::to_string_pretty(&layout).expect("a layout holds only text and numbers") + "\n";
            file_store.create(&path(layout.number), &[Bytes::from(text)]).await?;
            // Another process may have been quicker, with the same settings or with others.
            match Self::propose(file_store, store, &rules).await? {
                Proposal::Keep(layout) => Ok(layout),
                Proposal::Begin(_) => Err(Error::new(ErrorKind::Store, "another process changes the archive's layout")),
            }
        })
        .await
    }

    pub async fn propose(file_store: &FileStore, store: &StateStore, rules: &Rules) -> Result<Proposal> {
        let mut wanted = Self {
            format: HIGHEST_FORMAT,
            number: 1,
            job: job_id(store).await?,
            settings: rules.clone(),
            tag: String::new(),
            earlier_records: None,
            letters: Letters::Kept,
        };
        let Some(old) = Self::latest(file_store).await? else {
            if has_content(file_store).await? {
                wanted.tag = format!("{:0TAG_DIGITS$x}", fastrand::u32(..));
            }
            wanted.earlier_records = EarlierRecords::in_state(&store.load().await?, time::local_now());
            return Ok(Proposal::Begin(wanted));
        };
        if old.is_like(&wanted) {
            return Ok(Proposal::Keep(old));
        }
        wanted.number = old.number + 1;
        wanted.tag = old.tag.clone();
        wanted.letters = old.letters;
        wanted.earlier_records = if old.job == wanted.job {
            old.earlier_records
        } else {
            EarlierRecords::in_state(&store.load().await?, time::local_now())
        };
        let Some(refusal) = old.refusal_of(&wanted, file_store, store).await? else {
            return Ok(Proposal::Begin(wanted));
        };
        // The subtask that stands in the way may be a peer that has just made the same change.
        Self::latest(file_store).await?.filter(|latest| latest.is_like(&wanted)).map(Proposal::Keep).ok_or(refusal)
    }

    /// How the names of one shard's files begin.
    pub fn stem_of(&self, stream: &str, shard: &str, generation: u64) -> String {
        let stem = shard_stem(stream, shard, generation, self.number);
        if self.tag.is_empty() { stem } else { format!("{stem}.{}", self.tag) }
    }

    pub fn is_of_format_2(&self) -> bool {
        self.format == 2
    }

    fn is_like(&self, other: &Self) -> bool {
        self.job == other.job && self.settings == other.settings
    }

    async fn latest(file_store: &FileStore) -> Result<Option<Self>> {
        let files = file_store.list(&prefix()).await?.files;
        let Some(number) = files.iter().filter_map(|file| file.path.strip_prefix(&prefix())?.parse().ok()).max() else {
            return Ok(None);
        };
        let unreadable = |problem: String| {
            Error::new(ErrorKind::State, format_args!("{}/{} {problem}", file_store.name, path(number)))
        };
        let text = file_store.read(&path(number), 0..LARGEST_LAYOUT).await?.unwrap_or_default();
        match serde_json::from_slice::<Self>(&text) {
            Ok(layout) if layout.format > HIGHEST_FORMAT => {
                Err(unreadable("has a newer format; upgrade shardmux".into()))
            }
            Ok(layout) => Ok(Some(Self { number, ..layout })),
            Err(cause) => Err(unreadable(format!("is unreadable ({cause}); restore it, or use another sink.path"))),
        }
    }

    /// Stops a process that was frozen, or slow to start, while the layout changed.
    pub async fn check_is_current(&self, file_store: &FileStore) -> Result<()> {
        match file_store.read(&path(self.number + 1), 0..1).await? {
            None => Ok(()),
            Some(_) => {
                let problem = format!("replaced: the layout of the archive {} has changed", file_store.name);
                Err(Error::new(
                    ErrorKind::Replaced,
                    format_args!("{problem}; start this process with the new settings"),
                ))
            }
        }
    }

    async fn refusal_of(&self, wanted: &Self, file_store: &FileStore, store: &StateStore) -> Result<Option<Error>> {
        if self.job != wanted.job {
            let problem = format!(
                "{} is the archive of another job than the one in {store}; give that job's `state`, or use another path. \
                 If that job has ended for good, remove {OWN_FOLDER} there to hand the archive over; records that this \
                 job reads again are then in it twice",
                file_store.name
            );
            return Ok(has_content(file_store).await?.then(|| Error::setting("sink.path", problem)));
        }
        let state = store.load().await?;
        let Some(blocker) = self.blocker_of(&wanted.settings, file_store, &state).await? else { return Ok(None) };
        let change = wanted.settings.differences_from(&self.settings);
        let problem = format!(
            "{change} for the archive {}, and a change could store records twice, since {blocker}",
            file_store.name
        );
        Ok(Some(Error::new(ErrorKind::Settings, format_args!("{problem}; {WAY_TO_CHANGE}"))))
    }

    async fn blocker_of(&self, rules: &Rules, file_store: &FileStore, state: &JobState) -> Result<Option<String>> {
        if let Some(writer) = state.possible_writer() {
            return Ok(Some(writer));
        }
        let unended = || state.shards().filter(|shard| !shard.is_ended());
        let is_decoded_anew = rules.get(DECODE) != self.settings.get(DECODE);
        if let Some(shard) = unended().find(|shard| is_decoded_anew && shard.is_within_record()) {
            return Ok(Some(format!(
                "{}/{} has stopped within a record",
                shard.stream().escape_debug(),
                shard.shard().escape_debug()
            )));
        }
        let stem =
            |shard: &Checkpoint| self.stem_of(shard.stream(), shard.shard(), state.generation_of(shard.stream()));
        let by_stem = unended().map(|shard| (stem(shard), shard)).collect();
        let ahead = find_file_past_position(file_store, &by_stem, self.settings.encoding()?).await?;
        Ok(ahead.map(|path| format!("{path} lies past the stored position")))
    }
}

async fn has_content(file_store: &FileStore) -> Result<bool> {
    let found = file_store.list("").await?;
    Ok(!found.files.is_empty() || found.folders.iter().any(|folder| folder != OWN_FOLDER))
}

/// A run that follows a kill can stop cleanly before it has passed the killed one's files, so the files must be asked.
async fn find_file_past_position(
    file_store: &FileStore,
    by_stem: &BTreeMap<String, &Checkpoint>,
    encoding: Encoding,
) -> Result<Option<String>> {
    let mut folders: Vec<String> = (!by_stem.is_empty()).then(String::new).into_iter().collect();
    while !folders.is_empty() {
        let listings =
            stream::iter(std::mem::take(&mut folders)).map(|folder| async move { file_store.list(&folder).await });
        let mut listings = listings.buffered(PARALLEL_REQUESTS);
        let mut suspects = Vec::new();
        while let Some(entries) = listings.try_next().await? {
            folders.extend(entries.folders.into_iter().filter(|folder| folder != OWN_FOLDER));
            suspects.extend(recent_heads(&entries.files, by_stem, encoding));
        }
        for (file, shard) in suspects {
            if Some(read_end(file_store, &file, encoding).await?) > shard.last_passed() {
                return Ok(Some(file.path));
            }
        }
    }
    Ok(None)
}

/// The last file of each chain, unless it was stored before the first unsettled record of its shard arrived.
fn recent_heads<'a>(
    files: &[StoredFile],
    by_stem: &BTreeMap<String, &'a Checkpoint>,
    encoding: Encoding,
) -> Vec<(StoredFile, &'a Checkpoint)> {
    let mut named: Vec<_> =
        files.iter().filter_map(|file| Some((FileName::parse(&file.path, encoding.extension())?, file))).collect();
    named.sort_by_key(|(name, _)| (name.chain_prefix, std::cmp::Reverse(name.number)));
    named.dedup_by_key(|(name, _)| name.chain_prefix);
    let shard_of = |stem: &str| by_stem.get(stem).or_else(|| by_stem.get(stem.strip_prefix(MOVED)?));
    let with_shard = named.into_iter().filter_map(|(name, file)| Some((file.clone(), *shard_of(name.stem)?)));
    with_shard
        .filter(|(file, shard)| Some(file.modified.saturating_add(CLOCK_SLACK_MS)) >= shard.settled_before())
        .collect()
}
