//! The keys of a type of settings, as its `Deserialize` knows them. So no list of keys is kept by hand.

use serde::de::value::{Error as Unread, MapDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};

use super::error::Result;

/// A table's keys in their order, each with its own keys. A plain value has none.
#[derive(Debug, Default)]
pub(crate) struct Schema(Vec<(&'static str, Schema)>);

impl Schema {
    pub fn of<T: DeserializeOwned>() -> Self {
        Self::at::<T>(&[])
    }

    fn at<T: DeserializeOwned>(path: &[&'static str]) -> Self {
        let mut fields: &[&str] = &[];
        T::deserialize(Probe { path, fields: &mut fields }).ok();
        Self(fields.iter().map(|field| (*field, Self::at::<T>(&[path, &[*field]].concat()))).collect())
    }

    /// The keys of both. Of a key that both have, ours counts.
    pub fn and(mut self, other: Self) -> Self {
        for (name, keys) in other.0 {
            if self.get(name).is_none() {
                self.0.push((name, keys));
            }
        }
        self
    }

    pub fn with_table(mut self, name: &'static str, keys: Self) -> Self {
        self.0.push((name, keys));
        self
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(name, _)| *name)
    }

    pub fn is_plain_value(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, keys)| keys)
    }

    /// The dotted name of every plain value.
    pub fn leaves(&self) -> Vec<String> {
        let of_key = |(name, keys): &(&str, Self)| match keys.0.is_empty() {
            true => vec![name.to_string()],
            false => keys.leaves().iter().map(|leaf| format!("{name}.{leaf}")).collect(),
        };
        self.0.iter().flat_map(of_key).collect()
    }
}

/// Poses as a table that has only the key at `path`, and notes the fields of the struct that asks for its value.
struct Probe<'a> {
    path: &'a [&'static str],
    fields: &'a mut &'static [&'static str],
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Unread;

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Unread> {
        Err(Unread::custom("a plain value"))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Unread> {
        visitor.visit_some(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Unread> {
        let Some((step, path)) = self.path.split_first() else {
            *self.fields = fields;
            return Err(Unread::custom("a table"));
        };
        visitor.visit_map(MapDeserializer::new([(*step, Probe { path, ..self })].into_iter()))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct seq
        tuple tuple_struct map enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, Unread> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
