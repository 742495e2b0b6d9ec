//! A change record of DynamoDB Streams, with its item as plain JSON.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::ser::Error as _;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The item is the new image.
    Put,
    /// The stream's view has no new image, so the item is only its keys.
    PutWithoutImage,
    /// The item is only its keys.
    Remove,
}

pub(super) struct ChangeRecord {
    pub kind: Change,
    pub item: String,
    pub key_names: Vec<String>,
}

type Item = BTreeMap<String, Attribute>;

#[derive(Deserialize)]
struct Envelope {
    #[serde(rename = "eventName")]
    event_name: String,
    dynamodb: Images,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Images {
    keys: Item,
    new_image: Option<Item>,
}

/// It is read with its tag, and written without.
#[derive(Deserialize)]
enum Attribute {
    #[serde(rename = "S", alias = "B")]
    Text(String),
    #[serde(rename = "N")]
    Number(Digits),
    #[serde(rename = "BOOL")]
    Boolean(bool),
    #[serde(rename = "NULL")]
    Null(serde::de::IgnoredAny),
    #[serde(rename = "SS", alias = "BS")]
    Texts(Vec<String>),
    #[serde(rename = "NS")]
    Numbers(Vec<Digits>),
    #[serde(rename = "L")]
    List(Vec<Attribute>),
    #[serde(rename = "M")]
    Map(Item),
}

impl Serialize for Attribute {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Text(text) => text.serialize(serializer),
            Self::Number(number) => number.serialize(serializer),
            Self::Boolean(flag) => flag.serialize(serializer),
            Self::Null(_) => serializer.serialize_unit(),
            Self::Texts(texts) => texts.serialize(serializer),
            Self::Numbers(numbers) => numbers.serialize(serializer),
            Self::List(elements) => elements.serialize(serializer),
            Self::Map(members) => members.serialize(serializer),
        }
    }
}

/// A number of up to 38 digits, which stays text all the way.
struct Digits(String);

impl<'de> Deserialize<'de> for Digits {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text.parse::<f64>().is_ok() { Ok(Self(text)) } else { Err(D::Error::custom("not a number")) }
    }
}

impl Serialize for Digits {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.0).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl ChangeRecord {
    pub fn parse(data: &[u8]) -> Option<Self> {
        let Envelope { event_name, dynamodb: Images { keys, new_image } } = serde_json::from_slice(data).ok()?;
        let (kind, item) = match (event_name.as_str(), &new_image) {
            ("REMOVE", _) => (Change::Remove, &keys),
            (_, Some(image)) => (Change::Put, image),
            (_, None) => (Change::PutWithoutImage, &keys),
        };
        Some(Self { kind, item: serde_json::to_string(item).ok()?, key_names: keys.into_keys().collect() })
    }
}
