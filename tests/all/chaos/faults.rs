//! All that a process touches passes its power switch, and may fail while the weather is stormy.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use shardmux::dmux::{Cause, Failure, Sideline, Sink};
use shardmux::{
    Assigner, Event, Listing, ReadError, ReadFrom, Reading, Record, RecordPublisher, Shard, ShardAssigner, ShardReader,
};
use shardmux::{StateStore, Storage, StoreSideline, Subtask, async_trait};
use tokio::time::{Instant, sleep, sleep_until};

use super::archive::Lake;
use super::checker::{Checker, Identity, Witness};
use super::job::Bug;
use super::table::Table;
use crate::support::memory::{MemoryStorage, MemoryStream, shard_id};
use crate::support::ms;
use crate::support::orders::{Pair, pair};

pub struct World {
    pub stream: MemoryStream,
    pub storage: MemoryStorage,
    pub checker: Mutex<Checker>,
    /// The sink rejects these until they are cured.
    pub poison: Mutex<BTreeSet<Pair>>,
    pub sink_down_until: Mutex<Instant>,
    pub sink_hangs_until: Mutex<Instant>,
    /// Reads get neither an answer nor an error.
    pub reads_hang_until: Mutex<Instant>,
    /// The sink blames every record, as it does when a token has expired.
    pub refusing_until: Mutex<Instant>,
    pub store_down_until: Mutex<Instant>,
    /// Reads often come back before writes.
    pub writes_down_until: Mutex<Instant>,
    pub bug: Option<Bug>,
    pub is_fleet: bool,
    pub lake: Lake,
    /// With one, the job writes to nothing else.
    pub table: Option<Table>,
    pub destination: Mutex<Destination>,
    pub is_stormy: AtomicBool,
}

#[derive(Clone, Copy)]
pub struct Destination {
    /// The job writes to the lake instead of the keyed sink.
    pub is_archive: bool,
    pub switched_at: Option<i64>,
}

impl World {
    pub fn is_archiving(&self) -> bool {
        self.destination.lock().is_archive
    }

    pub fn table(&self) -> &Table {
        self.table.as_ref().unwrap()
    }

    pub fn switch_sink(&self, is_archive: bool) {
        *self.destination.lock() = Destination { is_archive, switched_at: Some(self.stream.now()) };
    }

    /// What a process with a planted bug stores in place of `body`.
    pub fn as_stored(&self, body: Vec<u8>) -> Vec<u8> {
        let (right, wrong) = match self.bug {
            Some(Bug::MarksTooSoon) => ("\"settled_before\": ", "\"settled_before\": 2"),
            Some(Bug::ForgetsSettledRanges) => ("\"settled\"", "\"forgotten\""),
            Some(Bug::HidesStalls) => ("\"stall", "\"hidden"),
            Some(Bug::ForgetsTheSwitch) => ("\"until\": 1", "\"until\": -1"),
            _ => return body,
        };
        String::from_utf8(body).unwrap().replace(right, wrong).into()
    }

    pub fn set_stormy(&self, is_stormy: bool) {
        self.is_stormy.store(is_stormy, Relaxed);
    }

    pub fn trouble_for(&self, millis: u64) {
        self.checker.lock().trouble(self.stream.now() + millis as i64);
    }

    pub fn chance(&self, percent: u8) -> bool {
        self.is_stormy.load(Relaxed) && fastrand::u8(..100) < percent
    }
}

#[derive(Default)]
pub struct Power {
    is_off: AtomicBool,
    frozen_until: Mutex<Option<Instant>>,
    /// This process alone cannot reach the store.
    cut_off_until: Mutex<Option<Instant>>,
    /// Counts down before and after each store request.
    fuse: Mutex<Option<u64>>,
    pub last_read: Mutex<Option<Instant>>,
}

impl Power {
    pub fn cut(&self) {
        self.is_off.store(true, Relaxed);
    }

    pub fn cut_after(&self, half_requests: u64) {
        *self.fuse.lock() = Some(half_requests);
    }

    pub fn is_off(&self) -> bool {
        self.is_off.load(Relaxed)
    }

    pub fn freeze(&self, millis: u64) {
        *self.frozen_until.lock() = Some(Instant::now() + ms(millis));
    }

    pub fn cut_off(&self, millis: u64) {
        *self.cut_off_until.lock() = Some(Instant::now() + ms(millis));
    }

