//! Goes on with a layout of format 2, which found some records' fields and times differently.
//!
//! A record is *moved* if it now belongs to another folder than it did then. A run that was killed before the upgrade may
//! have stored it in its former folder. So:
//!
//! 1. Before a writer passes its first moved record of a former chain, it notes where that chain ends, once and for all.
//!    Until then only format 2 can have stored a file that reaches past such a record.
//! 2. Moved records up to that end are in the former chain, and are left out.
//! 3. Later ones get chains of their own, since the end of a chain of format 2 says nothing about them.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};

use super::batch::Routes;
use super::chain::find_head;
use super::names::{MOVED, chain_prefix};
use super::partition::Partitioning;
use super::settings::Encoding;
use super::times::READABLE;
use crate::codec::event_time::TimePointer;
use crate::codec::pointer::text_of;
use crate::sink::Slice;
use crate::sink::files::{FileStore, OWN_FOLDER};
use crate::util::{digest, time};
use crate::{Error, ErrorKind, Position, RawRecord, Result};

const FORMAT: u32 = 3;
const LARGEST_NOTE: u64 = 4 << 10;
const MOST_KNOWN_ENDS: usize = 256;

#[derive(Serialize, Deserialize)]
struct FormerEnd {
    format: u32,
    end: Option<Position>,
}

/// How format 2 found a record's folder.
pub(super) struct FormerRules {
    partitioning: Partitioning,
    time: Option<TimePointer>,
}

impl FormerRules {
    /// None where no record can have moved.
    pub fn new(partitioning: &Partitioning, time: Option<TimePointer>) -> Option<Self> {
        let time = if partitioning.has_time() { time } else { None };
        (partitioning.has_fields() || time.is_some()).then(|| Self { partitioning: partitioning.clone(), time })
    }

    fn folder_of(&self, record: RawRecord<'_>) -> String {
        let time = self.event_time(record.data()).filter(|time| READABLE.contains(time)).unwrap_or(record.arrival());
        self.partitioning.folder_of_fields(time, |pointer| pointer.find_strictly(record.data()).map(Into::into))
    }

    fn event_time(&self, data: &[u8]) -> Option<i64> {
        let TimePointer { pointer, reader } = self.time.as_ref()?;
        let text = text_of(pointer.find_strictly(data)?)?;
        if let Some(time) = time_by_digits(&text).or_else(|| time::parse(&text)) {
            return Some(time);
        }
        let local: DateTime = text.parse().ok()?;
        Some(reader.zone.as_ref()?.to_timestamp(local).ok()?.as_millisecond())
    }
}

/// 10 digits counted seconds, 16 microseconds, 19 nanoseconds, and any other number milliseconds.
fn time_by_digits(text: &str) -> Option<i64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite())?;
    let whole: i128 = text.parse().unwrap_or(number.floor() as i128);
    match whole.checked_ilog10().map(|log| log + 1) {
        Some(10) => Some(time::from_seconds(number)),
        Some(16) => (whole / 1000).try_into().ok(),
        Some(19) => (whole / 1_000_000).try_into().ok(),
        _ => whole.try_into().ok(),
    }
}

/// One shard's former chains.
pub(super) struct FormerChains {
    stem: String,
    encoding: Encoding,
    /// By folder.
    ends: BTreeMap<String, Option<Position>>,
}

impl FormerChains {
    pub fn new(stem: String, encoding: Encoding) -> Self {
        Self { stem, encoding, ends: BTreeMap::new() }
    }

    /// Takes the moved records out of their routes, and gives those that are yet to be stored routes of their own.
    pub async fn reroute(
        &mut self,
        file_store: &FileStore,
        rules: &FormerRules,
        slice: &Slice,
        routes: Routes,
    ) -> Result<Routes> {
        let mut rerouted = Routes::new();
        for (folder, offsets) in routes {
            for offset in offsets {
                let record = slice.record_at(offset);
                let former = rules.folder_of(record);
                if former == folder {
                    rerouted.entry(former).or_default().push(offset);
                } else if self.end_of(file_store, former).await? < Some(record.position()) {
                    rerouted.entry(format!("{folder}{MOVED}")).or_default().push(offset);
                }
            }
        }
        Ok(rerouted)
    }

    /// Step 1.
    async fn end_of(&mut self, file_store: &FileStore, folder: String) -> Result<Option<Position>> {
        if let Some(end) = self.ends.get(&folder) {
            return Ok(end.clone());
        }
        let chain = chain_prefix(&folder, &self.stem);
        let path = format!("{OWN_FOLDER}_moved-{}", digest(&chain));
        let text = loop {
            if let Some(text) = file_store.read(&path, 0..LARGEST_NOTE).await? {
                break text;
            }
            let end = find_head(file_store, &chain, self.encoding).await?.end;
            let text =
                serde_json::to_string_pretty(&FormerEnd { format: FORMAT, end }).expect("it is text and numbers");
            file_store.create(&path, &[Bytes::from(text + "\n")]).await?;
        };
        let noted = serde_json::from_slice(&text).ok().filter(|noted: &FormerEnd| noted.format == FORMAT);
        let unreadable =
            || Error::new(ErrorKind::State, format_args!("{}/{path} is damaged or newer", file_store.name));
        let end = noted.ok_or_else(unreadable)?.end;
        if self.ends.len() >= MOST_KNOWN_ENDS {
            self.ends.clear();
        }
        self.ends.insert(folder, end.clone());
        Ok(end)
    }
}
