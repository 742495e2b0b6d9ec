//! Finds a value by JSON pointer, passing over the rest of the record without building it.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::json::{with_non_finite_quoted, without_byte_order_mark};

/// A JSON pointer, as in RFC 6901.
#[derive(Clone, Debug)]
pub struct Pointer(Vec<String>);

impl Pointer {
    /// None unless it begins with `/`.
    pub fn parse(pointer: &str) -> Option<Self> {
        let steps = pointer.strip_prefix('/')?.split('/');
        Some(Self(steps.map(|step| step.replace("~1", "/").replace("~0", "~")).collect()))
    }

    /// The JSON of the value. It goes on into a string that holds JSON.
    pub fn find<'a>(&self, data: &'a [u8]) -> Option<Cow<'a, str>> {
        find(&self.0, data)
    }

    /// As [`find`](Self::find), but only in standard JSON, and not within a string.
    pub fn find_strictly<'a>(&self, data: &'a [u8]) -> Option<&'a str> {
        match seek(&self.0, data) {
            Ok(Some(Found::Value(json))) => Some(json),
            _ => None,
        }
    }
}

fn seek<'a>(steps: &[String], data: &'a [u8]) -> serde_json::Result<Option<Found<'a>>> {
    Seek(steps).deserialize(&mut serde_json::Deserializer::from_slice(data))
}

fn find<'a>(steps: &[String], data: &'a [u8]) -> Option<Cow<'a, str>> {
    let data = without_byte_order_mark(data);
    match seek(steps, data) {
        Ok(found) => found.map(Found::into_json),
        Err(_) => Some(seek(steps, &with_non_finite_quoted(data)?).ok()??.into_json().into_owned().into()),
    }
}

enum Found<'a> {
    Value(&'a str),
    WithinString(String),
}

impl<'a> Found<'a> {
    fn into_json(self) -> Cow<'a, str> {
        match self {
            Self::Value(json) => json.into(),
            Self::WithinString(json) => json.into(),
        }
    }
}

/// A string without its quotes and escapes, or any other value as it is written. None for `null`.
pub fn text_of(json: &str) -> Option<Cow<'_, str>> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(escaped) if escaped.contains('\\') => serde_json::from_str(json).ok().map(Cow::Owned),
        Some(plain) => Some(plain.into()),
        None => (json != "null").then(|| json.into()),
    }
}

/// A number, a boolean or null on the way ends the search with an error.
struct Seek<'a>(&'a [String]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = Option<Found<'de>>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        if self.0.is_empty() {
            <&RawValue>::deserialize(deserializer).map(|value| Some(Found::Value(value.get())))
        } else {
            deserializer.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = Option<Found<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    /// Each level doubles the escapes, so a record's size bounds the depth.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(find(self.0, text.as_bytes()).map(|json| Found::WithinString(json.into_owned())))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Some((step, rest)) = self.0.split_first() else { return Ok(None) };
        let mut found = None;
        while let Some(is_step) = map.next_key_seed(Equals(step))? {
            if is_step {
                found = map.next_value_seed(Seek(rest))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Self::Value, A::Error> {
        let Some((Ok(index), rest)) = self.0.split_first().map(|(step, rest)| (step.parse::<usize>(), rest)) else {
            return Ok(None);
        };
        for _ in 0..index {
            if elements.next_element::<IgnoredAny>()?.is_none() {
                return Ok(None);
            }
        }
        let found = elements.next_element_seed(Seek(rest))?.flatten();
        while elements.next_element::<IgnoredAny>()?.is_some() {}
        Ok(found)
    }
}

struct Equals<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for Equals<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Equals<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<bool, E> {
        Ok(key == self.0)
    }
}
