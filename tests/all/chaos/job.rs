//! The job's processes, and the operator who starts, stops, kills and rescales them.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use shardmux::FetcherBuilder;
use shardmux::dmux::{BatchId, DistributorType, Dmux, DmuxHandle, DmuxSettings, Flow, SidelineSettings, Source};
use shardmux::sink::AnySink;
use shardmux::test_support;
use shardmux::{
    DecodeStep, ErrorKind, Event, Fetcher, FleetSettings, Lineage, RawRecord, Record, Selection, SnapshotSettings,
    SourceSettings, StoreSideline, Subtask, WatermarkSettings,
};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::archive::{Files, Lake};
use super::checker::Checker;
use super::commands;
use super::faults::{Destination, Power, WatchedSideline, Wiring, World};
use super::table::{Connection, Table};
use crate::support::memory::{MemoryStorage, MemoryStream};
use crate::support::ms;

const SHOWN_WITHIN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    StoresFetchedPosition,
    IgnoresLineage,
    IgnoresKeys,
    WatermarkRunsAhead,
    ForgetsSettledRanges,
    SidelineStoresNothing,
    /// A silent peer's shards are taken without its knowledge.
    FencesNobody,
    /// A member that is cut off believes that its beats are stored.
    DeliversWithoutBeats,
    /// A member takes all others for dead.
    SeesNoPeers,
    OverwritesFiles,
    /// A refused write of a file counts as stored.
    TrustsATakenName,
    /// A file is taken to end with its first record.
    MisreadsEnds,
    /// A shard claims to be settled far ahead.
    MarksTooSoon,
    /// Records of two generations go under one generation's label.
    MixesGenerations,
    /// An archive does not know that earlier records went to another sink.
    ForgetsTheSwitch,
    /// A commit lands wherever the positions stand.
    ComparesNoPosition,
    /// A child's first commit does not check its parents' ends.
    ComparesNoParent,
    /// Rows and positions go in two commits.
    CommitsRowsApart,
    /// The positions outlive a restore of the rows.
    HidesARestore,
    /// Staged rows that were given up go into the next commit.
    KeepsDiscardedRows,
    /// Snapshots do not say that a shard stands still.
    HidesStalls,
}

/// The sink that a job begins with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SinkKind {
    Keyed,
    Archive,
    Table,
    /// A table that takes its rows before their commit, as Iceberg does.
    StagingTable,
}

pub struct Process {
    wiring: Wiring,
    stage: Arc<OnceLock<DmuxHandle>>,
    pub task: JoinHandle<shardmux::Result<()>>,
}

pub struct Job {
    pub world: Arc<World>,
    crashes: bool,
    /// The operator also resets the job and switches its sink.
    pub has_commands: bool,
    command: Option<JoinHandle<()>>,
    pub parallelism: u32,
    /// The number of processes that a fleet should have. They are keyed by a number that is no index.
    members: u32,
    settings: Settings,
    processes: BTreeMap<u32, Process>,
    replay: Option<(Arc<Power>, JoinHandle<shardmux::Result<u64>>)>,
    failure: Option<String>,
}

#[derive(Clone)]
struct Settings {
    source: SourceSettings,
    watermarks: WatermarkSettings,
    snapshots: SnapshotSettings,
    dmux: DmuxSettings,
}

