//! A sink of any of the three kinds, with its driver.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::diversion::Diversion;
use super::driver::{Connection, Delivery, Driver, ReplayPlan};
use super::gate::DeliveryGate;
use super::progress::JobProgress;
use super::shard::ShardSink;
use super::shard_driver::ShardDriver;
use super::supervisor::supervise;
use super::transactional::{Transactional, TransactionalOptions, TransactionalSink};
use crate::dmux::{Dmux, Sink};
use crate::fetcher::{Phase, Settling};
use crate::memory::MemoryCost;
use crate::record::Record;
use crate::sideline::StoreSideline;
use crate::util::Result;

/// A sink that is ready for a [`Job`](crate::Job), whichever trait it implements.
#[derive(Clone)]
pub struct AnySink {
    driver: Arc<dyn Driver>,
    pub(crate) memory_cost: MemoryCost,
    /// What is left of `source.max_buffer` for fetched records, if the sink has buffers of its own.
    pub(crate) fetch_budget: Option<usize>,
    pub(crate) settling: Settling,
    /// Set for a transactional sink, which cannot use the sideline in the job's state.
    transactional: Option<TransactionalOptions>,
}

impl AnySink {
    pub(super) fn new(driver: impl Driver + 'static, memory_cost: MemoryCost) -> Self {
        Self {
            driver: Arc::new(driver),
            memory_cost,
            fetch_budget: None,
            settling: Settling::default(),
            transactional: None,
        }
    }

    /// Gets batches on any worker, in key order.
    pub fn keyed(sink: impl Sink<Record>) -> Self {
        Self::new(Keyed(Mutex::new(sink)), MemoryCost::BY_KEY)
    }

    /// Gets each shard's records in order.
    pub fn per_shard(sink: impl ShardSink) -> Self {
        Self::new(PerShard(Arc::new(sink)), MemoryCost::BY_SHARD)
    }

    /// Commits records together with their positions, exactly once.
    pub fn transactional(sink: impl TransactionalSink) -> Self {
        let options = sink.options();
        let interval = options.commit_interval;
        let sink = Self::new(Transactional(Arc::new(sink)), MemoryCost::BY_SHARD).settling_within(interval);
        Self { transactional: Some(options), ..sink }
    }

    /// For a sink that copies records while it sends them, so that `source.max_buffer` covers the copies.
    #[must_use]
    pub fn with_memory_cost(self, memory_cost: MemoryCost) -> Self {
        Self { memory_cost, ..self }
    }

    /// For a sink with buffers of its own: only `bytes` of `source.max_buffer` are left to fetched records.
    #[must_use]
    pub fn with_fetch_budget(self, bytes: usize) -> Self {
        Self { fetch_budget: Some(bytes), ..self }
    }

    /// For a sink that holds records for up to `time` on purpose. `status` calls a longer wait a stall.
    #[must_use]
    pub fn settling_within(self, time: Duration) -> Self {
        Self { settling: Settling { within: time, by_checkpoints: false }, ..self }
    }

    /// For a sink whose user's code settles records. After `timeout`, `status` says `not_checkpointing`.
    #[must_use]
    pub fn checkpointing_within(self, timeout: Duration) -> Self {
        Self { settling: Settling { within: timeout, by_checkpoints: true }, ..self }
    }

    /// Parking a record would have to be a part of the sink's own transaction.
    pub(crate) fn why_no_sideline(&self) -> Option<&'static str> {
        (!self.transactional?.can_park).then_some("a record that this sink refuses holds up its shard")
    }

    pub(crate) fn is_transactional(&self) -> bool {
        self.transactional.is_some()
    }

    pub(crate) fn connect(&self, connection: Connection<'_>) -> Result<Delivery> {
        self.driver.connect(connection)
    }

    pub(crate) async fn replay(&self, plan: ReplayPlan<'_>) -> Result<u64> {
        self.driver.replay(plan).await
    }
}

impl fmt::Debug for AnySink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnySink").finish_non_exhaustive()
    }
}

/// A keyed sink need not be `Sync`, since each worker has its own clone.
struct Keyed<K>(Mutex<K>);

impl<K: Sink<Record>> Driver for Keyed<K> {
    fn connect(&self, Connection { fetcher, launcher, dmux, drain_timeout, .. }: Connection<'_>) -> Result<Delivery> {
        let sink = self.0.lock().clone();
        let stage = Dmux::new(dmux.clone()).drain_timeout(drain_timeout);
        let handle = match &dmux.sideline {
            Some(settings) => {
                stage.connect_with_sideline(fetcher, sink, StoreSideline::new(launcher.store.clone(), settings))?
            }
            None => stage.connect(fetcher, sink)?,
        };
        Ok(Delivery::without_finish(handle))
    }

    fn replay<'a>(&self, plan: ReplayPlan<'a>) -> BoxFuture<'a, Result<u64>> {
        Box::pin(plan.sideline.drain(plan.selection, self.0.lock().clone(), plan.dmux, plan.replay))
    }
}

struct PerShard<K>(Arc<K>);

impl<K: ShardSink> Driver for PerShard<K> {
    fn connect(&self, connection: Connection<'_>) -> Result<Delivery> {
        let Connection { fetcher, launcher, dmux, drain_timeout, heeds_parked_keys } = connection;
        let control = fetcher.handle.control.clone();
        let gate = Arc::new(DeliveryGate::new(dmux, control.clone()));
        let diversion = heeds_parked_keys.then(|| match &dmux.sideline {
            Some(settings) => Diversion::new(
                StoreSideline::new(launcher.store.clone(), settings),
                settings.max_keys,
                gate.stats.clone(),
            ),
            None => Diversion::new(fetcher.passive_sideline.clone(), 0, gate.stats.clone()),
        });
        let sink = self.0.clone();
        let driver = Arc::new(ShardDriver {
            sink: sink.clone(),
            options: sink.options(),
            gate: gate.clone(),
            diversion,
            drain_timeout,
        });
        launcher.consumer = Some(driver.clone());

        let job = JobProgress {
            fetcher: fetcher.handle(),
            settings: launcher.services.settings.clone(),
            loader: launcher.loader.sibling(),
        };
        let watched = job.clone();
        let background = async move {
            let watch = async {
                tokio::select! {
                    biased;
                    () = control.reached(Phase::Stopping) => {}
                    () = driver.sink.watch(watched) => {}
                }
                Ok(())
            };
            tokio::try_join!(driver.forward_events(), watch)?;
            Ok(())
        };
        Ok(Delivery {
            handle: supervise(fetcher, gate, drain_timeout, background),
            finish: Box::new(|outcome| Box::pin(async move { sink.finish(job, outcome).await })),
        })
    }
}
