//! The JSON lines of the stdout and file sinks.

use std::convert::Infallible;

use serde::Serialize;

use super::scanner::is_plain_byte;
use crate::record::{Checkpoint, Event, RawRecord, Record, SequenceNumber, Shard, Subtask};

/// What each kind of line begins with.
pub const LINE_STARTS: [&str; 4] = [
    RECORD_START,
    r#"{"type":"watermark","subtask":"#,
    r#"{"type":"idle","subtask":"#,
    r#"{"type":"snapshot","subtask":"#,
];
/// Gives the reader of a pipe something to come back for, which shows that it has worked through the lines before.
pub const SYNC_LINE: &str = "{\"type\":\"sync\"}\n";
const RECORD_START: &str = r#"{"type":"record","stream":"#;

/// A control character becomes `\u0000`.
pub const LONGEST_ESCAPE: usize = 6;
/// The most data that is escaped at once. It is a multiple of three, so that pieces of base64 join up.
pub const ESCAPED_AT_ONCE: usize = 48 << 10;
/// Room for a usual stream and shard, and for what the escaper asks beyond them.
const HEAD_BYTES: usize = 256;
/// Room for the fields around long data, so that they do not double its buffer.
const LINE_END_BYTES: usize = 2 << 10;

/// Writes records as JSON objects, without a line end.
pub struct RecordWriter {
    /// What all records of one shard begin with.
    head: Vec<u8>,
}

