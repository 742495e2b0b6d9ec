//! Serves closed shards from records that are written out beforehand, and takes the HTTP sink's requests.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::Context;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures_util::stream;
use http::HeaderMap;
use md5::{Digest, Md5};
use prost::encoding::{bytes, string, uint64};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::Running;
use crate::tls;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Data {
    pub shards: usize,
    /// Over all shards, with each part of an aggregate counted.
    pub records: usize,
    pub bytes: usize,
    pub keys: usize,
    /// Kinesis records in a page.
    pub page: usize,
    /// Parts in an aggregate, or 1 for plain records.
    pub parts: usize,
    /// The parts are the events of a CloudWatch Logs envelope instead.
    pub is_logs: bool,
    /// The shards give empty pages after their records, where they would otherwise end. KCL takes no end without children.
    pub stays_open: bool,
}

/// Where a feeder listens.
#[derive(Serialize, Deserialize)]
pub struct Addresses {
    pub http: String,
    pub https: String,
    /// The certificate of `https`, as PEM.
    pub certificate: String,
}

/// This program again, as a feeder.
pub struct Feeder {
    pub addresses: Addresses,
    _process: Running,
}

impl Feeder {
    pub fn start(data: Data) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["as", "feeder", &serde_json::to_string(&data)?]).stdout(Stdio::piped());
        let mut process = Running(command.spawn()?);
        let line = BufReader::new(process.0.stdout.take().context("no pipe")?)
            .lines()
            .next()
            .context("the feeder did not start")??;
        Ok(Self { addresses: serde_json::from_str(&line)?, _process: process })
    }
}

/// Records as JSON with a comma after each, and where each starts.
struct Shard {
    json: Bytes,
    starts: Vec<usize>,
    stays_open: bool,
}

struct Feed {
    shards: Vec<Shard>,
    page: usize,
}

impl Feed {
    fn listing(&self) -> Value {
        let width = u128::MAX / self.shards.len() as u128;
        let describe = |(index, shard): (usize, &Shard)| {
            let last_key = if index + 1 == self.shards.len() { u128::MAX } else { (index as u128 + 1) * width - 1 };
            json!({
                "ShardId": format!("shardId-{index:012}"),
                "HashKeyRange": {"StartingHashKey": (index as u128 * width).to_string(), "EndingHashKey": last_key.to_string()},
                "SequenceNumberRange": {"StartingSequenceNumber": "0", "EndingSequenceNumber": (!shard.stays_open).then_some("1")},
            })
        };
        self.shards.iter().enumerate().map(describe).collect()
    }
}

