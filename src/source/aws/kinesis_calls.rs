//! The calls to one Kinesis stream that listing, polling and fan-out have in common.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{self, ShardIteratorType};
use aws_sdk_kinesis::{Client, Config};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::StreamName;
use super::body::{Body, Intake, ReplyInterceptor};
use super::fast_get_records::{FastGetRecords, GetRecords, Outcome, Templates};
use super::fault::Called;
use super::polling::Polls;
use super::transport::client_on;
use crate::codec::reply::{self, Reply};
use crate::record::Shard;
use crate::source::credentials::CredentialsCache;
use crate::source::error::ReadError;
use crate::source::publisher::{ReadFrom, Reading};
use crate::util::time;
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;

/// The SDK's client on one pool of connections, and the short way to the same pool.
#[derive(Clone)]
pub(super) struct Link {
    pub client: Client,
    /// None with a proxy, with an HTTP client of the caller's, and without keys.
    fast_path: Option<FastGetRecords>,
}

impl Link {
    /// Without `connector` the SDK's client or the caller's stays in place.
    pub fn new(
        config: &Config,
        connector: Option<SharedHttpConnector>,
        credentials: Option<CredentialsCache>,
        templates: Templates,
    ) -> Self {
        let builder = connector
            .iter()
            .fold(config.to_builder(), |builder, connector| builder.http_client(client_on(connector.clone())));
        let fast_path = connector.zip(credentials).map(|(connector, credentials)| FastGetRecords {
            connector,
            credentials,
            templates,
        });
        Self { client: Client::from_conf(builder.build()), fast_path }
    }

    pub async fn get_records(&self, call: &GetRecords<'_>, deadline: Instant) -> Result<Body, ReadError> {
        let outcome = match &self.fast_path {
            Some(fast_path) => fast_path.send(call, deadline).await,
            None => None,
        };
        match outcome {
            Some(Ok(mut reply)) if reply.status().is_success() => Ok(Body::take(&mut reply, "")),
            // The SDK's future is large, and every shard's task would otherwise hold room for it.
            failure => Box::pin(self.get_records_by_sdk(call, failure)).await,
        }
    }

    /// With `failure` nothing is sent: the SDK only says what that means.
    async fn get_records_by_sdk(&self, call: &GetRecords<'_>, failure: Option<Outcome>) -> Result<Body, ReadError> {
        let taker = ReplyInterceptor::taking_body(r#"{"Records":[]}"#);
        let input = self.client.get_records().shard_iterator(call.shard_iterator).limit(call.limit);
        let mut operation =
            input.set_stream_arn(call.stream_arn.map(Into::into)).customize().interceptor(taker.clone());
        if let Some(failure) = failure {
            let replay = SharedHttpConnector::new(Replay(Mutex::new(Some(failure))));
            operation = operation.config_override(Config::builder().http_client(client_on(replay)));
        } else if let Some(fast_path) = &self.fast_path {
            operation = operation.interceptor(fast_path.clone());
        }
        let outcome = operation.send().await.called("GetRecords");
        if let Some(fast_path) = &self.fast_path
            && outcome.is_err()
        {
            fast_path.forget_template();
        }
        outcome.map(|_| taker.into_body())
    }
}

/// Answers one request with what another has met.
#[derive(Debug)]
struct Replay(Mutex<Option<Outcome>>);

impl HttpConnector for Replay {
    fn call(&self, _request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::ready(
            self.0.lock().take().unwrap_or_else(|| Err(ConnectorError::other("no reply is left".into(), None))),
        )
    }
}

/// One reader's way to its stream.
#[derive(Clone)]
pub(super) struct KinesisCalls {
    pub link: Link,
    pub stream: Arc<StreamName>,
    pub intake: Intake,
    /// The closed shards, as of the last listing.
    pub closed: Arc<Mutex<HashSet<Shard>>>,
    /// Held while `link` has wide connections.
    pub _width: Option<Arc<OwnedSemaphorePermit>>,
}

impl KinesisCalls {
    pub fn is_closed(&self, shard: &Shard) -> bool {
        self.closed.lock().contains(shard)
    }
}

pub(super) async fn describe(
    client: &Client,
    stream: &StreamName,
) -> Result<types::StreamDescriptionSummary, ReadError> {
    let call =
        client.describe_stream_summary().set_stream_name(stream.name_unless_arn()).set_stream_arn(stream.arn.clone());
    let reply = call.send().await.called("DescribeStreamSummary")?;
    reply.stream_description_summary.ok_or_else(|| ReadError::transient("DescribeStreamSummary gave no stream"))
}

pub(super) fn starting_place(from: &ReadFrom) -> (ShardIteratorType, Option<String>, Option<DateTime>) {
    match from {
        ReadFrom::Start => (ShardIteratorType::TrimHorizon, None, None),
        ReadFrom::Time(at) => (ShardIteratorType::AtTimestamp, None, Some(DateTime::from_millis(*at))),
        ReadFrom::At(sequence) => (ShardIteratorType::AtSequenceNumber, Some(sequence.to_string()), None),
        ReadFrom::After(sequence) => (ShardIteratorType::AfterSequenceNumber, Some(sequence.to_string()), None),
    }
}

pub(super) fn decode(body: &[u8]) -> Result<Reply, ReadError> {
    reply::decode(body).map_err(|cause| ReadError::transient(format_args!("the reply is malformed: {cause}")))
}

pub(super) fn lag_of(reply: &Reply) -> Duration {
    time::between(0, reply.millis_behind_latest.unwrap_or(0))
}

#[async_trait]
impl Polls for KinesisCalls {
    async fn iterator(&mut self, shard: &str, from: &ReadFrom) -> Result<Option<String>, ReadError> {
        let (kind, sequence, timestamp) = starting_place(from);
        let call = self.link.client.get_shard_iterator().shard_id(shard).shard_iterator_type(kind);
        let call = call.set_stream_name(self.stream.name_unless_arn()).set_stream_arn(self.stream.arn.clone());
        let reply = call.set_starting_sequence_number(sequence).set_timestamp(timestamp).send().await;
        Ok(reply.called("GetShardIterator")?.shard_iterator)
    }

    async fn records(&mut self, iterator: &str, limit: usize) -> Result<(Reading, Option<String>), ReadError> {
        let deadline = time::after(self.intake.timeout);
        let call = GetRecords { shard_iterator: iterator, limit: limit as i32, stream_arn: self.stream.arn.as_deref() };
        let body = self.link.get_records(&call, deadline).await?;
        let reply = decode(&self.intake.receive_all(body, deadline).await?.bytes)?;
        let is_end = reply.names_children();
        let reading = Reading { lag: lag_of(&reply), records: reply.records, is_end, ..Reading::default() };
        Ok((reading, reply.next_shard_iterator))
    }
}
