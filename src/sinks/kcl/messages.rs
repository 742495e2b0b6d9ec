//! The protocol's messages: one JSON object on each line, in both directions.

use std::io;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::codec::lines::{put_number, put_text};
use crate::fetcher::Slice;
use crate::model::{Position, time};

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

/// A line that is none of these is the child's own output.
#[derive(Debug, Deserialize)]
#[serde(tag = "action", rename_all = "camelCase")]
pub(super) enum FromChild {
    #[serde(rename_all = "camelCase")]
    Status {
        response_for: String,
    },
    Checkpoint(CheckpointRequest),
}

/// The fields stay as they came, since the reply must echo them.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct CheckpointRequest {
    /// Clients for KCL up to 1.7.1 name it `checkpoint`.
    #[serde(alias = "checkpoint")]
    pub sequence_number: Value,
    pub sub_sequence_number: Value,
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
        "subSequenceNumber": request.sub_sequence_number,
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
