//! JSON values whose long integers keep all their digits.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserializer as _, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Up to here a double holds every integer.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

#[derive(Clone, Debug)]
pub(super) struct Number<'a> {
    value: f64,
    /// Only of an integer that shares its double with its neighbours.
    digits: Option<Cow<'a, str>>,
}

impl From<f64> for Number<'_> {
    fn from(value: f64) -> Self {
        Self { value, digits: None }
    }
}

impl PartialOrd for Number<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self.value.partial_cmp(&other.value)?, &self.digits, &other.digits) {
            (Ordering::Equal, Some(ours), Some(theirs)) => {
                let by_size = ours.len().cmp(&theirs.len()).then(ours.cmp(theirs));
                Some(if self.value < 0.0 { by_size.reverse() } else { by_size })
            }
            (order, ..) => Some(order),
        }
    }
}

impl PartialEq for Number<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

/// A value that is no object and no array.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Leaf<'a> {
    Null,
    Flag(bool),
    Number(Number<'a>),
    Text(Cow<'a, str>),
}

impl<'a> Leaf<'a> {
    /// `json` is valid. None for an object or an array.
    pub fn parse(json: &'a str) -> Option<Self> {
        Some(match json.as_bytes().first()? {
            b'{' | b'[' => return None,
            b'"' => Self::Text(text_in(json)),
            b'n' => Self::Null,
            b't' | b'f' => Self::Flag(json == "true"),
            _ => {
                let value: f64 = json.parse().ok()?;
                let is_long_integer = value.abs() >= EXACT_INTEGERS && !json.contains(['.', 'e', 'E']);
                Self::Number(Number { value, digits: is_long_integer.then_some(json.into()) })
            }
        })
    }

    fn into_owned(self) -> Leaf<'static> {
        match self {
            Self::Null => Leaf::Null,
            Self::Flag(flag) => Leaf::Flag(flag),
            Self::Number(Number { value, digits }) => {
                Leaf::Number(Number { value, digits: digits.map(|digits| digits.into_owned().into()) })
            }
            Self::Text(text) => Leaf::Text(text.into_owned().into()),
        }
    }
}

/// The text of a JSON string. JavaScript escapes half an emoji where it cuts one, which no `str` can hold.
#[inline]
pub(super) fn text_in(string: &str) -> Cow<'_, str> {
    if string.bytes().all(|byte| byte != b'\\') {
        return string[1..string.len() - 1].into();
    }
    serde_json::Deserializer::from_str(string).deserialize_bytes(LossyText).unwrap_or_default().into()
}

struct LossyText;

impl Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into())
    }
}

/// A map would keep only the last of two equal keys, and so drop a condition.
struct DistinctFields;

impl<'de> Visitor<'de> for DistinctFields {
    type Value = BTreeMap<String, &'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((name, value)) = entries.next_entry::<String, _>()? {
            if fields.contains_key(&name) {
                return Err(A::Error::custom(format_args!("has the key {name:?} twice; join the two in one object")));
            }
            fields.insert(name, value);
        }
        Ok(fields)
    }
}

/// The JSON of a pattern.
#[derive(Debug)]
pub(super) enum Tree {
    Leaf(Leaf<'static>),
    List(Vec<Tree>),
    Object(BTreeMap<String, Tree>),
}

impl Tree {
    pub fn parse(json: &str) -> Result<Self, String> {
        // Unlike a raw value, this limits the depth.
        serde_json::from_str::<serde_json::Value>(json).map_err(|cause| format!("is not JSON: {cause}"))?;
        Self::from_checked(json.trim()).map_err(|cause| cause.to_string())
    }

    fn from_checked(json: &str) -> serde_json::Result<Self> {
        if let Some(leaf) = Leaf::parse(json) {
            return Ok(Self::Leaf(leaf.into_owned()));
        }
        if json.starts_with('[') {
            let entries: Vec<&RawValue> = serde_json::from_str(json)?;
            return entries
                .iter()
                .map(|entry| Self::from_checked(entry.get()))
                .collect::<Result<_, _>>()
                .map(Self::List);
        }
        let fields = serde_json::Deserializer::from_str(json).deserialize_map(DistinctFields)?;
        let fields = fields.into_iter().map(|(name, value)| Ok((name, Self::from_checked(value.get())?)));
        fields.collect::<Result<_, _>>().map(Self::Object)
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Leaf(Leaf::Text(text)) = self { Some(text) } else { None }
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        if let Self::Object(fields) = self { fields.get(name) } else { None }
    }
}