impl RecordWriter {
    /// A writer for the records of `shard`.
    pub fn for_shard(shard: &Shard) -> Self {
        let mut head = Vec::with_capacity(HEAD_BYTES);
        head.extend_from_slice(RECORD_START.as_bytes());
        put_text(&mut head, shard.stream());
        head.extend_from_slice(br#","shard":"#);
        put_text(&mut head, shard.id());
        head.extend_from_slice(br#","sequence":""#);
        Self { head }
    }

    /// Adds one record to `out`.
    pub fn write(&self, out: &mut Vec<u8>, record: RawRecord<'_>) {
        if record.data().len() > ESCAPED_AT_ONCE {
            let length = record.data().len();
            let is_text = simdutf8::basic::from_utf8(record.data()).is_ok();
            out.reserve(LINE_END_BYTES + if is_text { length + escape_bytes(record.data()) } else { length / 3 * 4 });
        }
        let Ok(()) = self.write_in_pieces(out, record, |_| Ok::<_, Infallible>(()));
    }

    /// As `write`. Within long data it calls `drain` now and then, which may empty `out`.
    #[inline]
    pub fn write_in_pieces<E>(
        &self,
        out: &mut Vec<u8>,
        record: RawRecord<'_>,
        drain: impl FnMut(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Ok(text) = simdutf8::basic::from_utf8(record.data()) else {
            return self.write_as_base64(out, record, drain);
        };
        self.write_until_data(out, record);
        out.extend_from_slice(br#","data":"#);
        put_text_in_pieces(out, text, drain)?;
        out.push(b'}');
        Ok(())
    }

    /// As `write_in_pieces`, with `data_base64` even where the data is text.
    pub fn write_as_base64<E>(
        &self,
        out: &mut Vec<u8>,
        record: RawRecord<'_>,
        mut drain: impl FnMut(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.write_until_data(out, record);
        out.extend_from_slice(br#","data_base64":""#);
        for (index, piece) in record.data().chunks(ESCAPED_AT_ONCE).enumerate() {
            if index > 0 {
                drain(out)?;
            }
            base64_simd::STANDARD.encode_append(piece, out);
        }
        out.extend_from_slice(br#""}"#);
        Ok(())
    }

    #[inline]
    fn write_until_data(&self, out: &mut Vec<u8>, record: RawRecord<'_>) {
        out.extend_from_slice(&self.head);
        out.extend_from_slice(record.sequence().as_bytes());
        out.extend_from_slice(br#"","subsequence":"#);
        put_number(out, record.subsequence());
        out.extend_from_slice(br#","offset":"#);
        put_number(out, record.offset());
        out.extend_from_slice(br#","key":"#);
        match record.key() {
            // Most keys are short and plain, and the escaper takes long to start.
            Some(key) if key.bytes().all(is_plain_byte) => {
                out.push(b'"');
                out.extend_from_slice(key.as_bytes());
                out.push(b'"');
            }
            Some(key) => put_text(out, key),
            None => out.extend_from_slice(b"null"),
        }
        out.extend_from_slice(br#","timestamp":"#);
        put_number(out, record.entry().timestamp);
    }
}

/// What [`RecordWriter::write`] gives, in pieces that are made only when they are asked for.
pub fn record_pieces(record: Record) -> impl Iterator<Item = Vec<u8>> + Send + Sync {
    let is_text = simdutf8::basic::from_utf8(record.data()).is_ok();
    let mut head = Vec::new();
    RecordWriter::for_shard(record.raw().shard()).write_until_data(&mut head, record.raw());
    head.extend_from_slice(if is_text { br#","data":""# } else { br#","data_base64":""# });
    let mut start = 0;
    let data = std::iter::from_fn(move || {
        let rest = Some(&record.data()[start..]).filter(|rest| !rest.is_empty())?;
        let piece = &rest[..rest.len().min(ESCAPED_AT_ONCE)];
        let mut out = Vec::new();
        if is_text {
            // A character that the piece cuts in two goes with the next.
            let text = piece.utf8_chunks().next()?.valid();
            json_escape_simd::escape_into(text, &mut out);
            out.pop();
            out.remove(0);
            start += text.len();
        } else {
            base64_simd::STANDARD.encode_append(piece, &mut out);
            start += piece.len();
        }
        Some(out)
    });
    [head].into_iter().chain(data).chain([br#""}"#.into()])
}

/// Adds `text` as a JSON string.
#[inline]
pub fn put_text(out: &mut Vec<u8>, text: &str) {
    let Ok(()) = put_text_in_pieces(out, text, |_| Ok::<_, Infallible>(()));
}

/// The library reserves six bytes for each of the text's, so it gets a long one in pieces.
#[inline]
fn put_text_in_pieces<E>(
    out: &mut Vec<u8>,
    mut text: &str,
    mut drain: impl FnMut(&mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    if text.len() <= ESCAPED_AT_ONCE {
        json_escape_simd::escape_into(text, out);
        return Ok(());
    }
    out.push(b'"');
    let mut quoted = Vec::new();
    while !text.is_empty() {
        let (piece, rest) = text.split_at(text.floor_char_boundary(ESCAPED_AT_ONCE));
        quoted.clear();
        json_escape_simd::escape_into(piece, &mut quoted);
        out.extend_from_slice(&quoted[1..quoted.len() - 1]);
        drain(out)?;
        text = rest;
    }
    out.push(b'"');
    Ok(())
}

/// The most that escapes add to `data` in a JSON string.
pub fn escape_bytes(data: &[u8]) -> usize {
    let added =
        |byte: &u8| u8::from(*byte < b' ') * (LONGEST_ESCAPE as u8 - 1) + u8::from(matches!(byte, b'"' | b'\\'));
    // A sum of 32 fits a byte, which lets the compiler add many at once.
    let sum = |chunk: &[u8]| usize::from(chunk.iter().map(added).fold(0, u8::wrapping_add));
    let (chunks, rest) = data.as_chunks::<32>();
    chunks.iter().map(|chunk| sum(chunk)).sum::<usize>() + sum(rest)
}

/// Adds an integer.
pub fn put_number(out: &mut Vec<u8>, number: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// A shard as the snapshot line and `state show` give it.
#[derive(Serialize)]
pub(crate) struct ShardLine<'a> {
    stream: &'a str,
    shard: &'a str,
    sequence: Option<&'a SequenceNumber>,
    subsequence: u32,
    ended: bool,
}

impl<'a> From<&'a Checkpoint> for ShardLine<'a> {
    fn from(checkpoint: &'a Checkpoint) -> Self {
        Self {
            stream: checkpoint.stream(),
            shard: checkpoint.shard(),
            sequence: checkpoint.sequence(),
            subsequence: checkpoint.subsequence(),
            ended: checkpoint.is_ended(),
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum EventLine<'a> {
    Watermark {
        #[serde(flatten)]
        subtask: Subtask,
        timestamp: i64,
    },
    Idle(Subtask),
    Snapshot {
        #[serde(flatten)]
        subtask: Subtask,
        generation: u64,
        id: u64,
        shards: Vec<ShardLine<'a>>,
    },
}

/// An event's line, with its line end.
pub fn event_line(event: &Event) -> Vec<u8> {
    let line = match event {
        &Event::Watermark { subtask, timestamp } => EventLine::Watermark { subtask, timestamp },
        &Event::Idle { subtask } => EventLine::Idle(subtask),
        Event::Snapshot(snapshot) => EventLine::Snapshot {
            subtask: snapshot.subtask(),
            generation: snapshot.generation(),
            id: snapshot.id(),
            shards: snapshot.shards().map(ShardLine::from).collect(),
        },
    };
    let mut out = serde_json::to_vec(&line).expect("a line holds only text and numbers");
    out.push(b'\n');
    out
}
