//! The protocol's messages: one JSON object on each line, in both directions.

use std::io;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::Position;
use crate::codec::lines::{put_number, put_text};
use crate::codec::pointer::text_of;
use crate::sink::Slice;
use crate::util::time;

/// A batch is written in pieces of about this size, so that it needs no second copy in memory.
const WRITE_BYTES: usize = 48 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Initialize,
    ProcessRecords,
    ShutdownRequested,
    LeaseLost,
    ShardEnded,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Initialize => "initialize",
            Self::ProcessRecords => "processRecords",
            Self::ShutdownRequested => "shutdownRequested",
            Self::LeaseLost => "leaseLost",
            Self::ShardEnded => "shardEnded",
        }
    }
}

/// How a client wants to be told that its shard has ended or its lease is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Dialect {
    /// `shardEnded` and `leaseLost`.
    #[default]
    Current,
    /// `shutdown` with a reason, as before KCL 2.1.
    Shutdown,
}

impl Dialect {
    pub fn other(self) -> Self {
        if self == Self::Current { Self::Shutdown } else { Self::Current }
    }

    /// The message of an action that has no other content.
    pub fn message(self, action: Action) -> Value {
        match (self, action) {
            (Self::Shutdown, Action::ShardEnded) => json!({"action": "shutdown", "reason": "TERMINATE"}),
            (Self::Shutdown, Action::LeaseLost) => json!({"action": "shutdown", "reason": "ZOMBIE"}),
            _ => json!({"action": action.name()}),
        }
    }
}

#[derive(Debug)]
pub(super) enum FromChild {
    Status { response_for: String },
    Checkpoint(CheckpointRequest),
}

/// As KCL's daemon does, it takes a number for its digits, and digits for their number.
#[derive(Debug)]
pub(super) struct CheckpointRequest {
    pub sequence_number: Option<String>,
    pub sub_sequence_number: Option<String>,
}

impl FromChild {
    /// None for a line of the child's own output.
    pub fn parse(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields<'a> {
            action: String,
            response_for: Option<String>,
            /// It is kept as written, since no integer type holds 56 digits.
            #[serde(borrow)]
            sequence_number: Option<&'a RawValue>,
            /// Its name in clients for KCL up to 1.7.1.
            checkpoint: Option<&'a RawValue>,
            sub_sequence_number: Option<&'a RawValue>,
        }

        // serde would also take a printed list, such as `["checkpoint"]`, for a message.
        if !line.trim_ascii_start().starts_with(b"{") {
            return None;
        }
        let fields: Fields<'_> = serde_json::from_slice(line).ok()?;
        let text = |value: Option<&RawValue>| Some(text_of(value?.get())?.into_owned());
        match fields.action.as_str() {
            "status" => Some(Self::Status { response_for: fields.response_for? }),
            "checkpoint" => Some(Self::Checkpoint(CheckpointRequest {
                sequence_number: text(fields.sequence_number.or(fields.checkpoint)),
                sub_sequence_number: text(fields.sub_sequence_number),
            })),
            _ => None,
        }
    }
}

/// Why a checkpoint is refused. Clients know these by the names of Java's exceptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    IllegalArgument,
    InvalidState,
    Shutdown,
}

pub(super) fn checkpoint_reply(request: &CheckpointRequest, refusal: Option<Refusal>) -> Value {
    json!({
        "action": "checkpoint",
        "sequenceNumber": request.sequence_number,
        "subSequenceNumber": request.sub_sequence_number.as_ref().and_then(|digits| digits.parse::<i64>().ok()),
        "error": refusal.map(|refusal| format!("{refusal:?}Exception")),
    })
}

/// `start` stands in where there is no position.
pub(super) fn initialize(shard: &str, position: Option<&Position>, start: &str) -> Value {
    json!({
        "action": Action::Initialize.name(),
        "shardId": shard,
        "sequenceNumber": position.map_or(start, |position| position.sequence.as_str()),
        "subSequenceNumber": position.map_or(0, |position| position.subsequence),
    })
}

pub(super) fn empty_batch(lag: Duration) -> Value {
    json!({"action": Action::ProcessRecords.name(), "millisBehindLatest": time::millis(lag), "records": []})
}

pub(super) async fn write_message(pipe: &mut (impl AsyncWrite + Unpin), message: &Value) -> io::Result<()> {
    pipe.write_all(format!("{message}\n").as_bytes()).await
}

pub(super) async fn write_records(
    pipe: &mut (impl AsyncWrite + Unpin),
    slice: &Slice,
    lag: Duration,
) -> io::Result<()> {
    let mut out = Vec::from(r#"{"action":"processRecords","millisBehindLatest":"#);
    put_number(&mut out, time::millis(lag));
    let mut separator = &br#","records":["#[..];
    for record in slice.records() {
        out.extend_from_slice(std::mem::replace(&mut separator, b","));
        out.extend_from_slice(br#"{"action":"record","sequenceNumber":""#);
        out.extend_from_slice(record.sequence().as_bytes());
        out.extend_from_slice(br#"","subSequenceNumber":"#);
        put_number(&mut out, record.subsequence());
        out.extend_from_slice(br#","approximateArrivalTimestamp":"#);
        put_number(&mut out, record.arrival());
        out.extend_from_slice(br#","partitionKey":"#);
        match record.key() {
            Some(key) => put_text(&mut out, key),
            None => out.extend_from_slice(b"null"),
        }
        out.extend_from_slice(br#","data":""#);
        // A multiple of three bytes needs no padding, so the pieces join up.
        for piece in record.data().chunks(WRITE_BYTES) {
            base64_simd::STANDARD.encode_append(piece, &mut out);
            if out.len() >= WRITE_BYTES {
                pipe.write_all(&out).await?;
                out.clear();
            }
        }
        out.extend_from_slice(br#""}"#);
    }
    out.extend_from_slice(b"]}\n");
    pipe.write_all(&out).await
}

#[derive(Debug, PartialEq)]
pub(super) enum CheckpointTarget {
    AllGiven,
    ShardEnd,
    At(Position),
}

impl CheckpointTarget {
    pub fn parse(request: &CheckpointRequest) -> Result<Self, Refusal> {
        let Some(digits) = &request.sequence_number else { return Ok(Self::AllGiven) };
        if digits == "SHARD_END" {
            return Ok(Self::ShardEnd);
        }
        let subsequence = request.sub_sequence_number.as_deref().unwrap_or("0").parse().ok();
        let position =
            digits.parse().ok().zip(subsequence).map(|(sequence, subsequence)| Position { sequence, subsequence });
        position.map(Self::At).ok_or(Refusal::IllegalArgument)
    }
}
