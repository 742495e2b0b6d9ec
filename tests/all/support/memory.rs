//! A stream, a store and a sink in memory, for tests on virtual time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shardmux::dmux::{Failure, Sink};
use shardmux::{
    Event, Listing, ReadError, ReadFrom, Reading, Record, RecordPublisher, Shard, ShardReader, Storage, async_trait,
};
use tokio::time::{Instant, sleep};

use super::orders::{Pair, Written, pair};

const EPOCH: i64 = 1_800_000_000_000;
const POINTS: u64 = 1 << 16;

#[derive(Clone)]
pub struct Stored {
    pub sequence: u64,
    pub key: String,
    pub data: Vec<u8>,
    pub arrival: i64,
}

pub struct MemoryShard {
    pub range: Range<u64>,
    parents: Vec<usize>,
    pub is_open: bool,
    pub is_expired: bool,
    pub records: Vec<Stored>,
}

pub struct Contents {
    pub shards: Vec<MemoryShard>,
    pub written: Written,
    pub page_records: usize,
    pub retention: Duration,
    pub is_unreadable: bool,
    pub records_served: usize,
    /// Starts near a change of length, where comparing digits as text goes wrong.
    sequence: u64,
}

#[derive(Clone)]
pub struct MemoryStream {
    pub contents: Arc<Mutex<Contents>>,
    began: Instant,
}

pub fn shard_id(index: usize) -> String {
    format!("shardId-{index:012}")
}

impl MemoryStream {
    pub fn new(shards: u64) -> Self {
        let contents = Contents {
            shards: Vec::new(),
            written: Written::default(),
            page_records: 10_000,
            retention: Duration::from_hours(24),
            is_unreadable: false,
            records_served: 0,
            sequence: 900,
        };
        let stream = Self { contents: Arc::new(Mutex::new(contents)), began: Instant::now() };
        for index in 0..shards {
            stream.add(index * POINTS / shards..(index + 1) * POINTS / shards, &[]);
        }
        stream
    }

    pub fn now(&self) -> i64 {
        EPOCH + self.began.elapsed().as_millis() as i64
    }

    fn add(&self, range: Range<u64>, parents: &[usize]) {
        let shards = &mut self.contents.lock().shards;
        for parent in parents.iter() {
            shards[*parent].is_open = false;
        }
        shards.push(MemoryShard {
            range,
            parents: parents.into(),
            is_open: true,
            is_expired: false,
            records: Vec::new(),
        });
    }

    /// The open shards, in the order of their ranges.
    pub fn open(&self) -> Vec<usize> {
        let shards = &self.contents.lock().shards;
        let mut open: Vec<_> = (0..shards.len()).filter(|index| shards[*index].is_open).collect();
        open.sort_by_key(|index| shards[*index].range.start);
        open
    }

    fn range(&self, shard: usize) -> Range<u64> {
        self.contents.lock().shards[shard].range.clone()
    }

    pub fn split(&self, shard: usize) {
        let Range { start, end } = self.range(shard);
        self.add(start..start.midpoint(end), &[shard]);
        self.add(start.midpoint(end)..end, &[shard]);
    }

    pub fn merge(&self, lower: usize, upper: usize) {
        self.add(self.range(lower).start..self.range(upper).end, &[lower, upper]);
    }

    pub fn reshard_at_random(&self) {
        let open = self.open();
        let place = fastrand::usize(..open.len());
        match open.get(place + 1) {
            Some(next) if open.len() > 4 || fastrand::bool() => self.merge(open[place], *next),
            _ => self.split(open[place]),
        }
    }

    pub fn expire(&self, shard: usize) {
        self.contents.lock().shards[shard].is_expired = true;
    }

    pub fn shard_of(&self, key: &str) -> usize {
        let point =
            key.bytes().fold(7u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15)) >> 48;
        self.open().into_iter().find(|shard| self.range(*shard).contains(&point)).unwrap()
    }

    /// Adds the key's next record, with `time` as its field `t`.
    pub fn put_in(&self, shard: usize, key: &str, time: i64) {
        let (contents, arrival) = (&mut *self.contents.lock(), self.now());
        let mut data = contents.written.next(key);
        data["t"] = time.into();
        contents.sequence += 3;
        contents.shards[shard].records.push(Stored {
            sequence: contents.sequence,
            key: key.into(),
            data: data.to_string().into(),
            arrival,
        });
    }

    /// Adds fields to the shard's last record, or replaces them.
    pub fn amend(&self, shard: usize, fields: serde_json::Value) {
        let contents = &mut *self.contents.lock();
        let data = &mut contents.shards[shard].records.last_mut().unwrap().data;
        let mut object: serde_json::Map<_, _> = serde_json::from_slice(data).unwrap();
        object.extend(fields.as_object().unwrap().clone());
        *data = serde_json::to_vec(&object).unwrap();
    }

    pub fn put(&self, key: &str) {
        self.put_in(self.shard_of(key), key, self.now());
    }

    pub fn write(&self, count: usize, keys: usize) {
        for index in 0..count {
            self.put(&format!("k{}", index % keys));
        }
    }

    pub fn written(&self) -> Written {
        self.contents.lock().written.clone()
    }

    pub fn listing(&self) -> Listing {
        let contents = self.contents.lock();
        let listed =
            contents.shards.iter().enumerate().filter(|(_, shard)| !shard.is_expired).map(|(index, stored)| {
                let shard = stored.parents.iter().fold(Shard::new("orders", &shard_id(index)), |shard, parent| {
                    shard.with_parent(&shard_id(*parent))
                });
                if stored.is_open { shard } else { shard.closed() }
            });
        let mut listing = Listing::new(listed.collect(), self.now() / 1000 * 1000);
        listing.retention = Some(contents.retention);
        listing
    }

    pub fn read(&self, shard: usize, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        let mut contents = self.contents.lock();
        let stored = Some(&contents.shards[shard])
            .filter(|stored| !stored.is_expired && !contents.is_unreadable)
            .ok_or_else(|| ReadError::transient("no such shard"))?;
        let start = stored.records.partition_point(|record| match from {
            ReadFrom::Start => false,
            ReadFrom::Time(time) => record.arrival < *time,
            ReadFrom::At(sequence) => record.sequence < sequence.as_str().parse().unwrap(),
            ReadFrom::After(sequence) => record.sequence <= sequence.as_str().parse().unwrap(),
        });
        let (end, mut reading) =
            (stored.records.len().min(start + limit.min(contents.page_records)), Reading::default());
        for record in &stored.records[start..end] {
            reading.push(
                &record.sequence.to_string().parse().unwrap(),
                Some(&record.key),
                &record.data,
                record.arrival,
            );
        }
        match stored.records.get(end) {
            Some(unread) => reading.lag = super::ms((self.now() - unread.arrival).max(1) as u64),
            None => reading.is_end = !stored.is_open,
        }
        contents.records_served += end - start;
        Ok(reading)
    }
}