impl Settings {
    fn at_random(bug: Option<Bug>) -> Self {
        let (mut source, mut watermarks, mut snapshots) =
            (SourceSettings::default(), WatermarkSettings::default(), SnapshotSettings::default());
        (source.discovery_interval, source.max_buffer) = (ms(1000), [4 << 10, 32 << 10, 1 << 20][fastrand::usize(..3)]);
        (watermarks.interval, watermarks.out_of_orderness, watermarks.idle_after) = (ms(300), ms(0), None);
        watermarks.max_lookahead = (fastrand::u8(..4) == 0).then(|| ms(10_000));
        (snapshots.interval, snapshots.max_age) = (ms(1000), ms(4000));
        let (mut dmux, mut sideline) = (DmuxSettings::with_size(fastrand::usize(1..8)), SidelineSettings::default());
        (sideline.retries, sideline.max_keys) = (2, 4);
        (dmux.batch_size, dmux.sideline) = ([1, 4][fastrand::usize(..2)], Some(sideline));
        dmux.distributor_type = [DistributorType::KeyOrdered, DistributorType::Hash][fastrand::usize(..2)];
        dmux.batch_per_key = [1, 3, 0][fastrand::usize(..3)];
        dmux.rate_limit = (fastrand::u8(..4) == 0).then_some(40.0);
        if fastrand::u8(..4) == 0 {
            source.decode = vec![DecodeStep::JsonValues];
        }
        match bug {
            Some(Bug::IgnoresLineage) => source.lineage = Lineage::Ignore,
            Some(Bug::IgnoresKeys) => dmux.distributor_type = DistributorType::RoundRobin,
            _ => {}
        }
        Self { source, watermarks, snapshots, dmux }
    }
}

impl Job {
    pub fn new(crashes: bool, is_fleet: bool, sink: SinkKind, bug: Option<Bug>) -> Self {
        let mut checker = Checker::default();
        checker.allows_repeats = crashes;
        checker.checks_only_loss = matches!(bug, Some(Bug::StoresFetchedPosition | Bug::SidelineStoresNothing));
        let world = World {
            stream: MemoryStream::new(2),
            storage: MemoryStorage::default(),
            checker: Mutex::new(checker),
            poison: Mutex::default(),
            sink_down_until: Mutex::new(Instant::now()),
            sink_hangs_until: Mutex::new(Instant::now()),
            reads_hang_until: Mutex::new(Instant::now()),
            refusing_until: Mutex::new(Instant::now()),
            store_down_until: Mutex::new(Instant::now()),
            writes_down_until: Mutex::new(Instant::now()),
            is_stormy: false.into(),
            is_fleet,
            lake: Lake::at_random(),
            table: matches!(sink, SinkKind::Table | SinkKind::StagingTable)
                .then(|| Table::at_random(sink == SinkKind::StagingTable)),
            destination: Mutex::new(Destination { is_archive: sink == SinkKind::Archive, switched_at: None }),
            bug,
        };
        let (parallelism, settings) = (fastrand::u32(1..if is_fleet { 7 } else { 5 }), Settings::at_random(bug));
        Self {
            world: Arc::new(world),
            crashes,
            has_commands: false,
            command: None,
            parallelism,
            members: fastrand::u32(1..5),
            settings,
            processes: BTreeMap::new(),
            replay: None,
            failure: None,
        }
    }

    pub fn steady(parallelism: u32) -> Self {
        Self { parallelism, ..Self::new(true, false, SinkKind::Keyed, None) }
    }

    fn wiring(&self, subtask: Subtask, has_sound_store: bool) -> Wiring {
        Wiring {
            world: self.world.clone(),
            power: Arc::default(),
            subtask,
            witness: Arc::default(),
            has_sound_store,
            imagined: MemoryStorage::default(),
            member: Arc::default(),
            first_generation: Arc::default(),
        }
    }

    /// Gives the process that had the index, which still runs.
    pub fn start(&mut self, index: u32) -> Option<Process> {
        let (wiring, stage) = (
            self.wiring(Subtask::new(index % self.parallelism, self.parallelism).unwrap(), false),
            Arc::<OnceLock<_>>::default(),
        );
        self.world.trouble_for(1000);
        let task = tokio::spawn(run(wiring.clone(), self.settings.clone(), stage.clone()));
        self.processes.insert(index, Process { wiring, stage, task })
    }

