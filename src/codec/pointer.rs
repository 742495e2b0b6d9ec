//! Finds an event time by JSON pointer, passing over the rest of the record without building it.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::model::time;

#[derive(Clone, Debug)]
pub(crate) struct TimePointer(Vec<String>);

impl TimePointer {
    pub fn parse(pointer: &str) -> Option<Self> {
        let steps = pointer.strip_prefix('/')?.split('/');
        Some(Self(steps.map(|step| step.replace("~1", "/").replace("~0", "~")).collect()))
    }

    /// Epoch milliseconds, from a number, its digits, or an RFC 3339 time.
    pub fn find(&self, data: &[u8]) -> Option<i64> {
        Seek(&self.0).deserialize(&mut serde_json::Deserializer::from_slice(data)).ok().flatten()
    }
}

struct Seek<'a>(&'a [String]);

impl Seek<'_> {
    fn found<E>(&self, time: Option<i64>) -> Result<Option<i64>, E> {
        Ok(time.filter(|_| self.0.is_empty()))
    }
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = Option<i64>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = Option<i64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a time")
    }

    fn visit_i64<E: de::Error>(self, time: i64) -> Result<Self::Value, E> {
        self.found(Some(time))
    }

    fn visit_u64<E: de::Error>(self, time: u64) -> Result<Self::Value, E> {
        self.found(time.try_into().ok())
    }

    fn visit_f64<E: de::Error>(self, time: f64) -> Result<Self::Value, E> {
        self.found((time.abs() < i64::MAX as f64).then_some(time.floor() as i64))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        self.found(text.parse().ok().or_else(|| time::parse(text)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Some((step, rest)) = self.0.split_first() else { return Ok(None) };
        let mut time = None;
        while let Some(is_step) = map.next_key_seed(Equals(step))? {
            if is_step {
                time = map.next_value_seed(Seek(rest))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(time)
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
        let time = elements.next_element_seed(Seek(rest))?.flatten();
        while elements.next_element::<IgnoredAny>()?.is_some() {}
        Ok(time)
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
