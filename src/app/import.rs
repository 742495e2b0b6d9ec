//! Positions from elsewhere: the JSON of `state show`, or a scan of a KCL lease table.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::settings::read_json;
use crate::aws::StreamName;
use crate::model::{
    Checkpoint, Error, ErrorKind, Position, Result, SequenceNumber, ShardKey, StartFrom, StreamStart, lenient,
};
use crate::stream::Listing;

const LARGEST_FILE: u64 = 64 << 20;

enum Place {
    Unread,
    After(Position),
    Ended(Option<Position>),
    Latest,
    /// KCL keeps the time in its application's settings, not in the table.
    AtTimestamp,
}

pub(super) struct Import {
    places: BTreeMap<ShardKey, Place>,
    streams: Vec<ShownStream>,
    partly_settled: Vec<Checkpoint>,
    is_kcl: bool,
}

#[derive(Deserialize)]
struct Shown {
    shards: Vec<ShownShard>,
    #[serde(default)]
    streams: Vec<ShownStream>,
    /// The stored entries of shards with records settled past their position.
    #[serde(default)]
    partly_settled: Vec<Checkpoint>,
}

#[derive(Deserialize)]
struct ShownStream {
    stream: String,
    start: Option<i64>,
    created: Option<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ShownShard {
    stream: String,
    shard: String,
    #[serde(deserialize_with = "Option::deserialize")]
    sequence: Option<SequenceNumber>,
    #[serde(default, deserialize_with = "lenient::whole")]
    subsequence: u32,
    #[serde(default)]
    ended: bool,
}

impl Import {
    /// `configured` names the stream of a single-stream KCL table.
    pub fn read(path: &Path, configured: &[String]) -> Result<Self> {
        let json = read_json(path, LARGEST_FILE)?;
        let mut import =
            Self { places: BTreeMap::new(), streams: Vec::new(), partly_settled: Vec::new(), is_kcl: false };
        let read = match (json.get("Items"), json.get("shards")) {
            (Some(_), _) => import.read_leases(&json, configured),
            (_, Some(_)) => import.read_shown(&json),
            _ => {
                Err("has neither the \"shards\" of `state show --json` nor the \"Items\" of `aws dynamodb scan`".into())
            }
        };
        let is_name = |stream: &String| StreamName::parse(stream).is_ok_and(|parsed| parsed.name == *stream);
        let stranger = import.streams().into_iter().find(|stream| !is_name(stream) && !configured.contains(stream));
        let read = read.and(stranger.map_or(Ok(()), |stream| Err(format!("{stream:?} is not a stream's name"))));
        let read =
            read.and_then(|()| if import.streams().is_empty() { Err("holds no position".into()) } else { Ok(import) });
        read.map_err(|problem| Error::setting(&path.display().to_string(), problem))
    }

    fn add(&mut self, stream: &str, shard: &str, place: Place) -> Result<(), String> {
        let key = ShardKey::new(stream.trim(), shard.trim());
        self.places.insert(key.clone(), place).map_or(Ok(()), |_| Err(format!("{key} is there twice")))
    }

    fn read_shown(&mut self, shown: &Value) -> Result<(), String> {
        let Shown { shards, streams, partly_settled } =
            serde_path_to_error::deserialize(shown).map_err(|cause| cause.to_string())?;
        self.streams = streams;
        self.partly_settled = partly_settled;
        shards.into_iter().try_for_each(|ShownShard { stream, shard, sequence, subsequence, ended }| {
            let position = sequence.map(|sequence| Position { sequence, subsequence });
            self.add(
                &stream,
                &shard,
                if ended { Place::Ended(position) } else { position.map_or(Place::Unread, Place::After) },
            )
        })
    }

