//! Streams, shards and records, without the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::time::Instant;

use md5::{Digest, Md5};

use super::Limits;
use super::wire::{Answer, Refusal};

const LARGEST_RECORD: usize = 10 << 20;
const SEQUENCE_PREFIX: &str = "496";
/// What every stream reports. Records expire only when they are trimmed.
pub(super) const RETENTION_HOURS: u64 = 24;

pub(super) fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

#[derive(Debug, Default)]
pub(super) struct World {
    pub streams: BTreeMap<String, Stream>,
    pub limits: Limits,
    pub iterator_epoch: u64,
    last_created: i64,
}

impl World {
    pub fn create(&mut self, mut stream: Stream) -> String {
        // The service tells a recreated stream by its creation time, in seconds.
        self.last_created = (now() / 1000 * 1000).max(self.last_created + 1000);
        stream.created = self.last_created;
        let arn = stream.arn();
        self.streams.insert(stream.name.clone(), stream);
        arn
    }

    pub fn stream(&mut self, name: &str) -> Answer<&mut Stream> {
        self.streams
            .get_mut(name)
            .ok_or_else(|| Refusal::not_found(format_args!("Stream {name} under account 123456789012")))
    }
}

#[derive(Debug)]
pub(super) struct Stream {
    pub name: String,
    pub is_table: bool,
    pub is_disabled: bool,
    pub created: i64,
    pub shards: Vec<Shard>,
    /// When each was registered.
    pub consumers: BTreeMap<String, i64>,
    /// Rises by two, which leaves a continuation number between any two records.
    counter: u64,
}

#[derive(Debug)]
pub(super) struct Shard {
    pub id: String,
    pub range: RangeInclusive<u128>,
    pub parents: Vec<String>,
    pub first: u64,
    pub last: Option<u64>,
    pub records: Vec<Stored>,
    pub trimmed: usize,
    pub is_listed: bool,
    /// Listed, and unknown to every other call.
    pub is_gone: bool,
    /// The empty pages that each new iterator gives first.
    pub empty_pages: u32,
    /// The polls of the last second, and when the bytes that they took are paid off.
    pub polls: VecDeque<Instant>,
    pub in_debt_until: Instant,
    /// When each consumer last subscribed.
    pub subscribed: BTreeMap<String, Instant>,
}

#[derive(Debug)]
pub(super) struct Stored {
    pub number: u64,
    pub key: Option<String>,
    pub data: Vec<u8>,
    pub arrival: i64,
}

impl Stream {
    pub fn new(name: &str, shards: usize, is_table: bool) -> Self {
        let mut stream = Self {
            name: name.into(),
            is_table,
            is_disabled: false,
            created: 0,
            shards: Vec::new(),
            consumers: BTreeMap::new(),
            counter: 0,
        };
        let count = shards as u128;
        let width = u128::MAX / shards.max(1) as u128;
        for index in 0..count {
            stream.add(index * width..=if index + 1 == count { u128::MAX } else { (index + 1) * width - 1 }, &[]);
        }
        stream
    }

    pub fn arn(&self) -> String {
        if self.is_table {
            format!("arn:aws:dynamodb:us-east-1:123456789012:table/{}/stream/2026-01-01T00:00:00.000", self.name)
        } else {
            format!("arn:aws:kinesis:us-east-1:123456789012:stream/{}", self.name)
        }
    }

    pub fn sequence(&self, number: u64) -> String {
        format!("{SEQUENCE_PREFIX}{number:0width$}", width = if self.is_table { 22 } else { 53 })
    }

    pub fn number(&self, sequence: &str) -> Option<u64> {
        sequence.strip_prefix(SEQUENCE_PREFIX)?.parse().ok().filter(|number| self.sequence(*number) == sequence)
    }

    fn next_number(&mut self) -> u64 {
        self.counter += 2;
        self.counter
    }

    fn add(&mut self, range: RangeInclusive<u128>, parents: &[usize]) {
        let index = self.shards.len();
        let shard = Shard {
            id: if self.is_table {
                format!("shardId-{:020}-{:08x}", 1_767_225_600_000 + index, (index as u32).wrapping_mul(0x9e37_79b9))
            } else {
                format!("shardId-{index:012}")
            },
            range,
            parents: parents.iter().map(|parent| self.shards[*parent].id.clone()).collect(),
            first: self.next_number(),
            last: None,
            records: Vec::new(),
            trimmed: 0,
            is_listed: true,
            is_gone: false,
            empty_pages: 0,
            polls: VecDeque::new(),
            in_debt_until: Instant::now(),
            subscribed: BTreeMap::new(),
        };
        self.shards.push(shard);
    }

