use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::Builder;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{self, RecordDistributionStrategy, ShardIteratorType};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::body::{Intake, ReplyInterceptor};
use super::consumer::Consumer;
use super::fanout::Subscriber;
use super::fault::{Called, patiently};
use super::polling::{Poller, Polls};
use super::transport::{Transport, Width};
use super::{Access, StreamName};
use crate::codec::reply::{self, Reply};
use crate::model::{Shard, time};
use crate::stream::{Listing, ReadError, ReadFrom, Reading, RecordPublisher, ShardReader};

#[derive(Clone)]
pub(super) struct KinesisStream {
    pub client: Client,
    wide_client: Client,
    transport: Transport,
    _width: Option<Arc<OwnedSemaphorePermit>>,
    pub stream: Arc<StreamName>,
    pub intake: Intake,
    consumer: Option<Arc<Consumer>>,
    /// As of the last listing.
    closed: Arc<Mutex<HashSet<Shard>>>,
}

impl KinesisStream {
    pub fn new(config: &SdkConfig, stream: &StreamName, access: &Access, intake: &Intake) -> Self {
        let transport = Transport::new(config);
        let usual = aws_sdk_kinesis::Config::from(config);
        let client = over(&transport, &usual, Width::Narrow, false);
        Self {
            wide_client: over(&transport, &usual, Width::Wide, false),
            consumer: access.consumer.as_ref().map(|name| Arc::new(Consumer::new(&client, stream, name))),
            stream: Arc::new(stream.clone()),
            intake: intake.clone(),
            closed: Arc::default(),
            _width: None,
            client,
            transport,
        }
    }

    pub fn is_closed(&self, shard: &Shard) -> bool {
        self.closed.lock().contains(shard)
    }

    fn shard(&self, listed: &types::Shard) -> Shard {
        let mut shard = Shard::new(&self.stream.name, listed.shard_id());
        for parent in listed.parent_shard_id().into_iter().chain(listed.adjacent_parent_shard_id()) {
            shard = shard.with_parent(parent);
        }
        let bounds =
            listed.hash_key_range().map(|range| (range.starting_hash_key().parse(), range.ending_hash_key().parse()));
        if let Some((Ok(start), Ok(end))) = bounds {
            shard = shard.with_hash_range(start..=end);
        }
        let is_closed = listed.sequence_number_range().is_some_and(|range| range.ending_sequence_number().is_some());
        if is_closed { shard.closed() } else { shard }
    }
}

pub(super) async fn describe(
    client: &Client,
    stream: &StreamName,
) -> Result<(types::StreamDescriptionSummary, i64), ReadError> {
    let call =
        client.describe_stream_summary().set_stream_name(stream.name_unless_arn()).set_stream_arn(stream.arn.clone());
    let interceptor = ReplyInterceptor::default();
    let reply = call.customize().interceptor(interceptor.clone()).send().await.called("DescribeStreamSummary")?;
    let summary =
        reply.stream_description_summary.ok_or_else(|| ReadError::transient("DescribeStreamSummary gave no stream"))?;
    Ok((summary, interceptor.service_time()))
}

#[async_trait]
impl RecordPublisher for KinesisStream {
    fn stream(&self) -> &str {
        &self.stream.name
    }

    async fn list(&self) -> Result<Listing, ReadError> {
        let mut shards = Vec::new();
        let mut token = None;
        loop {
            // The service refuses a token that comes with the stream.
            let call = match token {
                None => self
                    .client
                    .list_shards()
                    .set_stream_name(self.stream.name_unless_arn())
                    .set_stream_arn(self.stream.arn.clone()),
                token => self.client.list_shards().set_next_token(token),
            };
            let page = patiently(|| async { call.clone().send().await.called("ListShards") }).await?;
            shards.extend(page.shards().iter().map(|listed| self.shard(listed)));
            token = page.next_token;
            if token.is_none() {
                break;
            }
        }
        // Asked last, so that shards of a recreated stream never come with the old one's creation time.
        let (summary, time) = patiently(|| describe(&self.client, &self.stream)).await?;
        if shards.is_empty() {
            return Err(ReadError::transient("the stream has no shards yet"));
        }
        *self.closed.lock() = shards.iter().filter(|shard| shard.is_closed()).cloned().collect();
        Ok(Listing {
            shards,
            time,
            created: Some(time::from_seconds(summary.stream_creation_timestamp().as_secs_f64())),
            retention: u64::try_from(summary.retention_period_hours())
                .ok()
                .filter(|hours| *hours > 0)
                .map(Duration::from_hours),
            keeps_keys_together: summary.record_distribution_strategy() != Some(&RecordDistributionStrategy::Auto),
        })
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        let (width, _width) = self.intake.width();
        let client = match (&self.consumer, width) {
            (Some(_), _) => over(&self.transport, self.client.config(), width, true),
            (None, Width::Wide) => self.wide_client.clone(),
            (None, Width::Narrow) => self.client.clone(),
        };
        let own = Self { client, _width, ..self.clone() };
        match &self.consumer {
            Some(consumer) => Box::new(Subscriber::new(own, consumer.clone(), shard)),
            None => Box::new(Poller::new(own, shard)),
        }
    }
}

fn over(transport: &Transport, config: &aws_sdk_kinesis::Config, width: Width, offers_http2: bool) -> Client {
    Client::from_conf(transport.equip(config.to_builder(), Builder::http_client, width, offers_http2).build())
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
impl Polls for KinesisStream {
    async fn iterator(&self, shard: &str, from: &ReadFrom) -> Result<Option<String>, ReadError> {
        let (kind, sequence, timestamp) = starting_place(from);
        let call = self.client.get_shard_iterator().shard_id(shard).shard_iterator_type(kind);
        let call = call.set_stream_name(self.stream.name_unless_arn()).set_stream_arn(self.stream.arn.clone());
        let reply = call.set_starting_sequence_number(sequence).set_timestamp(timestamp).send().await;
        Ok(reply.called("GetShardIterator")?.shard_iterator)
    }

    async fn records(&mut self, iterator: &str, limit: usize) -> Result<(Reading, Option<String>), ReadError> {
        let interceptor = ReplyInterceptor::taking_body(r#"{"Records":[]}"#);
        let deadline = time::after(self.intake.timeout);
        let call = self
            .client
            .get_records()
            .shard_iterator(iterator)
            .limit(limit as i32)
            .set_stream_arn(self.stream.arn.clone());
        call.customize().interceptor(interceptor.clone()).send().await.called("GetRecords")?;
        let reply = decode(&self.intake.receive_all(interceptor.into_body(), deadline).await?.bytes)?;
        Ok((Reading { lag: lag_of(&reply), records: reply.records, is_end: false }, reply.next_shard_iterator))
    }
}
