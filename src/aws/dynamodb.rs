//! DynamoDB Streams. A record's data is the change record just as the service wrote it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_dynamodbstreams::Client;
use aws_sdk_dynamodbstreams::types::{self, ShardIteratorType};
use aws_types::sdk_config::Builder;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::StreamName;
use super::body::{Intake, ReplyInterceptor};
use super::fault::{Called, patiently};
use super::polling::{Poller, Polls};
use super::transport::{Transport, Width};
use crate::model::{SequenceNumber, Shard, time};
use crate::stream::{Listing, ReadError, ReadFrom, Reading, RecordPublisher, ShardReader};

const RETENTION: Duration = Duration::from_hours(24);
const LARGEST_LIMIT: usize = 1000;
/// The service reports no lag, and empty pages can precede records. So many in a row count as caught up.
const EMPTY_PAGES_WHEN_CAUGHT_UP: u32 = 10;

#[derive(Clone)]
pub(super) struct TableStream {
    client: Client,
    stream: Arc<StreamName>,
    intake: Intake,
    is_closed: bool,
    empty_pages: u32,
    last_arrival: Option<i64>,
}

impl TableStream {
    pub fn new(config: &SdkConfig, stream: &StreamName, intake: &Intake) -> Self {
        let config = Transport::new(config).equip(config.to_builder(), Builder::http_client, Width::Narrow, false);
        let client = Client::new(&config.build());
        let stream = Arc::new(stream.clone());
        Self { client, stream, intake: intake.clone(), is_closed: false, empty_pages: 0, last_arrival: None }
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
            let page = patiently(send)
                .await?
                .stream_description
                .ok_or_else(|| ReadError::transient("DescribeStream gave no stream"))?;
            shards.extend(page.shards().iter().filter_map(|listed| self.shard(listed)));
            after = page.last_evaluated_shard_id;
            if after.is_none() {
                let created = page.creation_request_date_time.map(|created| time::from_seconds(created.as_secs_f64()));
                return Ok(Listing {
                    created,
                    retention: Some(RETENTION),
                    ..Listing::new(shards, interceptor.service_time())
                });
            }
        }
    }

    fn open(&self, shard: &Shard) -> Box<dyn ShardReader> {
        Box::new(TableReader(Poller::new(Self { is_closed: shard.is_closed(), ..self.clone() }, shard), None))
    }
}

/// Finds a time by reading from the start, which every endpoint can do. It holds the last record that it passed over.
struct TableReader(Poller<TableStream>, Option<ReadFrom>);

#[async_trait]
impl ShardReader for TableReader {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        let Self(poller, passed) = self;
        let &ReadFrom::Time(start) = from else { return poller.read(from, limit).await };
        let mut reading = match poller.read(passed.as_ref().unwrap_or(&ReadFrom::Start), limit).await {
            Err(error) if error.kind == crate::stream::ReadErrorKind::Trimmed => {
                *passed = None;
                return Err(ReadError::transient(error));
            }
            reading => reading?,
        };
        // Creation times are rounded down to the second.
        let early = reading.records.entries.iter().take_while(|entry| entry.arrival < start - start % 1000).count();
        if let Some(last) = reading.records.entries[..early].last() {
            *passed = Some(ReadFrom::After(SequenceNumber::from_checked(reading.records.sequence(last))));
            reading.records.entries.drain(..early);
            reading.lag = reading.lag.max(Duration::from_millis(1));
        }
        Ok(reading)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page<'a> {
    #[serde(borrow)]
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
    async fn iterator(&self, shard: &str, from: &ReadFrom) -> Result<Option<String>, ReadError> {
        let (kind, sequence) = match from {
            ReadFrom::Start | ReadFrom::Time(_) => (ShardIteratorType::TrimHorizon, None),
            ReadFrom::At(sequence) => (ShardIteratorType::AtSequenceNumber, Some(sequence.to_string())),
            ReadFrom::After(sequence) => (ShardIteratorType::AfterSequenceNumber, Some(sequence.to_string())),
        };
        let call = self.client.get_shard_iterator().set_stream_arn(self.stream.arn.clone()).shard_id(shard);
        Ok(call
            .shard_iterator_type(kind)
            .set_sequence_number(sequence)
            .send()
            .await
            .called("GetShardIterator")?
            .shard_iterator)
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
        self.empty_pages = if newest.is_some() { 0 } else { self.empty_pages.saturating_add(1) };
        self.last_arrival = newest.or(self.last_arrival);
        if self.is_closed || self.empty_pages < EMPTY_PAGES_WHEN_CAUGHT_UP {
            reading.lag = self
                .last_arrival
                .map_or(RETENTION, |last| time::between(last, time::local_now()))
                .clamp(Duration::from_millis(1), RETENTION);
        }
        Ok((reading, next))
    }
}
