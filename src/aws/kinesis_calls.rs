//! The calls to one Kinesis stream that listing, polling and fan-out have in common.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_kinesis::Client;
use aws_sdk_kinesis::primitives::DateTime;
use aws_sdk_kinesis::types::{self, ShardIteratorType};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::StreamName;
use super::body::{Intake, ReplyInterceptor};
use super::fault::Called;
use super::polling::Polls;
use crate::codec::reply::{self, Reply};
use crate::model::{Shard, time};
use crate::stream::{ReadError, ReadFrom, Reading};

/// One reader's way to its stream.
#[derive(Clone)]
pub(super) struct KinesisCalls {
    pub client: Client,
    pub stream: Arc<StreamName>,
    pub intake: Intake,
    /// The closed shards, as of the last listing.
    pub closed: Arc<Mutex<HashSet<Shard>>>,
    /// Held while `client` has wide connections.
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
        Ok((Reading { lag: lag_of(&reply), records: reply.records, ..Reading::default() }, reply.next_shard_iterator))
    }
}
