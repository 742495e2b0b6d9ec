//! Lists a Kinesis stream, and opens its shards for polling or fan-out.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::config::Builder;
use aws_sdk_kinesis::types::{self, RecordDistributionStrategy};

use super::body::Intake;
use super::consumer::Consumer;
use super::fanout::Subscriber;
use super::fault::{Called, patiently};
use super::kinesis_calls::{KinesisCalls, describe};
use super::polling::Poller;
use super::transport::{Transport, Width};
use super::{Access, StreamName};
use crate::model::{Shard, time};
use crate::stream::{Listing, ReadError, RecordPublisher, ShardReader};

pub(super) struct KinesisStream {
    calls: KinesisCalls,
    wide_client: Client,
    transport: Transport,
    consumer: Option<Arc<Consumer>>,
}

impl KinesisStream {
    pub fn new(config: &SdkConfig, stream: &StreamName, access: &Access, intake: &Intake) -> Self {
        let transport = Transport::new(config);
        let usual = aws_sdk_kinesis::Config::from(config);
        let client = over(&transport, &usual, Width::Narrow, false);
        Self {
            wide_client: over(&transport, &usual, Width::Wide, false),
            consumer: access.consumer.as_ref().map(|name| Arc::new(Consumer::new(&client, stream, name))),
            calls: KinesisCalls {
                client,
                stream: Arc::new(stream.clone()),
                intake: intake.clone(),
                closed: Arc::default(),
                _width: None,
            },
            transport,
        }
    }

    fn shard(&self, listed: &types::Shard) -> Shard {
        let mut shard = Shard::new(&self.calls.stream.name, listed.shard_id());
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

#[async_trait]
impl RecordPublisher for KinesisStream {
    fn stream(&self) -> &str {
        &self.calls.stream.name
    }

    async fn list(&self) -> Result<Listing, ReadError> {
        let mut shards = Vec::new();
        let mut token = None;
        loop {
            // The service refuses a token that comes with the stream.
            let call = match token {
                None => self
                    .calls
                    .client
                    .list_shards()
                    .set_stream_name(self.calls.stream.name_unless_arn())
                    .set_stream_arn(self.calls.stream.arn.clone()),
                token => self.calls.client.list_shards().set_next_token(token),
            };
            let page = patiently(|| async { call.clone().send().await.called("ListShards") }).await?;
            shards.extend(page.shards().iter().map(|listed| self.shard(listed)));
            token = page.next_token;
            if token.is_none() {
                break;
            }
        }
        // Asked last, so that shards of a recreated stream never come with the old one's creation time.
        let (summary, time) = patiently(|| describe(&self.calls.client, &self.calls.stream)).await?;
        if shards.is_empty() {
            return Err(ReadError::transient("the stream has no shards yet"));
        }
        *self.calls.closed.lock() = shards.iter().filter(|shard| shard.is_closed()).cloned().collect();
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
        let (width, _width) = self.calls.intake.width();
        let client = match (&self.consumer, width) {
            (Some(_), _) => over(&self.transport, self.calls.client.config(), width, true),
            (None, Width::Wide) => self.wide_client.clone(),
            (None, Width::Narrow) => self.calls.client.clone(),
        };
        let own = KinesisCalls { client, _width, ..self.calls.clone() };
        match &self.consumer {
            Some(consumer) => Box::new(Subscriber::new(own, consumer.clone(), shard)),
            None => Box::new(Poller::new(own, shard)),
        }
    }
}

fn over(transport: &Transport, config: &aws_sdk_kinesis::Config, width: Width, offers_http2: bool) -> Client {
    Client::from_conf(transport.equip(config.to_builder(), Builder::http_client, width, offers_http2).build())
}
