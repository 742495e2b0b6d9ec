//! The fast path through a reply's list of records. It takes only what it is sure of, and leaves the rest to serde.

use memchr::memchr;

use crate::record::{RecordBuffer, is_sequence};
use crate::util::time;

/// Reads the `Records` array that opens `body`'s object or follows plain fields, and gives where its elements lie.
pub(super) fn scan(body: &[u8]) -> Option<(RecordBuffer, std::ops::Range<usize>)> {
    let mut scanner = Scanner {
        text: simdutf8::basic::from_utf8(body).ok()?,
        at: 0,
        unescaped: String::new(),
        sequence_length: 0,
        last_arrival: None,
    };
    scanner.expect(b'{')?;
    while scanner.name()? != "Records" {
        scanner.skip_value()?;
        scanner.expect(b',')?;
    }
    scanner.expect(b'[')?;
    let start = scanner.at;
    let mut records = RecordBuffer::default();
    if scanner.peek()? != b']' {
        scanner.record(&mut records)?;
        records.reserve_like_first(body.len() / (scanner.at - start), body.len());
        while scanner.peek()? == b',' {
            scanner.at += 1;
            scanner.record(&mut records)?;
        }
    }
    (scanner.peek()? == b']').then_some((records, start..scanner.at))
}

struct Scanner<'a> {
    text: &'a str,
    at: usize,
    unescaped: String,
    /// Neighbouring records mostly share these, which saves a search and a parse.
    sequence_length: usize,
    last_arrival: Option<(&'a [u8], i64)>,
}

impl<'a> Scanner<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    #[inline]
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    #[inline]
    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.at += 1)
    }

    /// The text up to the next quote. The caller makes sure that it holds no escape.
    #[inline]
    fn quoted(&mut self) -> Option<&'a str> {
        self.expect(b'"')?;
        let start = self.at;
        let length = memchr(b'"', self.rest())?;
        self.at += length + 1;
        self.text.get(start..start + length)
    }

    fn name(&mut self) -> Option<&'a str> {
        let name = self.quoted().filter(|name| is_plain(name))?;
        self.expect(b':').map(|()| name)
    }

    #[inline]
    fn takes<const N: usize>(&mut self, literal: &[u8; N]) -> bool {
        let is_next = self.rest().first_chunk() == Some(literal);
        self.at += if is_next { N } else { 0 };
        is_next
    }

    fn general<T: serde::Deserialize<'a>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.text.get(self.at..)?).into_iter();
        let value = values.next()?.ok()?;
        self.at += values.byte_offset();
        Some(value)
    }

    fn skip_value(&mut self) -> Option<()> {
        self.general::<serde::de::IgnoredAny>().map(drop)
    }

    #[inline]
    fn sequence(&mut self) -> Option<&'a str> {
        let rest = self.rest();
        let end = self.sequence_length + 1;
        let is_quoted = rest.first() == Some(&b'"') && rest.get(end) == Some(&b'"');
        if let Some(digits) =
            self.text.get(self.at + 1..self.at + end).filter(|digits| is_quoted && is_sequence(digits))
        {
            self.at += end + 1;
            return Some(digits);
        }
        self.quoted().filter(|digits| is_sequence(digits)).inspect(|digits| self.sequence_length = digits.len())
    }

    /// The key, or none where it had escapes and lies in `unescaped`.
    #[inline]
    fn key(&mut self) -> Option<Option<&'a str>> {
        let inside = (self.peek()? == b'"').then(|| &self.rest()[1..])?;
        let length = inside.iter().position(|byte| !is_plain_byte(*byte))?;
        if inside[length] != b'"' {
            self.unescaped = self.general()?;
            return Some(None);
        }
        self.at += length + 2;
        Some(Some(self.text.get(self.at - length - 1..self.at - 1)?))
    }

    #[inline]
    fn arrival(&mut self) -> Option<i64> {
        let rest = self.rest();
        let start = self.at;
        if let Some((text, arrival)) = self.last_arrival.filter(|(text, _)| rest.starts_with(text)) {
            self.at += text.len() - 1;
            return Some(arrival);
        }
        let arrival = self.milliseconds()?;
        // With the byte that follows, so that a longer number does not match.
        self.last_arrival = Some((rest.get(..=self.at - start)?, arrival));
        Some(arrival)
    }

    /// Ten digits with up to three decimals are whole milliseconds, and need no float.
    fn milliseconds(&mut self) -> Option<i64> {
        self.peek()?;
        let rest = self.rest();
        let mut millis = 0i64;
        let mut digits = 0;
        let mut point = None;
        let mut at = 0;
        loop {
            match *rest.get(at)? {
                digit @ b'0'..=b'9' if digits < 13 => {
                    (millis, digits) = (millis * 10 + i64::from(digit - b'0'), digits + 1)
                }
                b'.' if point.is_none() => point = Some(at),
                _ => break,
            }
            at += 1;
        }
        // The service writes 1.798200000123E9.
        let exponent = if point == Some(1) && digits > 1 && rest[at..].starts_with(b"E9") { 2 } else { 0 };
        let is_simple = exponent > 0 || (point, digits) == (None, 10) || (point == Some(10) && digits > 10);
        if is_simple && rest[0] != b'0' && matches!(rest.get(at + exponent), Some(b',' | b'}')) {
            self.at += at + exponent;
            return Some(millis * 10i64.pow(13 - digits));
        }
        self.general().map(time::from_seconds)
    }

    #[inline]
    fn record(&mut self, records: &mut RecordBuffer) -> Option<()> {
        let mut sequence = None;
        let mut key = None;
        let mut data = None;
        let mut arrival = None;
        self.expect(b'{')?;
        loop {
            self.peek()?;
            let is_repeated = if self.takes(br#""Data":"#) {
                data.replace(self.quoted()?).is_some()
            } else if self.takes(br#""SequenceNumber":"#) {
                sequence.replace(self.sequence()?).is_some()
            } else if self.takes(br#""PartitionKey":"#) {
                key.replace(self.key()?).is_some()
            } else if self.takes(br#""ApproximateArrivalTimestamp":"#) {
                arrival.replace(self.arrival()?).is_some()
            } else {
                let is_known =
                    matches!(self.name()?, "Data" | "SequenceNumber" | "PartitionKey" | "ApproximateArrivalTimestamp");
                self.peek()?;
                let start = self.at;
                if !self.quoted().is_some_and(is_plain) {
                    self.at = start;
                    self.skip_value()?;
                }
                is_known
            };
            match (is_repeated, self.peek()?) {
                (false, b',') => self.at += 1,
                (false, b'}') => break self.at += 1,
                _ => return None,
            }
        }
        // An escape is not base64, so it fails here too.
        let key = key.map(|plain| plain.unwrap_or(&self.unescaped));
        records.push_base64(sequence?, key, data?.as_bytes(), arrival?).ok()
    }
}

/// Whether JSON writes the byte as it is.
#[inline]
pub(super) fn is_plain_byte(byte: u8) -> bool {
    byte >= b' ' && byte != b'\\' && byte != b'"'
}

#[inline]
fn is_plain(text: &str) -> bool {
    text.bytes().all(is_plain_byte)
}
