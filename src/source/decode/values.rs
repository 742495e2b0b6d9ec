//! `json-values`. Each part is a value's own text, so no number loses a digit.

use std::fmt;
use std::ops::Range;

use serde::de::{Deserializer as _, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::{Room, Undecodable, slice};
use crate::codec::json::masked;

/// The text of a part, without a byte order mark.
pub(super) fn text_of<'a>(bytes: &'a [u8], place: &Range<u32>) -> Result<&'a str, Undecodable> {
    let text = simdutf8::basic::from_utf8(slice(bytes, place))
        .map_err(|_| Undecodable::Malformed("it is not UTF-8 text".into()))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// The parser's own words may quote the record.
pub(super) fn malformed(expected: &str, cause: &serde_json::Error) -> Undecodable {
    Undecodable::Malformed(format!("it is not {expected}, at line {} column {}", cause.line(), cause.column()))
}

/// The places of the values within each of `places`.
pub(super) fn split(bytes: &[u8], places: &[Range<u32>], room: Room) -> Result<Vec<Range<u32>>, Undecodable> {
    match split_standard(bytes, places, room) {
        Err(Undecodable::Malformed(cause)) => match masked(bytes) {
            Some(masked) => split_standard(&masked, places, room),
            None => Err(Undecodable::Malformed(cause)),
        },
        outcome => outcome,
    }
}

fn split_standard(bytes: &[u8], places: &[Range<u32>], room: Room) -> Result<Vec<Range<u32>>, Undecodable> {
    let mut found = Found { base: bytes.as_ptr().addr(), parts: Vec::new(), most: room.parts() };
    for place in places {
        let text = text_of(bytes, place)?;
        let before = found.parts.len();
        let mut array = Deserializer::from_str(text);
        if !text.trim_start().starts_with('[') || array.deserialize_seq(&mut found).and_then(|()| array.end()).is_err()
        {
            found.parts.truncate(before);
            for value in Deserializer::from_str(text).into_iter() {
                found.add(value.map_err(|cause| malformed("JSON", &cause))?);
            }
        }
    }
    if found.parts.len() > found.most { Err(Undecodable::TooLarge) } else { Ok(found.parts) }
}

struct Found {
    /// The address of the bytes that all values borrow from.
    base: usize,
    /// It stops growing at one more than `most`.
    parts: Vec<Range<u32>>,
    most: usize,
}

impl Found {
    fn add(&mut self, value: &RawValue) {
        if self.parts.len() <= self.most {
            let start = (value.get().as_ptr().addr() - self.base) as u32;
            self.parts.push(start..start + value.get().len() as u32);
        }
    }
}

impl<'de> Visitor<'de> for &mut Found {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element()? {
            self.add(element);
        }
        Ok(())
    }
}
