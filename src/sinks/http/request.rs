//! What the HTTP sink sends for one or more records.

use std::fmt::{self, Write};

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Endpoint;
use super::body::Content;
use crate::codec::{Payload, lines};
use crate::{RawRecord, Record, codec};

/// A larger record goes alone, and in pieces.
pub(super) const LARGEST_BODY: usize = 4 << 20;
/// nginx, Apache and Tomcat refuse a request line or head of about 8 KiB.
const LONGEST_URL: usize = 7000;
const USUAL_URL: usize = 128;
const LABEL_BYTES: usize = 36;
const LINE_BYTES: usize = 400;
/// `~` and `,` separate labels, so they are encoded with the rest.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Single,
    Batch,
    BatchV2,
    Json,
}

struct Segment<'a>(&'a str);

impl fmt::Display for Segment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Servers and proxies fold these two away.
        utf8_percent_encode(self.0, if matches!(self.0, "." | "..") { NON_ALPHANUMERIC } else { ENCODED }).fmt(f)
    }
}

fn key_of(record: RawRecord<'_>) -> Segment<'_> {
    Segment(record.key().unwrap_or_default())
}

/// The keys and data of `records`, and `beside` more bytes for each.
fn room_for(records: &[Record], beside: usize) -> usize {
    records.iter().map(|record| beside + record.data().len() + key_of(record.raw()).0.len()).sum()
}

fn json_array(records: &[Record]) -> Vec<u8> {
    // Quotes in the data are escaped, and the escaper asks for six times the room that its text needs.
    let plain = room_for(records, LINE_BYTES / 2).min(LARGEST_BODY);
    let mut body = Vec::with_capacity(
        plain + plain / 8 + lines::LONGEST_ESCAPE * (plain / records.len()).min(lines::ESCAPED_AT_ONCE),
    );
    for of_shard in records.chunk_by(|left, right| std::ptr::eq(left.raw().shard(), right.raw().shard())) {
        let writer = lines::RecordWriter::for_shard(of_shard[0].raw().shard());
        for record in of_shard {
            body.push(if body.is_empty() { b'[' } else { b',' });
            writer.write(&mut body, record.raw());
        }
    }
    body.push(b']');
    // A long text has reserved only what it needs, and a second copy of it might not fit.
    if body.len() <= LARGEST_BODY && body.capacity() > body.len() + body.len() / 2 {
        body.shrink_to_fit();
    }
    body
}

fn payload_of(record: RawRecord<'_>) -> Payload<'_> {
    Payload { key: key_of(record).0.as_bytes(), offset: record.offset() as i64, data: record.data() }
}

impl Encoding {
    pub fn url(self, endpoint: &Endpoint, records: &[Record]) -> String {
        if self == Self::Json {
            return endpoint.url();
        }
        let first = records[0].raw();
        let mut url = String::with_capacity(USUAL_URL);
        url.extend([&*endpoint.origin, endpoint.path.trim_end_matches('/'), "/"]);
        write!(url, "{}", Segment(first.shard().stream())).ok();
        if self == Self::Single {
            write!(url, "/{}/{}/{}", first.shard().number(), key_of(first), first.offset()).ok();
        }
        if let Some(query) = &endpoint.query {
            write!(url, "?{query}").ok();
        }
        if self == Self::Batch {
            let mut separator = if endpoint.query.is_some() { "&batch=" } else { "?batch=" };
            for record in records.iter().map(Record::raw) {
                write!(url, "{separator}{},{},{}", record.shard().number(), key_of(record), record.offset()).ok();
                separator = "~";
            }
        }
        url
    }

    pub fn body(self, records: &[Record]) -> Content {
        match records {
            [only] if only.data().len() > LARGEST_BODY => self.streamed_body(only.clone()),
            _ => Content::Whole(self.whole_body(records)),
        }
    }

    fn streamed_body(self, record: Record) -> Content {
        let head = match self {
            Self::Single => return Content::Whole(record.shared_data()),
            Self::Batch => codec::v1_head_of_one(record.data()),
            Self::BatchV2 => codec::v2_head_of_one(record.raw().shard().number() as u32, &payload_of(record.raw())),
            Self::Json => {
                return Content::streamed(move || {
                    let line = lines::record_pieces(record.clone()).map(Bytes::from);
                    [Bytes::from("[")].into_iter().chain(line).chain([Bytes::from("]")])
                });
            }
        };
        let pieces = [head.into(), record.shared_data()];
        Content::streamed(move || pieces.clone().into_iter())
    }

    fn whole_body(self, records: &[Record]) -> Bytes {
        match self {
            Self::Single => records[0].shared_data(),
            Self::Batch => {
                let mut body = Vec::with_capacity(room_for(records, LABEL_BYTES));
                codec::put_v1(&mut body, records.iter().map(Record::data));
                body.into()
            }
            Self::BatchV2 => {
                let payloads = records.iter().map(Record::raw).map(payload_of);
                let mut body = Vec::with_capacity(room_for(records, LABEL_BYTES));
                codec::put_v2(&mut body, records[0].raw().shard().number() as u32, payloads);
                body.into()
            }
            Self::Json => json_array(records).into(),
        }
    }

    pub fn share(self, endpoint: &Endpoint, record: RawRecord<'_>, batch_size: usize) -> f32 {
        let bytes = record.data().len() + key_of(record).0.len();
        let at_worst = LINE_BYTES + lines::LONGEST_ESCAPE * bytes;
        let encoded = match self {
            // A whole batch of such records fits however they are escaped, so this one need not be read.
            Self::Json if at_worst < LARGEST_BODY / (2 * batch_size) => at_worst,
            Self::Json => LINE_BYTES + (2 * bytes).max(bytes + lines::escape_bytes(record.data())),
            _ => LABEL_BYTES + bytes,
        };
        let body = encoded as f32 / LARGEST_BODY as f32;
        if self != Self::Batch {
            return body;
        }
        let digits = |number: u64| number.checked_ilog10().map_or(1, |log| log as usize + 1);
        let key: usize = utf8_percent_encode(key_of(record).0, ENCODED).map(str::len).sum();
        let label = 3 + digits(record.shard().number()) + key.max(6) + digits(record.offset());
        let base = endpoint.path.len() + endpoint.query.as_ref().map_or(0, String::len) + record.shard().stream().len();
        body.max(label as f32 / LONGEST_URL.saturating_sub(base).max(1) as f32)
    }
}
