//! The Lambda sink. Each batch is one event, of one shard's records in order.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::quality::FixedState;

use super::LambdaSettings;
use super::event::EventSource;
use super::function::Function;
use super::reply::{LARGEST_PAYLOAD, judge};
use super::runtime::{Launch, Outgoing, Runtime};
use crate::sink::{Failure, JobSignals, Sink, SinkContext};
use crate::util::backoff;
use crate::{Error, Record, Result};

/// A batch stops short of 6 MB, however that is counted.
const FULL_EVENT: usize = 5_990_000;

enum Handler {
    Children(Launch),
    Function(Box<Function>),
}

struct Target {
    handler: Handler,
    /// By the name of the stream.
    sources: BTreeMap<String, EventSource>,
    first_wait: Duration,
}

pub(crate) struct LambdaSink {
    target: Arc<Target>,
    /// Each clone has its own child.
    runtime: Runtime,
    /// For a replay, whose keys are not in the order of their shard.
    pub keeps_keys_apart: bool,
    signals: JobSignals,
}

impl Clone for LambdaSink {
    fn clone(&self) -> Self {
        Self {
            target: self.target.clone(),
            runtime: Runtime::default(),
            keeps_keys_apart: self.keeps_keys_apart,
            signals: self.signals.clone(),
        }
    }
}

impl LambdaSink {
    pub async fn new(settings: &LambdaSettings, context: &SinkContext<'_>) -> Result<Self> {
        let role = context.source.role_arn.as_deref();
        let arns = context.stream_arns().await?;
        let sources = arns.into_iter().map(|(stream, arn)| (stream, EventSource::new(&arn, role))).collect();
        let aws = context.aws().await?;
        let profile = context.aws_profile().map(Into::into);
        let timeout = settings.timeout;
        let handler = match (&settings.command, &settings.function) {
            (Some(program), _) => {
                program.try_start()?;
                let region = aws.region().map(ToString::to_string).unwrap_or_default();
                Handler::Children(Launch { program: program.clone(), region, profile, timeout })
            }
            (None, Some(name)) => Handler::Function(Function::new(name, timeout, aws)?.into()),
            (None, None) => return Err(Error::setting("sink.command", "is needed")),
        };
        let first_wait = settings.retry_interval.max(Duration::from_millis(1));
        Ok(Self {
            target: Arc::new(Target { handler, sources, first_wait }),
            runtime: Runtime::default(),
            keeps_keys_apart: false,
            signals: context.signals.clone(),
        })
    }

    pub async fn check(&self) -> Result<String> {
        match &self.target.handler {
            Handler::Children(launch) => launch.program.try_start(),
            Handler::Function(function) => function.check().await,
        }
    }
}

impl Target {
    fn source_of(&self, record: &Record) -> Result<&EventSource, Failure> {
        let stream = record.raw().shard().stream();
        self.sources
            .get(stream)
            .ok_or_else(|| Failure::reject(format_args!("stream {stream:?}, which source.streams lacks")))
    }

    fn event(&self, records: &[Record]) -> Result<Bytes, Failure> {
        let source = self.source_of(&records[0])?;
        let too_large = || Failure::reject("a record that is too large for Lambda's events of 6 MB");
        if records.iter().any(|record| record.data().len() > LARGEST_PAYLOAD) {
            return Err(too_large());
        }
        let mut event = Vec::with_capacity(records.iter().map(|record| source.most_bytes(record.raw())).sum());
        let mut separator = &br#"{"Records":["#[..];
        for record in records {
            event.extend_from_slice(std::mem::replace(&mut separator, b","));
            let written = source.write(&mut event, record.raw());
            written.map_err(|_| Failure::reject("a table's record that source.decode has left no JSON object"))?;
        }
        event.extend_from_slice(b"]}");
        if event.len() >= LARGEST_PAYLOAD { Err(too_large()) } else { Ok(event.into()) }
    }
}

impl Sink<Record> for LambdaSink {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let event = self.target.event(records)?;
        let returned = match &self.target.handler {
            Handler::Children(launch) => {
                let may_go = || records.iter().all(|record| self.signals.may_deliver(record));
                self.runtime.invoke(launch, Outgoing { body: event, may_go: &may_go }).await?
            }
            Handler::Function(function) => function.invoke(event).await?,
        };
        // The parts of one Kinesis record share its sequence number.
        judge(&returned, |sequence| {
            let is_named = |record: &Record| record.raw().sequence() == sequence;
            Some(records.iter().position(is_named)?..records.iter().rposition(is_named)? + 1)
        })
    }

    fn batch_group(&self, record: &Record) -> u64 {
        let key = if self.keeps_keys_apart { record.key() } else { None };
        FixedState::default().hash_one((record.raw().shard(), key))
    }

    fn batch_share(&self, record: &Record) -> f32 {
        self.target.source_of(record).map_or(1.0, |source| source.most_bytes(record.raw()) as f32 / FULL_EVENT as f32)
    }

    fn retry_delay(&self, failures: u32) -> Duration {
        backoff::delay(self.target.first_wait, backoff::LONGEST, failures)
    }
}
