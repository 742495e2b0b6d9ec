//! Lists a Kinesis stream, and opens its shards for polling or fan-out.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;

use aws_sdk_kinesis::types::{self, RecordDistributionStrategy, StreamDescriptionSummary};
use parking_lot::Mutex;

use super::body::{Intake, ReplyInterceptor};
use super::consumer::Consumer;
use super::fanout::Subscriber;
use super::fast_get_records::Templates;
use super::fault::{Called, retry_briefly};
use super::kinesis_calls::{KinesisCalls, Link, describe};
use super::polling::Poller;
use super::transport::{Transport, Width};
use super::{Access, StreamName};
use crate::record::Shard;
use crate::source::credentials::CredentialsCache;
use crate::source::error::{ReadError, ReadErrorKind};
use crate::source::publisher::{Listing, RecordPublisher, ShardReader};
use crate::util::{WarningLimit, time};

pub(super) struct KinesisStream {
    calls: KinesisCalls,
    wide_link: Link,
    transport: Transport,
    consumer: Option<Arc<Consumer>>,
    described: Mutex<Option<Described>>,
    warnings: WarningLimit,
}

/// The last summary, and the newest shard that was listed with it.
struct Described {
    summary: StreamDescriptionSummary,
    witness: types::Shard,
}

impl Described {
    /// A recreated stream has the same ids for its shards, and other sequence numbers.
    fn fits(&self, listed: &[types::Shard]) -> bool {
        let first_number =
            |shard: &types::Shard| Some(shard.sequence_number_range()?.starting_sequence_number().to_owned());
        listed.iter().any(|shard| {
            shard.shard_id() == self.witness.shard_id() && first_number(shard) == first_number(&self.witness)
        })
    }
}

impl KinesisStream {
    pub fn new(
        config: &SdkConfig,
        credentials: Option<CredentialsCache>,
        stream: &StreamName,
        access: &Access,
        intake: &Intake,
    ) -> Self {
        let transport = Transport::new(config);
        let usual = aws_sdk_kinesis::Config::from(config);
        let templates = Templates::default();
        let link = |width| Link::new(&usual, transport.pool(width, false), credentials.clone(), templates.clone());
        let narrow_link = link(Width::Narrow);
        Self {
            wide_link: link(Width::Wide),
            consumer: access.consumer.as_ref().map(|name| Arc::new(Consumer::new(&narrow_link.client, stream, name))),
            calls: KinesisCalls {
                link: narrow_link,
                stream: Arc::new(stream.clone()),
                intake: intake.clone(),
                closed: Arc::default(),
                _width: None,
            },
            transport,
            described: Mutex::default(),
            warnings: WarningLimit::default(),
        }
    }

    async fn list_shards(&self, interceptor: &ReplyInterceptor) -> Result<Vec<types::Shard>, ReadError> {
        let KinesisCalls { link: Link { client, .. }, stream, .. } = &self.calls;
        let mut shards = Vec::new();
        let mut call =
            client.list_shards().set_stream_name(stream.name_unless_arn()).set_stream_arn(stream.arn.clone());
        loop {
            let send = || async {
                call.clone().customize().interceptor(interceptor.clone()).send().await.called("ListShards")
            };
            let page = retry_briefly(send).await?;
            shards.extend(page.shards.unwrap_or_default());
            let Some(token) = page.next_token.filter(|token| !token.is_empty()) else { return Ok(shards) };
            // The service refuses a token that comes with the stream.
            call = client.list_shards().next_token(token);
        }
    }

    /// The stream's summary, and whether it is an earlier one.
    ///
    /// The whole account shares 20 such calls a second. While they fail, the last summary serves, so that discovery goes on.
    async fn summary(&self, listed: &[types::Shard]) -> Result<(StreamDescriptionSummary, bool), ReadError> {
        let earlier = self
            .described
            .lock()
            .as_ref()
            .filter(|described| described.fits(listed))
            .map(|described| described.summary.clone());
        let ask = || describe(&self.calls.link.client, &self.calls.stream);
        let answer = if earlier.is_some() { ask().await } else { retry_briefly(ask).await };
        let is_passing = |error: &ReadError| matches!(error.kind, ReadErrorKind::Throttled | ReadErrorKind::Transient);
        let (summary, is_stale) = match (answer, earlier) {
            (Err(error), Some(earlier)) if is_passing(&error) => {
                self.warnings
                    .warn(format_args!("stream {:?}: {error}; its retention is taken to be unchanged", self.stream()));
                (earlier, true)
            }
            (answer, _) => (answer?, false),
        };
        *self.described.lock() =
            listed.last().map(|witness| Described { summary: summary.clone(), witness: witness.clone() });
        Ok((summary, is_stale))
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
        let interceptor = ReplyInterceptor::default();
        let listed = self.list_shards(&interceptor).await?;
        // Asked last, so that shards of a recreated stream never come with the old one's creation time.
        let (summary, is_retention_stale) = self.summary(&listed).await?;
        if listed.is_empty() {
            return Err(ReadError::transient("the stream has no shards yet"));
        }
        let shards: Vec<_> = listed.iter().map(|listed| self.shard(listed)).collect();
        *self.calls.closed.lock() = shards.iter().filter(|shard| shard.is_closed()).cloned().collect();
        let hours = u64::try_from(summary.retention_period_hours()).ok().filter(|hours| *hours > 0);
        Ok(Listing {
            created: Some(time::from_seconds(summary.stream_creation_timestamp().as_secs_f64())),
            retention: hours.map(Duration::from_hours),
            keeps_keys_together: summary.record_distribution_strategy() != Some(&RecordDistributionStrategy::Auto),
            is_retention_stale,
            arn: Some(summary.stream_arn().into()),
            ..Listing::new(shards, interceptor.service_time())
        })
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        if let Some(consumer) = &self.consumer {
            return Box::new(Subscriber::new(self.calls.clone(), self.transport.clone(), consumer.clone(), shard));
        }
        let (width, _width) = self.calls.intake.width();
        let link = match width {
            Width::Wide => self.wide_link.clone(),
            Width::Narrow => self.calls.link.clone(),
        };
        Box::new(Poller::new(KinesisCalls { link, _width, ..self.calls.clone() }, shard))
    }
}
