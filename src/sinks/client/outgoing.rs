//! The frames that we send.

use std::time::Duration;

use bytes::BufMut;

use crate::sink::{CloseReason, ShardHandle};
use crate::util::time;
use crate::{RawRecord, Shard};

pub(super) const VERSION: u32 = 1;
/// Two times, a subsequence, three ends and the flags.
const COLUMN_BYTES: usize = 33;
const HAS_KEY: u8 = 1;
const IS_PART: u8 = 2;

/// What has become of a checkpoint.
#[derive(Clone, Copy)]
pub(super) enum CheckpointResult {
    Taken = 0,
    OutOfRange = 1,
    SessionClosed = 2,
}

#[derive(Default)]
pub(super) struct BatchHeader {
    /// 0 where the mode has no sessions.
    pub session: u64,
    pub lag: Duration,
    pub is_shard_end: bool,
}

/// Where a session begins.
pub(super) struct SessionStart<'a> {
    /// Or one of KCL's words, such as `TRIM_HORIZON`.
    pub sequence: &'a str,
    pub subsequence: u32,
    pub stream_count: usize,
}

struct Frame(Vec<u8>);

impl Frame {
    fn new(kind: u8) -> Self {
        Self(vec![0, 0, 0, 0, kind])
    }

    fn for_call(kind: u8, call: u64, session: u64) -> Self {
        let mut frame = Self::new(kind);
        frame.0.put_u64_le(call);
        frame.0.put_u64_le(session);
        frame
    }

    fn put_text(&mut self, text: &str) {
        self.0.put_u32_le(text.len() as u32);
        self.0.put_slice(text.as_bytes());
    }

    fn finish(mut self) -> Vec<u8> {
        let length = self.0.len() as u32 - 4;
        self.0[..4].copy_from_slice(&length.to_le_bytes());
        self.0
    }
}

pub(super) fn hello() -> Vec<u8> {
    let mut frame = Frame::new(b'H');
    frame.0.put_u32_le(VERSION);
    frame.finish()
}

pub(super) fn ready() -> Vec<u8> {
    Frame::new(b'R').finish()
}

pub(super) fn open(call: u64, session: u64, shard: &ShardHandle, start: &SessionStart<'_>) -> Vec<u8> {
    let mut frame = Frame::for_call(b'O', call, session);
    frame.put_text(shard.shard().stream());
    frame.put_text(shard.shard().id());
    frame.put_text(start.sequence);
    frame.0.put_u32_le(start.subsequence);
    frame.put_text(shard.stream_arn().unwrap_or_default());
    frame.0.put_i64_le(shard.stream_created().unwrap_or(0));
    frame.0.put_u32_le(start.stream_count as u32);
    frame.finish()
}

pub(super) fn close(call: u64, session: u64, reason: CloseReason) -> Vec<u8> {
    let mut frame = Frame::for_call(b'C', call, session);
    frame.0.put_u8(match reason {
        CloseReason::Ended => 0,
        CloseReason::Stopped => 1,
        CloseReason::Revoked => 2,
    });
    frame.finish()
}

pub(super) fn checkpoint_result(request: u64, result: CheckpointResult) -> Vec<u8> {
    let mut frame = Frame::new(b'K');
    frame.0.put_u64_le(request);
    frame.0.put_u8(result as u8);
    frame.finish()
}

/// Each field is a column, so that a client can take the data and leave the rest until it is asked for.
pub(super) fn batch(call: u64, header: &BatchHeader, shard: &Shard, records: &[RawRecord<'_>]) -> Vec<u8> {
    fn sequence(record: RawRecord<'_>) -> &[u8] {
        record.sequence().as_bytes()
    }
    fn key(record: RawRecord<'_>) -> &[u8] {
        record.key().unwrap_or_default().as_bytes()
    }
    fn data(record: RawRecord<'_>) -> &[u8] {
        record.data()
    }

    let mut frame = Frame::for_call(b'B', call, header.session);
    frame.0.put_i64_le(time::millis(header.lag));
    frame.0.put_u8(header.is_shard_end.into());
    frame.0.put_u32_le(records.len() as u32);
    frame.put_text(shard.stream());
    frame.put_text(shard.id());
    let out = &mut frame.0;
    let size =
        |record: &RawRecord<'_>| COLUMN_BYTES + sequence(*record).len() + key(*record).len() + record.data().len();
    out.reserve_exact(records.iter().map(size).sum());
    out.extend(records.iter().flat_map(|record| record.timestamp().to_le_bytes()));
    out.extend(records.iter().flat_map(|record| record.arrival().to_le_bytes()));
    out.extend(records.iter().flat_map(|record| record.subsequence().to_le_bytes()));
    let flags =
        |record: &RawRecord<'_>| u8::from(record.key().is_some()) * HAS_KEY + u8::from(record.is_part()) * IS_PART;
    out.extend(records.iter().map(flags));
    put_strings(out, records, sequence);
    put_strings(out, records, key);
    put_strings(out, records, data);
    frame.finish()
}

/// Where each ends, and then all of them.
fn put_strings(out: &mut Vec<u8>, records: &[RawRecord<'_>], string_of: impl Fn(RawRecord<'_>) -> &[u8]) {
    let mut end = 0;
    for record in records {
        end += string_of(*record).len() as u32;
        out.extend_from_slice(&end.to_le_bytes());
    }
    for record in records {
        out.extend_from_slice(string_of(*record));
    }
}