    /// Starts each subtask that has exited, as Kubernetes would.
    pub fn revive(&mut self) {
        for (index, process) in self.processes.extract_if(.., |_, process| process.task.is_finished()) {
            let outcome =
                futures_util::FutureExt::now_or_never(tokio::task::unconstrained(process.task)).unwrap().unwrap();
            let is_expected = |error: &shardmux::Error| match error.kind() {
                ErrorKind::Store => true,
                ErrorKind::Replaced | ErrorKind::DrainTimeout => self.crashes,
                ErrorKind::Settings => self.has_commands && error.to_string().contains("switch-sink"),
                _ => false,
            };
            if let Some(error) = outcome.err().filter(|error| !is_expected(error)) {
                self.failure.get_or_insert(format!("exit: subtask {index}: {error}"));
            }
        }
        for index in 0..self.wanted_processes() {
            if !self.processes.contains_key(&index) {
                self.start(index);
            }
        }
    }

    fn wanted_processes(&self) -> u32 {
        if self.world.is_fleet { self.members } else { self.parallelism }
    }

    pub fn power(&self, index: u32) -> Arc<Power> {
        self.processes[&index].wiring.power.clone()
    }

    pub fn kill(&mut self, index: u32) {
        let process = self.processes.remove(&index).unwrap();
        process.wiring.power.cut();
        process.task.abort();
    }

    pub async fn exit_of(&mut self, index: u32) -> shardmux::Result<()> {
        self.processes.remove(&index).unwrap().task.await.unwrap()
    }

    pub fn stop(&self, index: u32) {
        if let Some(stage) = self.processes[&index].stage.get().cloned() {
            tokio::spawn(async move { stage.stop().await });
        }
    }

    fn outdated(&self) -> Vec<u32> {
        self.processes
            .iter()
            .filter(|(index, process)| {
                process.wiring.subtask.parallelism() != self.parallelism || **index >= self.wanted_processes()
            })
            .map(|(index, _)| *index)
            .collect()
    }

    fn start_replay(&mut self) {
        if self.replay.as_ref().is_none_or(|(power, task)| power.is_off() || task.is_finished()) {
            self.replay = Some(self.spawn_replay());
        }
    }

    fn spawn_replay(&self) -> (Arc<Power>, JoinHandle<shardmux::Result<u64>>) {
        let wiring = self.wiring(Subtask::default(), !self.crashes);
        let sideline = StoreSideline::new(wiring.store(), &SidelineSettings::default());
        let settings = self.settings.dmux.clone();
        (
            wiring.power.clone(),
            tokio::spawn(async move { sideline.replay_with(&Selection::all(), wiring, &settings).await }),
        )
    }