    fn is_cut_off(&self) -> bool {
        Some(Instant::now()) < *self.cut_off_until.lock()
    }

    pub async fn pass(&self, most_millis: u64) {
        sleep(ms(fastrand::u64(..=most_millis))).await;
        let frozen_until = *self.frozen_until.lock();
        if let Some(thaw) = frozen_until {
            sleep_until(thaw).await;
        }
        if self.is_off() {
            std::future::pending().await
        }
    }

    async fn pass_store(&self) {
        match &mut *self.fuse.lock() {
            Some(0) => self.cut(),
            Some(left) => *left -= 1,
            None => {}
        }
        self.pass(15).await;
    }
}

/// One process's view of the stream, the store and the sink.
#[derive(Clone)]
pub struct Wiring {
    pub world: Arc<World>,
    pub power: Arc<Power>,
    pub subtask: Subtask,
    pub witness: Arc<Mutex<Witness>>,
    /// A replay whose store fails repeats as if it had crashed.
    pub has_sound_store: bool,
    /// With [`Bug::FencesNobody`], the fences that this process believes it has written.
    pub imagined: MemoryStorage,
    /// Its id in a fleet, as its beats show it.
    pub member: Arc<OnceLock<String>>,
    /// With [`Bug::MixesGenerations`], the label of all its batches.
    pub first_generation: Arc<OnceLock<u64>>,
}

impl Wiring {
    pub fn store(&self) -> StateStore {
        StateStore::new("chaos", self.clone())
    }

    fn index_of(&self, shard: &Shard) -> u32 {
        let parallelism = self.subtask.parallelism();
        (Assigner::Hash.assign(shard, parallelism) % u64::from(parallelism)) as u32
    }

    /// The member that the last snapshot of the shard's index names.
    fn holder_of(&self, shard: &Shard) -> Option<String> {
        let folder = format!("subtasks/{}/", self.index_of(shard));
        let objects = self.world.storage.0.lock();
        let (_, last) = objects.by_name.range(format!("{folder}0")..format!("{folder}:")).next_back()?;
        serde_json::from_slice::<serde_json::Value>(last).unwrap()["member"].as_str().map(Into::into)
    }

    pub async fn request_to_sink<R>(&self, request: impl FnOnce() -> R) -> anyhow::Result<R> {
        self.power.pass(2).await;
        anyhow::ensure!(Instant::now() >= *self.world.sink_down_until.lock(), "the sink is down");
        let outcome = request();
        self.power.pass(2).await;
        anyhow::ensure!(!self.world.chance(1), "the sink's answer was lost");
        Ok(outcome)
    }

    async fn request<R>(&self, request: impl Future<Output = anyhow::Result<R>>) -> anyhow::Result<R> {
        let fails = || {
            let is_down =
                self.world.chance(2) || self.power.is_cut_off() || Instant::now() < *self.world.store_down_until.lock();
            (is_down && !self.has_sound_store).then(|| self.world.trouble_for(0)).is_some()
        };
        self.power.pass_store().await;
        anyhow::ensure!(!fails(), "the store refused");
        let outcome = request.await;
        self.power.pass_store().await;
        anyhow::ensure!(!fails(), "the store's answer was lost");
        outcome
    }
}

#[async_trait]
impl Storage for Wiring {
    async fn create(&self, name: &str, body: Vec<u8>) -> anyhow::Result<bool> {
        if let Some(stem) = name.strip_prefix("members/") {
            self.member.get_or_init(|| stem[..12].into());
            if self.world.bug == Some(Bug::DeliversWithoutBeats) && self.power.is_cut_off() {
                return Ok(true);
            }
        }
        let body = if name.starts_with("job/") { body } else { self.world.as_stored(body) };
        if self.world.bug == Some(Bug::FencesNobody) && String::from_utf8_lossy(&body).contains("\"retired\"") {
            // It outranks all that the peer writes, so this process takes the peer for stopped from now on.
            let mut fence: serde_json::Value = serde_json::from_slice(&body)?;
            fence["id"] = 1_000_000.into();
            let name = format!("subtasks/{}/{:020}.json", fence["subtask"], 1_000_000);
            return self.imagined.create(&name, fence.to_string().into()).await.map(|_| false);
        }
        if !self.has_sound_store && Instant::now() < *self.world.writes_down_until.lock() {
            self.power.pass_store().await;
            self.world.trouble_for(0);
            anyhow::bail!("the store takes no writes");
        }
        self.world.checker.lock().stored(&body);
        if !self.has_sound_store && !self.power.is_cut_off() && self.world.chance(1) {
            let (storage, name) = (self.world.storage.clone(), name.to_owned());
            let delay = ms(fastrand::u64(..3000));
            self.world.trouble_for(3000);
            tokio::spawn(async move {
                sleep(delay).await;
                storage.create(&name, body).await
            });
            self.power.pass(0).await;
            anyhow::bail!("the write timed out, and will land later");
        }
        let outcome = self.request(self.world.storage.create(name, body)).await;
        tracing::debug!("{} {:?} creates {name}: {:?}", self.world.stream.now(), self.subtask, outcome.as_ref().ok());
        outcome
    }