    pub fn find(&self, id: &str) -> Answer<usize> {
        let index = self.shards.iter().position(|shard| shard.id == id && shard.is_listed && !shard.is_gone);
        index.ok_or_else(|| Refusal::not_found(format_args!("Shard {id} in stream {}", self.name)))
    }

    pub fn open_shard_of(&self, hash: u128) -> Answer<usize> {
        let index = self.shards.iter().position(|shard| shard.last.is_none() && shard.range.contains(&hash));
        index.ok_or_else(|| Refusal::invalid("No open shard serves the key"))
    }

    fn open_range(&self, index: usize) -> Answer<RangeInclusive<u128>> {
        let open = self.shards.get(index).filter(|shard| shard.last.is_none());
        open.map(|shard| shard.range.clone()).ok_or_else(|| Refusal::invalid(format!("Shard {index} is not open")))
    }

    /// Gives the shard's id and the record's sequence number.
    pub fn put(
        &mut self,
        shard: Option<usize>,
        key: Option<&str>,
        data: &[u8],
        arrival: i64,
    ) -> Answer<(String, String)> {
        if data.len() > LARGEST_RECORD || key.is_some_and(|key| !(1..=256).contains(&key.chars().count())) {
            return Err(Refusal::new("ValidationException", "A key has 1 to 256 characters, and data at most 10 MiB"));
        }
        let index = shard
            .map_or_else(|| self.open_shard_of(u128::from_be_bytes(Md5::digest(key.unwrap_or_default()).into())), Ok)?;
        self.open_range(index)?;
        let number = self.next_number();
        self.shards[index].records.push(Stored { number, key: key.map(Into::into), data: data.into(), arrival });
        Ok((self.shards[index].id.clone(), self.sequence(number)))
    }

    pub fn disable(&mut self) {
        self.is_disabled = true;
        let last = self.next_number();
        for shard in &mut self.shards {
            shard.last = shard.last.or(Some(last));
        }
    }

    pub fn split(&mut self, index: usize, at: Option<u128>) -> Answer<()> {
        let (start, end) = self.open_range(index)?.into_inner();
        let at = Some(at.unwrap_or(start.midpoint(end) + 1)).filter(|at| start < *at && *at <= end);
        let at = at.ok_or_else(|| Refusal::invalid("NewStartingHashKey lies outside the shard"))?;
        self.shards[index].last = Some(self.next_number());
        self.add(start..=at - 1, &[index]);
        self.add(at..=end, &[index]);
        Ok(())
    }

    /// In the order of their ranges.
    pub fn open_shards(&self) -> Vec<usize> {
        let mut open: Vec<_> = (0..self.shards.len()).filter(|index| self.shards[*index].last.is_none()).collect();
        open.sort_by_key(|index| *self.shards[*index].range.start());
        open
    }

    /// Splits at the bounds of `count` even ranges, and then merges within each, as the service does.
    pub fn rescale(&mut self, count: usize) -> Answer<()> {
        /// Bounds that differ only by rounding count as the same.
        const ROUNDING: u128 = 1 << 32;
        let width = u128::MAX / count as u128;
        for bound in (1..count as u128).map(|index| index * width) {
            let shard = self.open_shard_of(bound + ROUNDING)?;
            if *self.shards[shard].range.start() < bound - ROUNDING {
                self.split(shard, Some(bound))?;
            }
        }
        let slot = |index: &usize| self.shards[*index].range.start().saturating_add(ROUNDING) / width;
        let groups: Vec<Vec<_>> =
            self.open_shards().chunk_by(|left, right| slot(left) == slot(right)).map(Vec::from).collect();
        for group in groups {
            let mut merged = group[0];
            for next in &group[1..] {
                self.merge(&[merged, *next])?;
                merged = self.shards.len() - 1;
            }
        }
        Ok(())
    }

    pub fn merge(&mut self, parents: &[usize]) -> Answer<()> {
        let mut ranges = parents.iter().map(|index| self.open_range(*index)).collect::<Answer<Vec<_>>>()?;
        ranges.sort_by_key(|range| *range.start());
        if !ranges.windows(2).all(|pair| pair[0].end().checked_add(1) == Some(*pair[1].start())) {
            return Err(Refusal::invalid("The shards are not adjacent"));
        }
        for index in parents.iter() {
            self.shards[*index].last = Some(self.next_number());
        }
        self.add(*ranges[0].start()..=*ranges[ranges.len() - 1].end(), parents);
        Ok(())
    }
}