    fn may_start_command(&self) -> bool {
        self.has_commands && self.command.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn operator(&self) -> Wiring {
        self.wiring(Subtask::default(), false)
    }

    pub fn disturb(&mut self) {
        let (world, index) = (self.world.clone(), *fastrand::choice(self.processes.keys()).unwrap());
        match fastrand::u8(..100) {
            0..6 => world.stream.reshard_at_random(),
            6..9 if world.is_fleet => self.members = fastrand::u32(1..5),
            6..9 => self.parallelism = fastrand::u32(1..5),
            9..20 => fastrand::choice(self.outdated()).into_iter().for_each(|index| self.stop(index)),
            20..24 => self.stop(index),
            24..28 => {
                let (stage, size) = (self.processes[&index].stage.get().cloned(), fastrand::usize(1..10));
                tokio::spawn(async move { stage?.resize(size).await.ok() });
            }
            28..34 => world.poison.lock().extend(world.stream.contents.lock().written.pairs.last().cloned()),
            34..37 => world.poison.lock().clear(),
            37..44 => self.start_replay(),
            44..46 => *world.sink_down_until.lock() = Instant::now() + ms(fastrand::u64(..4000)),
            63..65 => *world.refusing_until.lock() = Instant::now() + ms(fastrand::u64(..5000)),
            65..67 => {
                self.spawn_replay();
            }
            72..77 if world.table.is_some() => world.table().back_up(),
            77..80 if world.table.is_some() => world.table().restore(&world),
            _ if !self.crashes => {}
            46..50 => self.kill(index),
            50..53 => {
                let millis = fastrand::u64(..20_000);
                world.trouble_for(millis);
                self.power(index).freeze(millis);
            }
            53..56 if world.is_fleet => {
                let millis = fastrand::u64(..10_000);
                world.trouble_for(millis);
                self.power(index).cut_off(millis);
            }
            // The older process lives on until it finds that it is replaced.
            53..56 if index < self.parallelism => {
                self.start(index);
            }
            56..58 => *world.store_down_until.lock() = Instant::now() + ms(fastrand::u64(..8000)),
            61..63 => *world.writes_down_until.lock() = Instant::now() + ms(fastrand::u64(..12_000)),
            67..70 if self.may_start_command() => self.command = Some(tokio::spawn(commands::reset(self.operator()))),
            70..72 if self.may_start_command() && world.table.is_none() => {
                self.command = Some(tokio::spawn(commands::switch_sink(self.operator())));
            }
            58..61 => self.replay.iter().for_each(|(power, _)| power.cut()),
            _ => {}
        }
    }

    /// Ends the faults, finishes the rollout, and waits for every record.
    pub async fn calm_down(&mut self) -> Result<Vec<String>, String> {
        self.world.set_stormy(false);
        self.world.poison.lock().clear();
        // The rollout stands still for a while, in which every shard must come down to one reader.
        for _ in 0..30 {
            self.revive();
            sleep(ms(1000)).await;
        }
        self.deliver_the_rest().await
    }

    pub async fn deliver_the_rest(&mut self) -> Result<Vec<String>, String> {
        // After a switch only a later minute is sure to get its marker.
        self.world.stream.put("last");
        for _ in 0..400 {
            self.revive();
            for index in self.outdated() {
                self.stop(index);
            }
            self.start_replay();
            sleep(ms(1000)).await;
            let checker = self.world.checker.lock();
            checker.verdict().and(self.failure.clone().map_or(Ok(()), Err))?;
            if checker.missing(&self.world.stream).is_none() && self.unmarked().is_none() {
                return Ok(checker.trace.clone());
            }
        }
        match self.world.checker.lock().missing(&self.world.stream) {
            Some(missing) => Err(format!("lost or stalled: {missing:?} never came")),
            None => Err(format!("never marked: {:?}", self.unmarked())),
        }
    }

    /// The one case that needs a fence. Random faults meet it too seldom to show a planted bug.
    pub async fn rescale_past_a_frozen_subtask(&mut self) {
        self.parallelism = 1;
        self.revive();
        sleep(ms(3000)).await;
        self.world.trouble_for(12_000);
        self.power(0).freeze(12_000);
        self.parallelism = 2;
    }

    /// Makes the reads or the sink hang without an error. `status` must not stay green while no position moves.
    pub async fn hang(&mut self) -> Result<(), String> {
        let world = self.world.clone();
        let is_keyed = world.table.is_none() && !world.is_archiving();
        let hanging = if is_keyed && fastrand::bool() { &world.sink_hangs_until } else { &world.reads_hang_until };
        *hanging.lock() = Instant::now() + SHOWN_WITHIN + ms(3000);
        world.trouble_for(SHOWN_WITHIN.as_millis() as u64 + 3000);
        // A read that is on its way still gets its answer.
        sleep(ms(1000)).await;
        world.stream.write(12, 12);
        sleep(SHOWN_WITHIN + ms(1000)).await;
        let store = world.storage.store();
        let problems = test_support::problems(&store, "orders", world.stream.listing(), world.stream.now()).await;
        // The kills before it are a problem too, and must not stand in for this one.
        let problems = problems.map_err(|error| error.to_string())?;
        if problems.iter().all(|cause| cause.contains("died")) {
            return Err(format!("silent: records have waited for {SHOWN_WITHIN:?}, and status has only {problems:?}"));
        }
        Ok(())
    }

    fn unmarked(&self) -> Option<String> {
        let Destination { is_archive, switched_at } = *self.world.destination.lock();
        if is_archive { self.world.lake.unmarked(&self.world, switched_at) } else { None }
    }
}

async fn run(wiring: Wiring, settings: Settings, stage: Arc<OnceLock<DmuxHandle>>) -> shardmux::Result<()> {
    if wiring.world.table.is_some() {
        return run_into_table(wiring, settings, stage).await;
    }
    let sideline =
        WatchedSideline(StoreSideline::new(wiring.store(), &SidelineSettings::default()), wiring.world.clone());
    let mut fetcher = Fetcher::builder(wiring.store()).publisher(wiring.clone()).subtask(wiring.subtask);
    fetcher = fetcher.source(settings.source).watermarks(settings.watermarks).snapshots(settings.snapshots);
    if wiring.world.bug == Some(Bug::WatermarkRunsAhead) {
        fetcher = fetcher.watermark_assigner(|_| |record: RawRecord<'_>, (): &()| Some(record.arrival() + 1000));
    }
    let mut fleet = FleetSettings::default();
    fleet.heartbeat = ms(700);
    fleet.rebalance_interval = ms(3000);
    if wiring.world.is_archiving() {
        let fleet = wiring.world.is_fleet.then_some(fleet);
        let sink = &wiring.world.lake.sink;
        let handle = shardmux::test_support::archive(fetcher, fleet, sink, Files(wiring.clone())).await?;
        return stage.get_or_init(|| handle).join().await;
    }
    let fetcher = if wiring.world.is_fleet {
        fetcher.join_fleet(wiring.subtask.parallelism(), fleet).await?
    } else {
        fetcher.start().await?
    };
    let dmux = Dmux::new(settings.dmux);
    let handle = match wiring.world.bug {
        Some(Bug::StoresFetchedPosition) => dmux.connect_with_sideline(AcksOnEmit(fetcher), wiring, sideline)?,
        _ => dmux.connect_with_sideline(fetcher, wiring, sideline)?,
    };
    stage.get_or_init(|| handle).join().await
}

async fn run_into_table(wiring: Wiring, settings: Settings, stage: Arc<OnceLock<DmuxHandle>>) -> shardmux::Result<()> {
    let mut builder = shardmux::Job::builder()
        .state_store(wiring.store())
        .sink(AnySink::transactional(Connection(wiring.clone(), Mutex::default())))
        .set("subtask.parallelism", wiring.subtask.parallelism());
    builder = if wiring.world.is_fleet {
        builder.set("subtask.index", "any").set("fleet.heartbeat", "700ms").set("fleet.rebalance_interval", "3s")
    } else {
        builder.set("subtask.index", wiring.subtask.index())
    };
    if let Some(rate) = settings.dmux.rate_limit {
        builder = builder.set("dmux.rate_limit", rate);
    }
    let Settings { source, watermarks, snapshots, .. } = settings;
    let adjust =
        |fetcher: FetcherBuilder| fetcher.publisher(wiring).source(source).watermarks(watermarks).snapshots(snapshots);
    let job = builder.fetcher(adjust).start().await?;
    stage.get_or_init(|| job.delivery());
    job.join().await.map(drop)
}

struct AcksOnEmit(Fetcher);

impl Source for AcksOnEmit {
    type Item = Record;

    async fn emit_batch(&self, id: BatchId) -> shardmux::Result<Option<Vec<Record>>> {
        Ok(self.0.emit_batch(id).await?.inspect(|records| self.0.acknowledge(records)))
    }

    async fn next_event(&self) -> Option<Event> {
        self.0.next_event().await
    }

    async fn next_flow(&self, current: Flow) -> shardmux::Result<Flow> {
        self.0.next_flow(current).await
    }

    async fn close(&self) -> shardmux::Result<()> {
        self.0.close().await
    }
}