    async fn read(&self, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let body = self.request(self.world.storage.read(name)).await?.or(self.imagined.read(name).await?);
        // A command reads its own writes back, so it must see the job's record as it is.
        let is_command_running = self.world.checker.lock().fenced_until == i64::MAX;
        let is_misread = name.starts_with("job/") && !is_command_running;
        Ok(body.map(|body| if is_misread { self.world.as_stored(body) } else { body }))
    }

    async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        let mut names = self.request(self.world.storage.list(folder)).await?;
        if self.world.bug == Some(Bug::SeesNoPeers) && folder == "members" {
            names.retain(|name| self.member.get().is_some_and(|id| name.contains(id)));
        }
        Ok([names, self.imagined.list(folder).await?].concat())
    }

    async fn delete(&self, name: &str) -> anyhow::Result<()> {
        self.request(self.world.storage.delete(name)).await
    }
}

#[async_trait]
impl RecordPublisher for Wiring {
    fn stream(&self) -> &str {
        "orders"
    }

    async fn list(&self) -> Result<Listing, ReadError> {
        self.power.pass(30).await;
        if self.world.chance(10) {
            return Err(ReadError::throttled("rate exceeded"));
        }
        let listing = self.world.stream.listing();
        self.power.pass(30).await;
        if self.world.is_fleet {
            return Ok(listing);
        }
        let (index, parallelism) = (self.subtask.index(), self.subtask.parallelism());
        let owned = listing
            .shards
            .iter()
            .filter(|shard| Assigner::Hash.assign(shard, parallelism) % u64::from(parallelism) == u64::from(index));
        let (owned, wiring): (Vec<_>, _) = (owned.map(|shard| shard.number() as usize).collect(), self.clone());
        // A watermark may be on its way to the sink just now.
        tokio::spawn(async move {
            sleep(ms(1)).await;
            let watermark = wiring.world.checker.lock().highest_watermark(index);
            for shard in owned {
                wiring.witness.lock().adopted_at.entry(shard).or_insert(watermark);
            }
        });
        Ok(listing)
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        Box::new(Reader {
            wiring: self.clone(),
            shard: shard.number() as usize,
            id: fastrand::u64(..),
            is_stranded: false,
            throttled_polls: 0,
        })
    }
}

struct Reader {
    wiring: Wiring,
    shard: usize,
    id: u64,
    /// Its iterator gives only empty pages, as one from an expired record can.
    is_stranded: bool,
    /// A neighbour takes the next so many calls.
    throttled_polls: u32,
}

#[async_trait]
impl ShardReader for Reader {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        let Wiring { world, power, .. } = &self.wiring;
        let hangs_until = *world.reads_hang_until.lock();
        if hangs_until > Instant::now() {
            sleep_until(hangs_until).await;
        }
        power.pass(40).await;
        *power.last_read.lock() = Some(Instant::now());
        world.checker.lock().read(self.shard, self.id, world.stream.now());
        if world.chance(8) {
            return Err(if fastrand::bool() {
                ReadError::throttled("rate exceeded")
            } else {
                ReadError::transient("the iterator expired")
            });
        }
        if world.chance(1) {
            self.throttled_polls = fastrand::u32(..5);
        }
        if let Some(left) = self.throttled_polls.checked_sub(1) {
            self.throttled_polls = left;
            return Err(ReadError::throttled("a neighbour has the calls"));
        }
        let mut reading = Reading::default();
        self.is_stranded = matches!(from, ReadFrom::After(_)) && (self.is_stranded || world.chance(1));
        if self.is_stranded {
            reading.lag = world.stream.contents.lock().retention;
            return Ok(reading);
        }
        reading.lag = ms(1000);
        if !world.chance(5) {
            reading = world.stream.read(self.shard, from, limit.min(fastrand::usize(1..40)))?;
        }
        power.pass(40).await;
        Ok(reading)
    }
}

