//! DynamoDB Streams. A record's data is the change record just as the service wrote it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_dynamodbstreams::Client;
use aws_sdk_dynamodbstreams::primitives::DateTime;
use aws_sdk_dynamodbstreams::types::{self, ShardIteratorType, StreamStatus};
use aws_types::sdk_config::Builder;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::StreamName;
use super::body::{Intake, ReplyInterceptor};
use super::fault::{Called, retry_briefly};
use super::polling::{Poller, Polls};
use super::table_tip::{RETENTION, TipFinder};
use super::transport::{Transport, Width, client_on};
use crate::record::{SequenceNumber, Shard};
use crate::source::error::{ReadError, ReadErrorKind};
use crate::source::publisher::{Listing, ReadFrom, Reading, RecordPublisher, ShardReader};
use crate::util::time;

const LARGEST_LIMIT: usize = 1000;
/// The account may make ten such calls a second.
const PAGE_GAP: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct TableStream {
    client: Client,
    stream: Arc<StreamName>,
    intake: Intake,
    /// Cleared where the endpoint refuses `AT_TIMESTAMP`, as older ones do.
    seeks_by_time: bool,
    tip: TipFinder,
}

impl TableStream {
    pub fn new(config: &SdkConfig, stream: &StreamName, intake: &Intake) -> Self {
        let pool = Transport::new(config).pool(Width::Narrow, false);
        let config = pool.into_iter().map(client_on).fold(config.to_builder(), Builder::http_client);
        let client = Client::new(&config.build());
        let stream = Arc::new(stream.clone());
        Self { client, stream, intake: intake.clone(), seeks_by_time: true, tip: TipFinder::default() }
    }

    fn shard(&self, listed: &types::Shard) -> Option<Shard> {
        let shard = listed
            .parent_shard_id()
            .into_iter()
            .fold(Shard::new(&self.stream.name, listed.shard_id()?), Shard::with_parent);
        let is_closed = listed.sequence_number_range().is_some_and(|range| range.ending_sequence_number().is_some());
        Some(if is_closed { shard.closed() } else { shard })
    }
}

#[async_trait]
impl RecordPublisher for TableStream {
    fn stream(&self) -> &str {
        &self.stream.name
    }

    async fn list(&self) -> Result<Listing, ReadError> {
        let mut shards = Vec::new();
        let mut after = None;
        let interceptor = ReplyInterceptor::default();
        loop {
            let call = self
                .client
                .describe_stream()
                .set_stream_arn(self.stream.arn.clone())
                .set_exclusive_start_shard_id(after);
            let send = || async {
                call.clone().customize().interceptor(interceptor.clone()).send().await.called("DescribeStream")
            };
            let page = retry_briefly(send)
                .await?
                .stream_description
                .ok_or_else(|| ReadError::transient("DescribeStream gave no stream"))?;
            shards.extend(page.shards().iter().filter_map(|listed| self.shard(listed)));
            after = page.last_evaluated_shard_id.filter(|id| !id.is_empty());
            if after.is_none() {
                let created = page.creation_request_date_time.map(|created| time::from_seconds(created.as_secs_f64()));
                return Ok(Listing {
                    created,
                    retention: Some(RETENTION),
                    arn: self.stream.arn.clone(),
                    is_disabled: matches!(page.stream_status, Some(StreamStatus::Disabling | StreamStatus::Disabled)),
                    ..Listing::new(shards, interceptor.service_time())
                });
            }
            tokio::time::sleep(PAGE_GAP).await;
        }
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        let calls = Self { tip: TipFinder::new(shard.is_closed()), ..self.clone() };
        Box::new(TableReader { poller: Poller::new(calls, shard), passed: None })
    }
}

struct TableReader {
    poller: Poller<TableStream>,
    /// On the way to a start time: the place after the last record that was too early.
    passed: Option<ReadFrom>,
}

/// Creation times are rounded down to the second, so a start time must be too.
fn whole_second(time: i64) -> i64 {
    time - time % 1000
}

impl TableReader {
    async fn read_from_time(&mut self, start: i64, limit: usize) -> Result<Reading, ReadError> {
        let from = self.passed.clone().unwrap_or(ReadFrom::Time(start));
        let mut reading = self.poller.read(&from, limit).await?;
        let early = reading.records.entries.iter().take_while(|entry| entry.arrival < whole_second(start)).count();
        if let Some(last) = reading.records.entries[..early].last() {
            self.passed = Some(ReadFrom::After(SequenceNumber::from_checked(reading.records.sequence(last))));
            reading.records.entries.drain(..early);
            reading.lag = reading.lag.max(Duration::from_millis(1));
        }
        Ok(reading)
    }
}

