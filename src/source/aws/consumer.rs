//! The registration that enhanced fan-out reads through. All subtasks share it, so a stop never removes it.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::types::ConsumerStatus;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::access::reach;
use super::fault::{Called, retry_briefly};
use super::name::split_consumer_arn;
use super::{Access, StreamName, kinesis_calls};
use crate::source::error::{ReadError, ReadErrorKind};
use crate::util::{Error, ErrorKind, Result, backoff};

/// After so many looks at a consumer that is not active, the wait is reported.
const LOOKS: u32 = 8;

pub(super) struct Consumer {
    client: Client,
    stream: StreamName,
    /// A name or an ARN.
    given: String,
    active_arn: Mutex<Option<String>>,
}

impl Consumer {
    pub fn new(client: &Client, stream: &StreamName, given: &str) -> Self {
        Self { client: client.clone(), stream: stream.clone(), given: given.into(), active_arn: Mutex::default() }
    }

    /// Registers the consumer if it is absent, and waits until it is active. One shard asks for all.
    pub async fn arn(&self) -> Result<String, ReadError> {
        let mut active = self.active_arn.lock().await;
        if let Some(arn) = &*active {
            return Ok(arn.clone());
        }
        let stream_arn = self.stream_arn().await?;
        for look in 1..=LOOKS {
            match self.describe(&stream_arn).await? {
                Some((arn, ConsumerStatus::Active)) => return Ok(active.insert(arn).clone()),
                Some(_) => {}
                None => self.register(&stream_arn).await?,
            }
            sleep(backoff::delay(backoff::FIRST, Duration::from_secs(1), look)).await;
        }
        Err(ReadError::transient(format_args!("consumer {:?} is not active yet", self.given)))
    }

    /// The service did not find `arn`, so the consumer may have been deleted.
    pub async fn invalidate(&self, arn: &str) {
        self.active_arn.lock().await.take_if(|active| active == arn);
    }

    async fn stream_arn(&self) -> Result<String, ReadError> {
        match split_consumer_arn(&self.given).map(|(stream, _)| stream).or(self.stream.arn.as_deref()) {
            Some(arn) => Ok(arn.into()),
            None => Ok(retry_briefly(|| kinesis_calls::describe(&self.client, &self.stream)).await?.stream_arn),
        }
    }

    async fn describe(&self, stream_arn: &str) -> Result<Option<(String, ConsumerStatus)>, ReadError> {
        let call = match split_consumer_arn(&self.given) {
            Some(_) => self.client.describe_stream_consumer().consumer_arn(&self.given),
            None => self.client.describe_stream_consumer().stream_arn(stream_arn).consumer_name(&self.given),
        };
        match retry_briefly(|| async { call.clone().send().await.called("DescribeStreamConsumer") }).await {
            Err(error) if error.kind == ReadErrorKind::NotFound => Ok(None),
            Err(error) if error.kind == ReadErrorKind::BadPlace => Err(ReadError::fatal(error)),
            reply => Ok(reply?.consumer_description.map(|found| (found.consumer_arn, found.consumer_status))),
        }
    }

    fn failed(&self, error: &ReadError) -> Error {
        Error::new(ErrorKind::Source, format_args!("stream {:?}: {error}", self.stream.name))
    }

    /// An ARN names one registration, which cannot be made again.
    fn require_name(&self) -> Result<(), ReadError> {
        let advice =
            "give source.consumer a name, which is registered when absent, or the ARN of a consumer that exists";
        let missing = |_| Err(ReadError::fatal(format_args!("consumer {:?} does not exist; {advice}", self.given)));
        split_consumer_arn(&self.given).map_or(Ok(()), missing)
    }

    async fn register(&self, stream_arn: &str) -> Result<(), ReadError> {
        self.require_name()?;
        let call = self.client.register_stream_consumer().stream_arn(stream_arn).consumer_name(&self.given);
        let Err(error) = call.send().await.called("RegisterStreamConsumer") else {
            tracing::info!("registered consumer {:?} on stream {:?}", self.given, self.stream.name);
            return Ok(());
        };
        // The rate of calls and the quota of consumers share one error code; only the words differ.
        let words = error.to_string().to_lowercase();
        let is_quota =
            words.contains("limitexceeded") && !words.contains("rate exceeded") && !words.contains("creating");
        match error.kind {
            ReadErrorKind::InUse => Ok(()),
            ReadErrorKind::Throttled
                if is_quota && words.split_once(": ").is_some_and(|(_, text)| text.contains("consumers")) =>
            {
                Err(ReadError::fatal(format_args!("{error}; remove one with `shardmux consumer deregister`, or poll")))
            }
            ReadErrorKind::BadPlace => Err(ReadError::fatal(error)),
            _ => Err(error),
        }
    }
}

/// A consumer on one stream, as a command finds it.
pub(crate) struct Registration {
    consumer: Consumer,
    arn: Option<String>,
}

impl Registration {
    pub async fn find(aws: &SdkConfig, stream: &StreamName, consumer: &str, access: &Access) -> Result<Self> {
        let consumer = Consumer::new(&Client::new(&reach(aws, stream, access).await?.config), stream, consumer);
        let found = async { consumer.describe(&consumer.stream_arn().await?).await };
        let arn = found.await.map_err(|error| consumer.failed(&error))?.map(|(arn, _)| arn);
        Ok(Self { consumer, arn })
    }

    /// A consumer that is given by its ARN must exist.
    pub fn exists(&self) -> Result<bool> {
        if self.arn.is_none() {
            self.consumer.require_name().map_err(|error| self.consumer.failed(&error))?;
        }
        Ok(self.arn.is_some())
    }

    /// Gives whether there was anything to remove.
    pub async fn remove(self) -> Result<bool> {
        let Some(arn) = self.arn else { return Ok(false) };
        let call = self.consumer.client.deregister_stream_consumer().consumer_arn(arn);
        let removed = retry_briefly(|| async { call.clone().send().await.called("DeregisterStreamConsumer") }).await;
        removed.map(|_| true).map_err(|error| self.consumer.failed(&error))
    }
}