impl Sink<Record> for Wiring {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let (world, pairs): (_, Vec<_>) = (&self.world, records.iter().map(pair).collect());
        // A request names the generation once, as the HTTP sink's header does.
        let mut generation = records[0].raw().generation();
        if world.bug == Some(Bug::MixesGenerations) {
            generation = *self.first_generation.get_or_init(|| generation);
        }
        for record in records {
            let identity = Identity { generation, shard: record.raw().shard().number(), offset: record.raw().offset() };
            world.checker.lock().named(identity, pair(record));
        }
        if let Some(member) = self.member.get()
            && !self.power.is_off()
        {
            for record in records {
                let holder = self.holder_of(record.raw().shard());
                world.checker.lock().started(member, holder, world.stream.now());
            }
        }
        self.power.pass(0).await;
        for (index, pair) in pairs.iter().enumerate() {
            world.checker.lock().sent(pair, &pairs[..index]);
        }
        let answers_at = Instant::now() + ms(fastrand::u64(..if world.chance(3) { 1500 } else { 30 }));
        let hangs_until = *world.sink_hangs_until.lock();
        sleep_until(answers_at.max(hangs_until)).await;
        tracing::debug!("{} {:?} sends {pairs:?}", world.stream.now(), self.subtask);
        let outcome = match () {
            () if Instant::now() < *world.refusing_until.lock() => {
                Err(Failure::retry("401").after(ms(fastrand::u64(..500))))
            }
            () if Instant::now() < *world.sink_down_until.lock() || world.chance(3) => Err(Failure::outage("down")),
            () if pairs.iter().any(|pair| world.poison.lock().contains(pair)) => Err(Failure::reject("poison")),
            () if world.chance(5) => {
                Err(if fastrand::bool() { Failure::retry("flaky") } else { Failure::timeout("slow") })
            }
            () => Ok(()),
        };
        pairs
            .iter()
            .filter(|_| outcome.is_ok())
            .for_each(|pair| world.checker.lock().accepted(pair, world.stream.now()));
        self.power.pass(0).await;
        outcome
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        if let (Event::Watermark { subtask, timestamp, .. }, false) = (event, self.power.is_off()) {
            // Indexes come and go in a fleet. Every member has listed the first two shards before it had any.
            let mut of_member = Witness::default();
            of_member.adopted_at.extend(
                [0, 1]
                    .into_iter()
                    .filter(|shard| self.index_of(&Shard::new("orders", &shard_id(*shard))) == subtask.index())
                    .map(|shard| (shard, i64::MIN)),
            );
            let mut fixed = self.witness.lock();
            self.world.checker.lock().watermark(
                subtask.index(),
                if self.world.is_fleet { &mut of_member } else { &mut fixed },
                *timestamp,
                &self.world.stream,
            );
        }
        Ok(())
    }
}

/// Tells the checker what the sideline says it has stored.
pub struct WatchedSideline(pub StoreSideline, pub Arc<World>);

#[async_trait]
impl Sideline<Record> for WatchedSideline {
    fn is_parked(&self, record: &Record) -> bool {
        self.0.is_parked(record)
    }

    fn parked_keys(&self) -> usize {
        Sideline::<Record>::parked_keys(&self.0)
    }

    async fn park(&self, record: &Record, cause: &Cause) -> shardmux::Result<()> {
        if self.1.bug != Some(Bug::SidelineStoresNothing) {
            self.0.park(record, cause).await?;
        }
        self.1.checker.lock().parked(pair(record));
        Ok(())
    }

    async fn follow(&self, records: &[Record]) -> shardmux::Result<usize> {
        let count = self.0.follow(records).await?;
        for record in &records[..count] {
            self.1.checker.lock().parked(pair(record));
        }
        Ok(count)
    }

    async fn refresh(&self, batch: &[Record]) -> shardmux::Result<()> {
        self.0.refresh(batch).await
    }
}
