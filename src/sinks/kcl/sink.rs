//! The KCL sink. A batch is *accepted* when the child answers it, and *settled* only by the child's checkpoints.

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::dialect::DialectGuess;
use super::processor::{Options, Processor, Request, Task};
use crate::sink::{
    AnySink, CloseReason, Failure, Location, ShardHandle, ShardSink, ShardSinkOptions, SinkContext, SinkFactory,
    SinkProfile, SinkSettings, Slice,
};
use crate::sinks::children::{Program, started_too_late};
use crate::util::duration;
use crate::util::lenient::Scalar;
use crate::{Error, Result, Shard, StartFrom};

/// As much as one call of GetRecords gives.
const BATCH_BYTES: usize = 10 << 20;
/// Each shard has its own child, so in effect no shard waits for another.
const CALLS_AT_ONCE: usize = 4096;

pub(in crate::sinks) const CHECKPOINT_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct KclSettings {
    command: Option<Program>,
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    #[schemars(with = "Scalar")]
    timeout: Option<Duration>,
    #[serde(deserialize_with = "duration::deserialize_or_off")]
    #[schemars(with = "Scalar")]
    empty_batch_interval: Option<Duration>,
    /// How long a processor may get records without a checkpoint, before status calls that a problem.
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    checkpoint_timeout: Duration,
}

impl Default for KclSettings {
    fn default() -> Self {
        Self { command: None, timeout: None, empty_batch_interval: None, checkpoint_timeout: CHECKPOINT_TIMEOUT }
    }
}

impl SinkSettings for KclSettings {
    const TYPE: &'static str = "kcl";

    fn validate(&self) -> Result<()> {
        if let Some(interval) = self.empty_batch_interval {
            duration::require_period("sink.empty_batch_interval", interval)?;
        }
        if let Some(timeout) = self.timeout {
            duration::require_period("sink.timeout", timeout)?;
        }
        duration::require_period("sink.checkpoint_timeout", self.checkpoint_timeout)?;
        self.program()?;
        Ok(())
    }
}

#[async_trait]
impl SinkFactory for KclSettings {
    async fn build(&self, context: &SinkContext<'_>) -> Result<AnySink> {
        Ok(AnySink::per_shard(KclSink::new(self, context.source.from)?).checkpointing_within(self.checkpoint_timeout))
    }

    async fn check(&self, _context: &SinkContext<'_>) -> Result<String> {
        self.program()?.try_start()
    }

    fn location(&self) -> Result<Location> {
        Ok(self.program()?.location())
    }

    fn profile(&self) -> SinkProfile {
        SinkProfile {
            workers: Some(CALLS_AT_ONCE),
            why_no_sideline: Some("a KCL processor takes its shard in order, and refuses no record"),
            ..SinkProfile::default()
        }
    }
}

impl KclSettings {
    fn program(&self) -> Result<&Program> {
        self.command.as_ref().ok_or_else(|| Error::setting("sink.command", "is needed for a KCL processor"))
    }
}

/// What KCL tells the processor of a shard that has no checkpoint.
pub(crate) fn start_word(from: StartFrom, shard: &Shard) -> &'static str {
    match from {
        StartFrom::TrimHorizon => "TRIM_HORIZON",
        _ if shard.parents().next().is_some() => "TRIM_HORIZON",
        StartFrom::Latest => "LATEST",
        _ => "AT_TIMESTAMP",
    }
}

struct KclSink {
    program: Program,
    options: Options,
    from: StartFrom,
}

/// Dropping it kills the child.
struct Running {
    shard: ShardHandle,
    requests: mpsc::Sender<Request>,
    has_started: bool,
    /// A request was sent, and has not been carried out.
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
    fn new(settings: &KclSettings, from: StartFrom) -> Result<Self> {
        let program = settings.program()?.clone();
        program.try_start()?;
        let KclSettings { timeout, empty_batch_interval, .. } = *settings;
        Ok(Self { program, options: Options { timeout, empty_batch_interval, dialect: DialectGuess::default() }, from })
    }
}

impl ShardSink for KclSink {
    type Shard = Running;

    /// A processor checkpoints when it likes, and may need more records before it does.
    fn options(&self) -> ShardSinkOptions {
        ShardSinkOptions { slice_bytes: BATCH_BYTES, can_flush: false, ends_calls_on_drop: true }
    }

    async fn open(&self, shard: ShardHandle) -> Result<Running, Failure> {
        let start = start_word(self.from, shard.shard());
        let processor = Processor::start(&self.program, shard.clone(), self.options.clone());
        let processor =
            processor.map_err(|cause| Failure::outage(format_args!("a processor that cannot start ({cause})")))?;
        let (requests, received) = mpsc::channel(1);
        Ok(Running {
            shard,
            requests,
            has_started: false,
            is_busy: false,
            _task: AbortOnDropHandle::new(tokio::spawn(processor.run(start, received).in_current_span())),
        })
    }

    async fn write(&self, processor: &mut Running, slice: &Slice) -> Result<(), Failure> {
        if !processor.has_started {
            processor.send(Task::AwaitStart).await?;
            processor.has_started = true;
            if !processor.shard.may_deliver() {
                return Err(started_too_late());
            }
        }
        processor.send(Task::Process(slice.clone())).await
    }

    async fn close(&self, processor: &mut Running, reason: CloseReason) -> Result<(), Failure> {
        if reason == CloseReason::Ended {
            return processor.send(Task::Close(reason)).await;
        }
        // One that was cut off in a batch has had its time. Its last checkpoint stands, whatever comes of this.
        if !processor.is_busy {
            processor.send(Task::Close(reason)).await.ok();
        }
        Ok(())
    }
}
