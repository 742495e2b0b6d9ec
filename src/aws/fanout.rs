//! Enhanced fan-out. Events are taken from the connection only when asked for, so backpressure buffers nothing.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_kinesis::types::StartingPosition;
use aws_smithy_eventstream::frame::read_message_from;
use aws_smithy_types::event_stream::Message;
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};

use super::body::{Body, ReplyInterceptor};
use super::consumer::Consumer;
use super::fault::Called;
use super::kinesis_calls::{KinesisCalls, decode, lag_of, starting_place};
use super::polling::Poller;
use crate::codec::reply::Reply;
use crate::model::{SequenceNumber, Shard, time};
use crate::stream::{ReadError, ReadErrorKind, ReadFrom, Reading, ShardReader};

/// The service takes one subscription per shard and second.
const SUBSCRIPTION_GAP: Duration = Duration::from_secs(1);
/// A quiet shard sends an event about this often, so a shorter silence means nothing.
const HEARTBEAT: Duration = Duration::from_secs(6);
/// LocalStack breaks a subscription at a shard's end instead of reporting it. A poll does report it.
const BREAKS_BEFORE_POLL: u32 = 2;

pub(super) struct Subscriber {
    kinesis: KinesisCalls,
    consumer: Arc<Consumer>,
    shard: Shard,
    subscription: Option<(Body, String)>,
    subscribe_after: Instant,
    /// Where the fetcher stands if it has taken all that was read.
    place: ReadFrom,
    /// At or past `place`, with no record in between.
    continuation: Option<SequenceNumber>,
    /// Subscriptions that broke or ran out since the last record.
    breaks: u32,
    poller: Poller<KinesisCalls>,
}

impl Subscriber {
    pub fn new(kinesis: KinesisCalls, consumer: Arc<Consumer>, shard: &Shard) -> Self {
        Self {
            poller: Poller::new(kinesis.clone(), shard),
            kinesis,
            consumer,
            shard: shard.clone(),
            subscription: None,
            subscribe_after: Instant::now(),
            place: ReadFrom::Start,
            continuation: None,
            breaks: 0,
        }
    }

    async fn subscribe(&mut self, arn: &str) -> Result<Body, ReadError> {
        sleep_until(self.subscribe_after).await;
        self.subscribe_after = Instant::now() + SUBSCRIPTION_GAP;
        let from = self.continuation.clone().map_or_else(|| self.place.clone(), ReadFrom::After);
        let (kind, sequence, timestamp) = starting_place(&from);
        let start =
            StartingPosition::builder().r#type(kind).set_sequence_number(sequence).set_timestamp(timestamp).build();
        let call = self.kinesis.link.client.subscribe_to_shard().consumer_arn(arn).shard_id(self.shard.id());
        let interceptor = ReplyInterceptor::taking_body("");
        let reply = call
            .starting_position(start.map_err(ReadError::fatal)?)
            .customize()
            .interceptor(interceptor.clone())
            .send()
            .await;
        match reply.called("SubscribeToShard") {
            Err(error) if error.kind == ReadErrorKind::BadPlace && self.continuation.take().is_some() => {
                Err(ReadError::transient(error))
            }
            reply => reply.map(|_| interceptor.into_body()),
        }
    }

    /// None once the subscription has run its course.
    async fn next_event(&self, body: &mut Body) -> Result<Option<Reply>, ReadError> {
        loop {
            let mut prelude = Vec::new();
            let intake = &self.kinesis.intake;
            let deadline = time::after(intake.timeout.max(HEARTBEAT));
            body.fill(&mut prelude, 4, deadline).await?;
            let Some(&length) = prelude.first_chunk() else { return Ok(None) };
            let frame = intake.receive(body, prelude, Some(u32::from_be_bytes(length) as usize), deadline).await?;
            let malformed = |cause| ReadError::transient(format_args!("an event is malformed: {cause}"));
            let message = read_message_from(&frame.bytes[..]).map_err(malformed)?;
            match (header(&message, ":message-type"), header(&message, ":event-type")) {
                ("event", "SubscribeToShardEvent") => return decode(message.payload()).map(Some),
                ("event", _) => {}
                _ => return Err(exception(&message)),
            }
        }
    }

    fn take(&mut self, reply: Reply) -> Reading {
        // LocalStack's lag is always 0 here, and an idle subscription's continuation can be "0".
        let continuation = reply.continuation_sequence_number.as_deref().filter(|number| !number.is_empty());
        let may_be_end = continuation.is_none();
        let is_end = may_be_end && reply.names_children();
        let continuation = continuation.and_then(|number| number.parse().ok());
        let reading = Reading { lag: lag_of(&reply), records: reply.records, is_end, may_be_end, ..Reading::default() };
        self.place = reading.next().unwrap_or_else(|| self.place.clone());
        self.continuation = continuation.filter(|number: &SequenceNumber| match &self.place {
            ReadFrom::At(last) | ReadFrom::After(last) => number > last,
            ReadFrom::Start | ReadFrom::Time(_) => number.as_str() != "0",
        });
        self.breaks = if reading.records.is_empty() { self.breaks } else { 0 };
        reading
    }
}

#[async_trait]
impl ShardReader for Subscriber {
    async fn read(&mut self, from: &ReadFrom, limit: usize) -> Result<Reading, ReadError> {
        if self.place != *from {
            self.place = from.clone();
            self.continuation = None;
            self.subscription = None;
        }
        loop {
            if self.subscription.is_none() && self.breaks >= BREAKS_BEFORE_POLL && self.kinesis.is_closed(&self.shard) {
                self.breaks = 0;
                // A role that may only subscribe is refused here, and subscribes again.
                if let Ok(reading) = self.poller.read(from, limit).await {
                    return Ok(reading);
                }
            }
            let (body, arn) = match self.subscription.take() {
                Some((body, arn)) => (Ok(body), arn),
                None => {
                    let arn = self.consumer.arn().await?;
                    (self.subscribe(&arn).await, arn)
                }
            };
            let was_subscribed = body.is_ok();
            let event = async {
                let mut body = body?;
                Ok::<_, ReadError>(self.next_event(&mut body).await?.map(|reply| (reply, body)))
            };
            match event.await {
                Ok(None) => self.breaks += 1,
                Ok(Some((reply, body))) => {
                    self.subscription = Some((body, arn));
                    return Ok(self.take(reply));
                }
                Err(error) => {
                    self.breaks += u32::from(was_subscribed && error.kind == ReadErrorKind::Transient);
                    if error.kind == ReadErrorKind::NotFound {
                        self.consumer.doubt(&arn).await;
                    }
                    return Err(error);
                }
            }
        }
    }

    fn is_pushed(&self) -> bool {
        true
    }
}

fn header<'a>(message: &'a Message, name: &str) -> &'a str {
    let found = message.headers().iter().find(|header| header.name().as_str() == name);
    found.and_then(|header| header.value().as_string().ok()).map_or("", |value| value.as_str())
}

fn exception(message: &Message) -> ReadError {
    #[derive(Default, Deserialize)]
    struct Words {
        #[serde(alias = "Message")]
        message: String,
    }
    let Words { message: words } = serde_json::from_slice(message.payload()).unwrap_or_default();
    let code = [header(message, ":exception-type"), header(message, ":error-code")].concat();
    ReadError::from_code("a subscription", &code, &words, 500)
}