struct MemoryReader(MemoryStream, usize);

#[async_trait]
impl RecordPublisher for MemoryStream {
    fn stream(&self) -> &str {
        "orders"
    }

    async fn list(&self) -> Result<Listing, ReadError> {
        Ok(self.listing())
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        Box::new(MemoryReader(self.clone(), shard.number() as usize))
    }
}

#[async_trait]
impl ShardReader for MemoryReader {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        self.0.read(self.1, from, limit)
    }
}

#[derive(Default)]
pub struct Objects {
    pub by_name: BTreeMap<String, Vec<u8>>,
    /// The verb and name of each request.
    pub requests: Vec<(&'static str, String)>,
    pub bytes_written: usize,
    /// Requests for names that start with this fail.
    pub failing: Option<&'static str>,
    /// Listings show nothing, as those of a folder that is gone do.
    pub lists_nothing: bool,
}

#[derive(Clone, Default)]
pub struct MemoryStorage(pub Arc<Mutex<Objects>>);

impl MemoryStorage {
    pub fn store(&self) -> shardmux::StateStore {
        shardmux::StateStore::new("test store", self.clone())
    }

    fn request<R>(
        &self,
        verb: &'static str,
        name: &str,
        act: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> R,
    ) -> anyhow::Result<R> {
        let mut objects = self.0.lock();
        objects.requests.push((verb, name.into()));
        anyhow::ensure!(!objects.failing.is_some_and(|prefix| name.starts_with(prefix)), "the store is down");
        Ok(act(&mut objects.by_name))
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().by_name.values().map(Vec::len).sum()
    }
}

#[async_trait]
impl Storage for MemoryStorage {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        self.0.lock().bytes_written += body.len();
        self.request("create", name, |objects| {
            !objects.contains_key(name) && objects.insert(name.into(), body).is_none()
        })
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        self.request("read", name, |objects| objects.get(name).cloned())
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let (prefix, is_shown) = (format!("{folder}/"), !self.0.lock().lists_nothing);
        self.request("list", folder, |objects| {
            objects.keys().filter(|name| is_shown && name.starts_with(&prefix)).cloned().collect()
        })
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.request("delete", name, |objects| drop(objects.remove(name)))
    }
}

type Answer = Box<dyn FnMut(&Pair) -> (Duration, Result<(), Failure>) + Send>;

#[derive(Default)]
pub struct Collected {
    pub tried: Vec<Pair>,
    pub taken: Vec<Pair>,
    pub events: Vec<Event>,
    answer: Option<Answer>,
}

/// Takes every record at once, unless it is told how long to take and what to answer.
#[derive(Clone, Default)]
pub struct Collector(pub Arc<Mutex<Collected>>);

impl Collector {
    pub fn answer(&self, answer: impl FnMut(&Pair) -> (Duration, Result<(), Failure>) + Send + 'static) {
        self.0.lock().answer = Some(Box::new(answer));
    }

    pub fn taken(&self) -> Vec<Pair> {
        self.0.lock().taken.clone()
    }

    pub async fn until_taken(&self, count: usize) {
        super::until(&format!("{count} records"), || self.0.lock().taken.len() >= count).await;
    }

    async fn take(&self, pair: Pair) -> Result<(), Failure> {
        self.0.lock().tried.push(pair.clone());
        let (delay, outcome) = self.0.lock().answer.as_mut().map_or((Duration::ZERO, Ok(())), |answer| answer(&pair));
        if !delay.is_zero() {
            sleep(delay).await;
        }
        outcome.inspect(|()| self.0.lock().taken.push(pair))
    }
}

impl<T: Send + Sync> Sink<Record<T>> for Collector {
    async fn consume(&mut self, record: &Record<T>) -> Result<(), Failure> {
        self.take(pair(record)).await
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        self.0.lock().events.push(event.clone());
        Ok(())
    }
}

impl Sink<Pair> for Collector {
    async fn consume(&mut self, pair: &Pair) -> Result<(), Failure> {
        self.take(pair.clone()).await
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        self.0.lock().events.push(event.clone());
        Ok(())
    }
}
