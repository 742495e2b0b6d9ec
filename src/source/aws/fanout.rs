//! Enhanced fan-out. Events are taken from the connection only when asked for, so backpressure buffers nothing.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_kinesis::types::StartingPosition;
use aws_smithy_eventstream::frame::read_message_from;
use aws_smithy_types::event_stream::Message;
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};

use super::body::{Body, ReplyInterceptor};
use super::consumer::Consumer;
use super::fast_get_records::Templates;
use super::fault::Called;
use super::kinesis_calls::{KinesisCalls, Link, decode, lag_of, starting_place};
use super::polling::Poller;
use super::transport::{Transport, Width};
use crate::codec::reply::Reply;
use crate::record::{SequenceNumber, Shard};
use crate::source::error::{ReadError, ReadErrorKind};
use crate::source::publisher::{ReadFrom, Reading, ShardReader};
use crate::util::time;

/// The service takes one subscription per shard and second.
const SUBSCRIPTION_GAP: Duration = Duration::from_secs(1);
/// A quiet shard sends an event about this often, so a shorter silence means nothing.
const HEARTBEAT: Duration = Duration::from_secs(6);
/// LocalStack breaks a subscription at a shard's end instead of reporting it. A poll does report it.
const BREAKS_BEFORE_POLL: u32 = 2;

/// From this lag on, a shard may be held back by its narrow window.
const BEHIND: Duration = Duration::from_secs(5);
/// A subscription that has carried less could have done so through a narrow window.
const BUSY_BYTES_PER_SECOND: f64 = 128_000.0;

/// The right to a wide window, and what was made of it.
struct WideWindow {
    _permit: OwnedSemaphorePermit,
    since: Instant,
    bytes: usize,
}

impl WideWindow {
    fn try_new(kinesis: &KinesisCalls, is_behind: bool) -> Option<Self> {
        Some(Self { _permit: kinesis.intake.widen_subscription(is_behind)?, since: Instant::now(), bytes: 0 })
    }

    fn is_idle(&self) -> bool {
        let seconds = self.since.elapsed().as_secs_f64();
        seconds > 60.0 && (self.bytes as f64) < BUSY_BYTES_PER_SECOND * seconds
    }
}

pub(super) struct Subscriber {
    kinesis: KinesisCalls,
    transport: Transport,
    /// Only a few shards can have one. An idle shard gives it up at its next subscription, for one that is behind.
    wide_window: Option<WideWindow>,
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
    pub fn new(kinesis: KinesisCalls, transport: Transport, consumer: Arc<Consumer>, shard: &Shard) -> Self {
        let mut subscriber = Self {
            poller: Poller::new(kinesis.clone(), shard),
            wide_window: WideWindow::try_new(&kinesis, false),
            kinesis,
            transport,
            consumer,
            shard: shard.clone(),
            subscription: None,
            subscribe_after: Instant::now(),
            place: ReadFrom::Start,
            continuation: None,
            breaks: 0,
        };
        subscriber.reconnect();
        subscriber
    }

    /// A window's size is fixed for its connection.
    fn reconnect(&mut self) {
        let width = if self.wide_window.is_some() { Width::Wide } else { Width::Narrow };
        let pool = self.transport.pool(width, true);
        self.kinesis.link = Link::new(self.kinesis.link.client.config(), pool, None, Templates::default());
    }

    fn widen_if_behind(&mut self, reading: &Reading) {
        if let Some(window) = &mut self.wide_window {
            window.bytes += reading.records.data_bytes();
        } else if reading.lag >= BEHIND && self.subscribe_after + BEHIND <= Instant::now() {
            self.wide_window = WideWindow::try_new(&self.kinesis, true);
            if self.wide_window.is_some() {
                self.subscription = None;
                self.reconnect();
            }
        }
    }

    async fn subscribe(&mut self, arn: &str) -> Result<Body, ReadError> {
        if self.wide_window.take_if(|window| window.is_idle()).is_some() {
            self.reconnect();
        } else if let Some(window) = &mut self.wide_window {
            window.since = Instant::now();
            window.bytes = 0;
        }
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
                    let reading = self.take(reply);
                    self.widen_if_behind(&reading);
                    return Ok(reading);
                }
                Err(error) => {
                    self.breaks += u32::from(was_subscribed && error.kind == ReadErrorKind::Transient);
                    if error.kind == ReadErrorKind::NotFound {
                        self.consumer.invalidate(&arn).await;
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
    struct ErrorBody {
        #[serde(alias = "Message")]
        message: String,
    }
    let ErrorBody { message: words } = serde_json::from_slice(message.payload()).unwrap_or_default();
    let code = [header(message, ":exception-type"), header(message, ":error-code")].concat();
    ReadError::from_code("a subscription", &code, &words, 500)
}
