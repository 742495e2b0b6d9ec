//! KPL aggregates: a magic number, a protobuf message, and the message's MD5.
//!
//! The message is walked in place. Decoded into structs, ten megabytes of tiny parts would outgrow the byte budget.

use std::ops::RangeInclusive;

use md5::{Digest, Md5};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

const MAGIC: [u8; 4] = [0xf3, 0x89, 0x9a, 0xc2];
const DIGEST_LENGTH: usize = 16;

#[derive(Debug, PartialEq)]
pub(crate) struct Malformed;

#[derive(Debug)]
pub(crate) struct Aggregate<'a> {
    message: &'a [u8],
    /// Where each entry's field begins in the message. An entry can be two bytes long, and a `&str` takes sixteen.
    keys: Vec<u32>,
    hash_keys: Vec<u32>,
    pub len: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Part<'a> {
    pub key: &'a str,
    pub explicit_hash_key: Option<&'a str>,
    pub data: &'a [u8],
}

pub(crate) fn has_magic(data: &[u8]) -> bool {
    data.starts_with(&MAGIC)
}

impl<'a> Aggregate<'a> {
    /// Checks the whole aggregate, so that it is either unpacked in full or delivered as it is.
    pub fn parse(data: &'a [u8]) -> Result<Self, Malformed> {
        let (message, digest) =
            data.strip_prefix(&MAGIC).and_then(<[u8]>::split_last_chunk::<DIGEST_LENGTH>).ok_or(Malformed)?;
        if Md5::digest(message)[..] != digest[..] {
            return Err(Malformed);
        }
        let mut aggregate = Self { message, keys: Vec::new(), hash_keys: Vec::new(), len: 0 };
        let mut fields = Fields(message);
        while let (unread, Some(field)) = (fields.0.len(), fields.next()) {
            let start = u32::try_from(message.len() - unread).map_err(|_| Malformed)?;
            match field? {
                (1, Value::Bytes(key)) if str::from_utf8(key).is_ok() => aggregate.keys.push(start),
                (2, Value::Bytes(key)) if str::from_utf8(key).is_ok() => aggregate.hash_keys.push(start),
                (3, Value::Bytes(_)) => aggregate.len += 1,
                (1..=3, _) => return Err(Malformed),
                _ => {}
            }
        }
        let all_parts_hold = aggregate.len > 0 && aggregate.parts().count() == aggregate.len as usize;
        all_parts_hold.then_some(aggregate).ok_or(Malformed)
    }

    pub fn parts(&self) -> impl Iterator<Item = Part<'a>> {
        Fields(self.message).filter_map(|field| match field {
            Ok((3, Value::Bytes(part))) => self.part(part),
            _ => None,
        })
    }

    fn part(&self, message: &'a [u8]) -> Option<Part<'a>> {
        let mut key_index = None;
        let mut hash_key_index = None;
        let mut data = None;

        for field in Fields(message) {
            match field.ok()? {
                (1, Value::Number(index)) => key_index = Some(index),
                (2, Value::Number(index)) => hash_key_index = Some(index),
                (3, Value::Bytes(bytes)) => data = Some(bytes),
                (1..=3, _) => return None,
                _ => {}
            }
        }
        // Protobuf keeps the last value of a repeated field, so only that one has to be in its table.
        let explicit_hash_key = match hash_key_index {
            Some(index) => Some(self.look_up(&self.hash_keys, index)?),
            None => None,
        };
        Some(Part { key: self.look_up(&self.keys, key_index?)?, explicit_hash_key, data: data? })
    }

    fn look_up(&self, table: &[u32], index: u64) -> Option<&'a str> {
        let start = *table.get(usize::try_from(index).ok()?)?;
        match Fields(&self.message[start as usize..]).field()? {
            (_, Value::Bytes(text)) => str::from_utf8(text).ok(),
            _ => None,
        }
    }

    pub fn lies_within(&self, range: &RangeInclusive<u128>) -> bool {
        self.parts().all(|part| match part.explicit_hash_key {
            Some(decimal) => decimal.parse().is_ok_and(|hash| range.contains(&hash)),
            None => range.contains(&u128::from_be_bytes(Md5::digest(part.key).into())),
        })
    }
}

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Other,
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn field(&mut self) -> Option<(u32, Value<'a>)> {
        let rest = &mut self.0;
        let (tag, wire_type) = decode_key(rest).ok()?;
        let value = match wire_type {
            WireType::Varint => Value::Number(decode_varint(rest).ok()?),
            WireType::LengthDelimited => {
                let length = decode_varint(rest).ok()?.try_into().ok()?;
                Value::Bytes(rest.split_off(..length)?)
            }
            _ => skip_field(wire_type, tag, rest, DecodeContext::default()).ok().map(|()| Value::Other)?,
        };
        Some((tag, value))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u32, Value<'a>), Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        Some(self.field().ok_or(Malformed).inspect_err(|_| self.0 = &[]))
    }
}