#[async_trait]
impl ShardReader for TableReader {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        let outcome = match from {
            ReadFrom::Time(start) => self.read_from_time(*start, limit).await,
            _ => self.poller.read(from, limit).await,
        };
        let has_read_here =
            matches!(from, ReadFrom::At(_) | ReadFrom::After(_)) || self.poller.service.tip.was_reached();
        outcome.map_err(|error| match error.kind {
            // The trim point moves all the time, also between the call for an iterator and its first page.
            ReadErrorKind::Trimmed if !has_read_here => {
                self.passed = None;
                ReadError::new(ReadErrorKind::ExpiredIterator, error)
            }
            ReadErrorKind::NotFound => ReadError::new(ReadErrorKind::ShardGone, error),
            _ => error,
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page<'a> {
    #[serde(borrow, default)]
    records: Vec<&'a RawValue>,
    next_shard_iterator: Option<String>,
}

#[derive(Deserialize)]
struct Change {
    dynamodb: Details,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Details {
    approximate_creation_date_time: Option<f64>,
    /// Sorted by name, so that one item always gives one text.
    keys: BTreeMap<String, BTreeMap<String, String>>,
    sequence_number: SequenceNumber,
}

fn decode(body: &[u8]) -> serde_json::Result<(Reading, Option<String>)> {
    let page = serde_json::from_slice::<Page<'_>>(body)?;
    let mut reading = Reading::default();
    for record in page.records {
        let Change { dynamodb: change } = serde_json::from_str(record.get())?;
        let arrival = change.approximate_creation_date_time.map_or_else(time::local_now, time::from_seconds);
        reading.push(
            &change.sequence_number,
            Some(&serde_json::to_string(&change.keys)?),
            record.get().as_bytes(),
            arrival,
        );
    }
    Ok((reading, page.next_shard_iterator))
}

#[async_trait]
impl Polls for TableStream {
    async fn iterator(&mut self, shard: &str, from: &ReadFrom) -> Result<Option<String>, ReadError> {
        self.tip.rewind();
        let call = self.client.get_shard_iterator().set_stream_arn(self.stream.arn.clone()).shard_id(shard);
        if let ReadFrom::Time(start) = *from
            && self.seeks_by_time
        {
            let at_time = call.clone().shard_iterator_type(ShardIteratorType::AtTimestamp);
            match at_time.timestamp(DateTime::from_millis(whole_second(start))).send().await.called("GetShardIterator")
            {
                Err(error) if matches!(error.kind, ReadErrorKind::BadPlace | ReadErrorKind::Fatal) => {
                    self.seeks_by_time = false
                }
                // A time before the trim point means the oldest record.
                Err(error) if error.kind == ReadErrorKind::Trimmed => {}
                reply => return Ok(reply?.shard_iterator),
            }
        }
        let call = match from {
            ReadFrom::Start | ReadFrom::Time(_) => call.shard_iterator_type(ShardIteratorType::TrimHorizon),
            ReadFrom::At(sequence) => {
                call.shard_iterator_type(ShardIteratorType::AtSequenceNumber).sequence_number(sequence.as_str())
            }
            ReadFrom::After(sequence) => {
                call.shard_iterator_type(ShardIteratorType::AfterSequenceNumber).sequence_number(sequence.as_str())
            }
        };
        Ok(call.send().await.called("GetShardIterator")?.shard_iterator)
    }

    async fn records(&mut self, iterator: &str, limit: usize) -> Result<(Reading, Option<String>), ReadError> {
        let interceptor = ReplyInterceptor::taking_body("{}");
        let deadline = time::after(self.intake.timeout);
        let call = self.client.get_records().shard_iterator(iterator).limit(limit.min(LARGEST_LIMIT) as i32);
        call.customize().interceptor(interceptor.clone()).send().await.called("GetRecords")?;
        let body = self.intake.receive_all(interceptor.into_body(), deadline).await?;
        let (mut reading, next) = decode(&body.bytes)
            .map_err(|cause| ReadError::transient(format_args!("the reply is malformed: {cause}")))?;
        let newest = reading.records.entries.last().map(|last| last.arrival);
        reading.lag = self.tip.note_page(newest, time::local_now());
        reading.is_crossing_gap = self.tip.is_crossing_gap();
        Ok((reading, next))
    }
}
