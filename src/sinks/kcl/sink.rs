//! The KCL sink. A batch is *taken* when the child answers it, and *settled* only by the child's checkpoints.

use std::time::Duration;

use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::dialect::DialectGuess;
use super::processor::{Options, Processor, Request, Task};
use crate::dmux::Failure;
use crate::fetcher::{OpenShard, ShardSink, Slice};
use crate::record::{CloseReason, StartFrom};
use crate::sinks::children::{Program, started_too_late};
use crate::util::{Error, Result, duration};

/// As much as one call of GetRecords gives.
const BATCH_BYTES: usize = 10 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct KclSettings {
    command: Option<Program>,
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    empty_batch_interval: Option<Duration>,
}

impl KclSettings {
    pub fn checked(self) -> Result<Self> {
        if let Some(interval) = self.empty_batch_interval {
            duration::require_period("sink.empty_batch_interval", interval)?;
        }
        self.timeout.map(|timeout| duration::require_period("sink.timeout", timeout)).transpose()?;
        self.program()?;
        Ok(self)
    }

    pub(in crate::sinks) fn program(&self) -> Result<&Program> {
        self.command.as_ref().ok_or_else(|| Error::setting("sink.command", "is needed for a KCL processor"))
    }
}

#[derive(Clone)]
pub(crate) struct KclSink {
    pub program: Program,
    options: Options,
    from: StartFrom,
}

/// Dropping it kills the child.
pub(crate) struct Running {
    shard: OpenShard,
    requests: mpsc::Sender<Request>,
    has_started: bool,
    /// An order was given, and has not been carried out.
    is_busy: bool,
    _task: AbortOnDropHandle<()>,
}

impl Running {
    async fn send(&mut self, task: Task) -> Result<(), Failure> {
        let (done, is_done) = oneshot::channel();
        self.is_busy = true;
        self.requests.send(Request { task, done }).await.ok();
        is_done.await.map_err(|_| Failure::retry("a processor that has ended"))?;
        self.is_busy = false;
        Ok(())
    }
}

impl KclSink {
    pub fn new(settings: &KclSettings, from: StartFrom) -> Result<Self> {
        let program = settings.program()?.clone();
        program.try_start()?;
        let KclSettings { timeout, empty_batch_interval, .. } = *settings;
        Ok(Self { program, options: Options { timeout, empty_batch_interval, dialect: DialectGuess::default() }, from })
    }
}

impl ShardSink for KclSink {
    type Shard = Running;

    const HAS_INDEPENDENT_SHARDS: bool = true;
    const ENDS_CALLS_ON_DROP: bool = true;

    fn slice_bytes(&self) -> usize {
        BATCH_BYTES
    }

    async fn open(&mut self, shard: OpenShard) -> Result<Running, Failure> {
        let start = match self.from {
            StartFrom::TrimHorizon => "TRIM_HORIZON",
            _ if shard.session.shard.parents().next().is_some() => "TRIM_HORIZON",
            StartFrom::Latest => "LATEST",
            StartFrom::At(_) | StartFrom::Ago(_) => "AT_TIMESTAMP",
        };
        let processor = Processor::start(&self.program, shard.clone(), self.options.clone());
        let processor =
            processor.map_err(|cause| Failure::outage(format_args!("a processor that cannot start ({cause})")))?;
        let (requests, received) = mpsc::channel(1);
        Ok(Running {
            shard,
            requests,
            has_started: false,
            is_busy: false,
            _task: AbortOnDropHandle::new(tokio::spawn(processor.run(start, received))),
        })
    }

    async fn take(&mut self, processor: &mut Running, slice: &Slice) -> Result<(), Failure> {
        if !processor.has_started {
            processor.send(Task::AwaitStart).await?;
            processor.has_started = true;
            if !processor.shard.may_deliver() {
                return Err(started_too_late());
            }
        }
        processor.send(Task::Process(slice.clone())).await
    }

    async fn close(&mut self, processor: &mut Running, why: CloseReason) -> Result<(), Failure> {
        if why == CloseReason::Ended {
            return processor.send(Task::Close(why)).await;
        }
        // One that was cut off in a batch has had its time. Its last checkpoint stands, whatever comes of this.
        if !processor.is_busy {
            processor.send(Task::Close(why)).await.ok();
        }
        Ok(())
    }
}
