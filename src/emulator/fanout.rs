//! Consumers and their subscriptions.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use futures_util::stream::{self, Stream as Frames, StreamExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout_at};

use super::service::Service;
use super::streams::{Stream, now};
use super::wire::{Answer, Refusal, Request};
use super::{Call, Fault};

const CREATING_MS: i64 = 150;
const MOST_CONSUMERS: usize = 20;

impl Stream {
    pub fn consumer(&self, request: &Request) -> Answer {
        let arn = request.optional::<String>("ConsumerARN")?;
        let named = arn.as_ref().and_then(|arn| Some(arn.split('/').nth(3)?.split(':').next()?.to_owned()));
        let name = named.map_or_else(|| request.required("ConsumerName"), Ok)?;
        let found =
            self.consumers.get(&name).map(|created| (*created, format!("{}/consumer/{name}:{created}", self.arn())));
        let (created, own_arn) = found
            .filter(|(_, own)| arn.is_none_or(|arn| arn == *own))
            .ok_or_else(|| Refusal::not_found(format_args!("Consumer {name}")))?;
        let status = if now() - created < CREATING_MS { "CREATING" } else { "ACTIVE" };
        Ok(json!({"ConsumerName": name, "ConsumerARN": own_arn, "ConsumerStatus": status,
            "ConsumerCreationTimestamp": created / 1000, "StreamARN": self.arn()}))
    }

    pub fn register(&mut self, request: &Request) -> Answer {
        let name: String = request.required("ConsumerName")?;
        if self.consumers.contains_key(&name) {
            return Err(Refusal::in_use(format!("Consumer {name} already exists.")));
        }
        if self.consumers.len() >= MOST_CONSUMERS {
            return Err(Refusal::new(
                "LimitExceededException",
                format!("A stream can have {MOST_CONSUMERS} consumers."),
            ));
        }
        self.consumers.insert(name, now());
        Ok(json!({"Consumer": self.consumer(request)?}))
    }

    pub fn deregister(&mut self, request: &Request) -> Answer {
        let consumer = self.consumer(request)?;
        self.consumers.retain(|name, _| consumer["ConsumerName"] != **name);
        Ok(json!({}))
    }
}

struct Subscription {
    service: Arc<Service>,
    request: Request,
    call: Call,
    began: Instant,
    next: usize,
    heartbeat_at: Instant,
    is_over: bool,
}

pub(super) fn subscribe(
    service: &Arc<Service>,
    request: Request,
    call: Call,
) -> Answer<impl Frames<Item = io::Result<Vec<u8>>> + use<>> {
    let mut world = service.world.lock();
    let began = Instant::now();
    let gap = world.limits.resubscribe_after;
    let stream = world.stream(&request.stream_name()?)?;
    let index = stream.find(&request.required::<String>("ShardId")?)?;
    let arn = request.required::<String>("ConsumerARN")?;
    let is_too_soon = stream.shards[index].subscribed.get(&arn).is_some_and(|last| began - *last < gap);
    if stream.consumer(&request)?["ConsumerStatus"] != "ACTIVE" || is_too_soon {
        return Err(Refusal::in_use("The consumer is not active, or has just subscribed to this shard."));
    }
    let start: Request = request.required("StartingPosition")?;
    let next = stream.seek(
        &stream.shards[index],
        &start.required::<String>("Type")?,
        start.optional("SequenceNumber")?,
        start.optional("Timestamp")?,
    )?;
    stream.shards[index].subscribed.insert(arn, began);

    let call = Call { operation: "SubscribeToShardEvent".into(), ..call };
    let subscription =
        Subscription { service: service.clone(), request, call, began, next, heartbeat_at: began, is_over: false };
    let events = stream::unfold(subscription, |mut subscription| async {
        subscription.next_frame().await.map(|frame| (frame, subscription))
    });
    Ok(stream::iter([Ok(frame("event", "initial-response", b"{}".into()))]).chain(events))
}

impl Subscription {
    async fn next_frame(&mut self) -> Option<io::Result<Vec<u8>>> {
        let service = self.service.clone();
        let event = loop {
            let changed = service.changed.notified();
            let ends_at = self.began + service.world.lock().limits.subscription;
            if self.is_over || Instant::now() >= ends_at {
                return None;
            }
            if let Some(event) = self.event().transpose() {
                break event;
            }
            timeout_at(self.heartbeat_at.min(ends_at).into(), changed).await.ok();
        };
        let event = match service.fault(&Call { time: Instant::now(), ..self.call.clone() }) {
            None => event.map(|event| event.to_string().into_bytes()),
            Some(Fault::Delay(delay)) => {
                sleep(delay).await;
                event.map(|event| event.to_string().into_bytes())
            }
            Some(Fault::Body(body)) => Ok(body),
            Some(Fault::Error(code)) => Err(Refusal::new(code, "injected")),
            Some(Fault::Cut) => return Some(Err(io::ErrorKind::ConnectionAborted.into())),
            Some(Fault::Hang) => std::future::pending().await,
        };
        self.is_over |= event.is_err();
        Some(Ok(match event {
            Ok(event) => frame("event", "SubscribeToShardEvent", event),
            Err(refusal) => frame("exception", refusal.code, json!({"message": refusal.message}).to_string().into()),
        }))
    }

    /// None while there is nothing to tell.
    fn event(&mut self) -> Answer<Option<Value>> {
        let mut world = self.service.world.lock();
        let limits = world.limits;
        let stream = &*world.stream(&self.request.stream_name()?)?;
        let consumer = stream.consumer(&self.request)?;
        let shard = &stream.shards[stream.find(&self.request.required::<String>("ShardId")?)?];
        if shard.subscribed.get(consumer["ConsumerARN"].as_str().unwrap_or_default()) != Some(&self.began) {
            return Err(Refusal::in_use("Another subscription has taken over."));
        }
        if self.next >= shard.records.len() && shard.last.is_none() && Instant::now() < self.heartbeat_at {
            return Ok(None);
        }
        let mut page = stream.page(shard, self.next, limits.page_records);
        let continuation = shard.records[..page.next].last().map_or(shard.first, |last| last.number + 1);
        page.reply["ContinuationSequenceNumber"] = (!page.is_end).then(|| stream.sequence(continuation)).into();
        self.next = page.next;
        self.is_over = page.is_end;
        self.heartbeat_at = Instant::now() + limits.heartbeat;
        Ok(Some(page.reply))
    }
}

fn frame(kind: &'static str, name: &'static str, payload: Vec<u8>) -> Vec<u8> {
    let headers = [
        (":message-type".into(), kind),
        (format!(":{kind}-type"), name),
        (":content-type".into(), "application/x-amz-json-1.1"),
    ];
    let headers = headers.map(|(name, value): (String, _)| Header::new(name, HeaderValue::String(value.into())));
    let mut out = Vec::new();
    write_message_to(&Message::new_from_parts(headers.into(), payload), &mut out).expect("an event is under 4 GiB");
    out
}