    fn read_leases(&mut self, scan: &Value, configured: &[String]) -> Result<(), String> {
        self.is_kcl = true;
        if !scan["LastEvaluatedKey"].is_null() || !scan["NextToken"].is_null() {
            return Err(
                "is only one page of the scan (it has a LastEvaluatedKey or NextToken); scan the whole table".into()
            );
        }
        for (index, item) in scan["Items"].as_array().ok_or("\"Items\" must be a list")?.iter().enumerate() {
            let text = |name: &str| item[name]["S"].as_str().or(item[name]["N"].as_str());
            // KCL can keep its workers' and coordinator's state in the same table.
            if text("entityType").is_some_and(|kind| !kind.eq_ignore_ascii_case("lease"))
                && text("checkpoint").is_none()
            {
                continue;
            }
            let missing = |name: &str| {
                format!("item {index} has no {name} of the form {{\"S\": \"...\"}}; is this a KCL lease table?")
            };
            let lease = text("leaseKey").ok_or_else(|| missing("leaseKey"))?;
            let checkpoint = text("checkpoint").ok_or_else(|| missing("checkpoint"))?;
            let (stream, shard) = match (&lease.split(':').collect::<Vec<_>>()[..], configured) {
                (&[_account, stream, _created, shard], _) => (stream, shard),
                (&[shard], [only]) => (only.as_str(), shard),
                (&[_], _) => return Err("the leases name no stream; give exactly one with --stream".into()),
                _ => {
                    return Err(format!("leaseKey {lease:?} is neither a shard's id nor account:stream:created:shard"));
                }
            };
            let place = match checkpoint.trim() {
                "TRIM_HORIZON" => Place::Unread,
                "LATEST" => Place::Latest,
                "AT_TIMESTAMP" => Place::AtTimestamp,
                "SHARD_END" => Place::Ended(None),
                digits => {
                    let part = text("checkpointSubSequenceNumber").unwrap_or("0");
                    let subsequence =
                        part.parse().map_err(|_| format!("lease {lease:?}: {part:?} is not a sub-sequence number"))?;
                    Place::After(Position {
                        sequence: digits.parse().map_err(|cause| format!("lease {lease:?}: {cause}"))?,
                        subsequence,
                    })
                }
            };
            self.add(stream, shard, place)?;
        }
        Ok(())
    }

    pub fn streams(&self) -> Vec<String> {
        let names = self.places.keys().map(|key| &*key.stream).chain(self.streams.iter().map(|shown| &*shown.stream));
        names.collect::<BTreeSet<_>>().into_iter().map(Into::into).collect()
    }

    pub fn resolve(
        &self,
        listings: &[(String, Listing)],
        from: StartFrom,
    ) -> Result<(Vec<StreamStart>, Vec<Checkpoint>)> {
        let mut starts = Vec::new();
        let mut checkpoints = BTreeMap::new();
        for (stream, listing) in listings {
            let shown = self.streams.iter().find(|shown| shown.stream == *stream);
            let start = shown.and_then(|shown| shown.start);
            let created = shown.and_then(|shown| shown.created).or(listing.created);
            if start > Some(listing.time + 1000) {
                return Err(Error::setting("streams", format_args!("the file starts stream {stream:?} in the future")));
            }
            starts
                .push_mut(StreamStart { start, created, ..listing.oldest_start(stream) })
                .check_same_stream(listing.created)?;
            let listed: BTreeMap<_, _> = listing.shards.iter().map(|shard| (&shard.key, shard)).collect();
            let places: Vec<_> = self.places.iter().filter(|(key, _)| *key.stream == **stream).collect();
            if !places.is_empty() && !places.iter().any(|(key, _)| listed.contains_key(key)) {
                let problem = format!("stream {stream:?} has none of the file's shards, such as {}", places[0].0);
                return Err(Error::new(ErrorKind::Settings, format_args!("{problem}; check --stream")));
            }
            for (key, place) in &places {
                let checkpoint = checkpoints.entry((*key).clone()).or_insert_with(|| Checkpoint::unread(key));
                match (place, from) {
                    (Place::After(position) | Place::Ended(Some(position)), _) => {
                        checkpoint.move_to(position.clone(), false)
                    }
                    (Place::Latest, _) => checkpoint.start = Some(listing.time),
                    (Place::AtTimestamp, StartFrom::At(at)) => checkpoint.start = Some(at.min(listing.time)),
                    (Place::AtTimestamp, _) => tracing::warn!(
                        "{key} is at AT_TIMESTAMP, and source.from gives no time, so it starts at its oldest record"
                    ),
                    (Place::Unread | Place::Ended(None), _) => {}
                }
                checkpoint.ended = matches!(place, Place::Ended(_));
                // A position that was edited no longer fits the ranges past it.
                let is_same = |full: &&Checkpoint| {
                    (full.key(), full.position(), full.ended)
                        == (checkpoint.key(), checkpoint.position(), checkpoint.ended)
                };
                if let Some(full) = self.partly_settled.iter().find(is_same) {
                    *checkpoint = full.clone();
                }
                if !checkpoint.ended && !listed.contains_key(key) {
                    tracing::warn!(
                        "{key} does not exist and has not ended, so a run will report it as a loss; is it mistyped?"
                    );
                }
            }
            // KCL deletes the lease of a shard once its children are being read.
            let mut pending: Vec<_> = places.iter().filter(|_| self.is_kcl).map(|(key, _)| (*key).clone()).collect();
            while let Some(key) = pending.pop() {
                for parent in listed
                    .get(&key)
                    .into_iter()
                    .flat_map(|shard| shard.parent_keys())
                    .filter(|parent| listed.contains_key(parent))
                {
                    checkpoints.entry(parent).or_insert_with_key(|parent| {
                        let mut ended = Checkpoint::unread(pending.push_mut(parent.clone()));
                        ended.ended = true;
                        ended
                    });
                }
            }
        }
        Ok((starts, checkpoints.into_values().collect()))
    }
}