fn payload(random: &mut fastrand::Rng, length: usize) -> Vec<u8> {
    let mut data =
        format!(r#"{{"order":{},"status":"paid","cents":{},"note":""#, random.u32(..), random.u16(..)).into_bytes();
    data.resize_with(length - 2, || random.alphanumeric() as u8);
    [&data, &b"\"}"[..]].concat()
}

pub fn envelope(random: &mut fastrand::Rng, data: Data) -> std::io::Result<Vec<u8>> {
    let event = |_| {
        let message = String::from_utf8_lossy(&payload(random, data.bytes)).into_owned();
        json!({"id": format!("{:056}", random.u128(..)), "timestamp": 1_800_000_000_000u64, "message": message})
    };
    let events: Vec<_> = (0..data.parts).map(event).collect();
    let envelope = json!({"messageType": "DATA_MESSAGE", "owner": "123456789012", "logGroup": "/shop/orders", "logStream": "web-1", "logEvents": events});
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    serde_json::to_writer(std::io::BufWriter::new(&mut gzip), &envelope)?;
    gzip.finish()
}

impl Shard {
    fn new(data: Data, index: usize) -> std::io::Result<Self> {
        let (mut json, mut starts, mut random) = (Vec::new(), vec![0], fastrand::Rng::with_seed(index as u64));
        let now = jiff::Timestamp::now().as_millisecond() - 600_000;
        for number in 0..data.records / data.shards / data.parts {
            let mut next = || {
                (
                    format!("customer-{}", random.usize(..data.keys / data.shards) * data.shards + index),
                    payload(&mut random, data.bytes),
                )
            };
            let (key, mut record) = next();
            if data.is_logs {
                record = envelope(&mut random, data)?;
            } else if data.parts > 1 {
                let mut message = Vec::new();
                for part in 0..data.parts as u64 {
                    let ((key, payload), mut inner) = (next(), Vec::new());
                    string::encode(1, &key, &mut message);
                    uint64::encode(1, &part, &mut inner);
                    bytes::encode(3, &payload, &mut inner);
                    bytes::encode(3, &inner, &mut message);
                }
                record = [&[0xf3, 0x89, 0x9a, 0xc2], &message[..], &Md5::digest(&message)[..]].concat();
            }
            let (arrival, record) =
                ((now + number as i64 / 10) as f64 / 1e12, base64_simd::STANDARD.encode_to_string(record));
            write!(
                json,
                r#"{{"ApproximateArrivalTimestamp":{arrival:.12}E9,"Data":"{record}","PartitionKey":"{key}","SequenceNumber":"496{number:053}"}},"#
            )?;
            starts.push(json.len());
        }
        Ok(Self { json: json.into(), starts, stays_open: data.stays_open })
    }

    /// The page from `start`, and the place after it unless it is the last.
    fn page(&self, start: usize, limit: usize, next_field: impl Fn(usize) -> String) -> (Vec<u8>, Option<usize>) {
        let count = self.starts.len() - 1;
        let end = count.min(start + limit);
        let (records, next) =
            (&self.json[self.starts[start]..self.starts[end]], Some(end).filter(|end| *end < count || self.stays_open));
        let head = format!(r#"{{"MillisBehindLatest":1000,{}"Records":["#, next.map(next_field).unwrap_or_default());
        ([head.as_bytes(), records.strip_suffix(b",").unwrap_or_default(), b"]}"].concat(), next)
    }
}

fn place(kind: &Value, sequence: &Value) -> usize {
    let number = sequence.as_str().and_then(|digits| digits[3..].parse().ok()).unwrap_or(0);
    number + usize::from(kind == "AFTER_SEQUENCE_NUMBER")
}

fn event(payload: Vec<u8>) -> Result<Vec<u8>, aws_smithy_eventstream::error::Error> {
    let headers = [(":message-type", "event"), (":event-type", "SubscribeToShardEvent")];
    let (headers, mut frame) =
        (headers.map(|(name, value)| Header::new(name, HeaderValue::String(value.into()))), Vec::new());
    aws_smithy_eventstream::frame::write_message_to(&Message::new_from_parts(headers.into(), payload), &mut frame)
        .map(|()| frame)
}

async fn answer(State(feed): State<Arc<Feed>>, headers: HeaderMap, body: Bytes) -> Option<Response> {
    let request: Value = serde_json::from_slice(&body).ok()?;
    let shard = || request["ShardId"].as_str()?.strip_prefix("shardId-")?.parse::<usize>().ok();
    let reply = match headers.get("x-amz-target")?.to_str().ok()?.split_once('.')?.1 {
        "GetRecords" => {
            let (shard, start): (usize, usize) = serde_json::from_str(request["ShardIterator"].as_str()?).ok()?;
            let limit = request["Limit"].as_u64().map_or(feed.page, |limit| feed.page.min(limit as usize));
            return Some(
                feed.shards[shard]
                    .page(start, limit, |next| format!(r#""NextShardIterator":"[{shard},{next}]","#))
                    .0
                    .into_response(),
            );
        }
        "SubscribeToShard" => {
            let (shard, from) = (shard()?, &request["StartingPosition"]);
            let mut next = Some(place(&from["Type"], &from["SequenceNumber"]));
            let events = std::iter::from_fn(move || {
                let (page, after) = feed.shards[shard]
                    .page(next?, feed.page, |next| format!(r#""ContinuationSequenceNumber":"496{:053}","#, next - 1));
                next = after;
                Some(event(page))
            });
            return Some(Body::from_stream(stream::iter(events)).into_response());
        }
        "GetShardIterator" => {
            json!({"ShardIterator": json!([shard()?, place(&request["ShardIteratorType"], &request["StartingSequenceNumber"])]).to_string()})
        }
        "ListShards" => json!({"Shards": feed.listing()}),
        "DescribeStream" => {
            json!({"StreamDescription": {"StreamStatus": "ACTIVE", "Shards": feed.listing(), "HasMoreShards": false}})
        }
        "DescribeStreamSummary" => {
            json!({"StreamDescriptionSummary": {"StreamARN": "arn:aws:kinesis:us-east-1:123456789012:stream/orders", "StreamStatus": "ACTIVE", "RetentionPeriodHours": 24}})
        }
        _ => {
            json!({"ConsumerDescription": {"ConsumerStatus": "ACTIVE", "ConsumerARN": "arn:aws:kinesis:us-east-1:123456789012:stream/orders/consumer/bench:1"}})
        }
    };
    Some(reply.to_string().into_response())
}

pub async fn serve(data: Data) -> anyhow::Result<()> {
    let feed = Feed {
        shards: (0..data.shards).map(|index| Shard::new(data, index)).collect::<Result<_, _>>()?,
        page: data.page,
    };
    let kinesis = async |feed, headers, body| answer(feed, headers, body).await.ok_or(http::StatusCode::BAD_REQUEST);
    let router = Router::new().route("/", post(kinesis)).fallback(async |_: Bytes| ()).with_state(Arc::new(feed));
    let tls::Served { url: https, certificate } = tls::serve(router.clone()).await?;
    println!("{}", json!(Addresses { http: crate::common::serve(router).await?, https, certificate }));
    // The parent kills it sooner.
    tokio::time::sleep(std::time::Duration::from_mins(30)).await;
    Ok(())
}
