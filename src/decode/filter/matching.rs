//! Holds a record against a pattern. It builds no tree, and passes over the fields that the pattern does not name.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::operators::{Leaf, Operator};
use super::pattern::{Condition, Pattern};
use crate::codec::pointer::Pointer;

/// Arrays within arrays are searched this deep, so that no record can overflow the stack.
const DEEPEST_ARRAY: usize = 16;
/// Most patterns name no more fields of one object, and then need no allocation.
const USUAL_FIELDS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) enum Field<'a> {
    Absent,
    Text(&'a str),
    Number(f64),
    Json(&'a str),
    /// Text that should be JSON.
    Unchecked(&'a str),
    /// It fails every condition, even that of being absent.
    NotJson,
    /// Data that could not be decoded. It meets every condition, since dropping it might lose a wanted record.
    Unknown,
}

/// The text of a JSON string. JavaScript escapes half an emoji where it cuts one, which no `str` can hold.
fn text_in(string: &str) -> Cow<'_, str> {
    if !string.contains('\\') {
        return string[1..string.len() - 1].into();
    }
    Deserializer::from_str(string).deserialize_bytes(LossyText).unwrap_or_default().into()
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

impl Field<'_> {
    fn checked(self) -> Self {
        match self {
            Self::Unchecked(text) => {
                serde_json::from_str(text).map_or(Self::NotJson, |json: &RawValue| Self::Json(json.get()))
            }
            other => other,
        }
    }
}

impl Pattern {
    /// `field` gives the value at a place of [`fields`](Self::fields).
    pub fn holds<'a>(&self, field: &dyn Fn(usize) -> Field<'a>) -> bool {
        self.all.iter().all(|condition| condition.holds(field))
    }

    /// False if `object` is not JSON. `added` gives the fields that it lacks.
    pub fn matches_object<'a>(&self, object: &'a str, added: &dyn Fn(&str) -> Field<'a>) -> bool {
        let mut few = [None; USUAL_FIELDS];
        let mut many = Vec::new();
        let found = few.get_mut(..self.fields.len()).unwrap_or_else(|| {
            many.resize(self.fields.len(), None);
            &mut many
        });
        let mut parser = Deserializer::from_str(object);
        if parser.deserialize_map(Pick { pattern: self, found }).and_then(|()| parser.end()).is_err() {
            return false;
        }
        self.holds(&|place| {
            let name = &self.fields[place].name;
            // To EventBridge, a name with dots is the same as nested objects.
            let nested = || name.contains('.').then(|| Pointer::of_steps(name.split('.')).find(object.as_bytes()))?;
            found[place].or_else(nested).map_or_else(|| added(name), |json| Field::Json(json.get()))
        })
    }

    fn matches(&self, value: Field<'_>, depth: usize) -> bool {
        let lacks_all = || self.holds(&|_| Field::Absent);
        match value {
            Field::Json(text) | Field::Unchecked(text) if text.starts_with('{') => {
                self.matches_object(text, &|_| Field::Absent)
            }
            Field::Unchecked(_) => self.matches(value.checked(), depth),
            Field::Json(array) if array.starts_with('[') => {
                let mut is_empty = true;
                let is_any = any_element(array, depth, &mut |element| {
                    is_empty = false;
                    self.matches(Field::Json(element), depth + 1)
                });
                is_any || (is_empty && lacks_all())
            }
            Field::NotJson => false,
            Field::Unknown => true,
            _ => lacks_all(),
        }
    }
}

impl Condition {
    fn holds<'a>(&self, field: &dyn Fn(usize) -> Field<'a>) -> bool {
        match self {
            Self::Or(branches) => branches.iter().any(|all| all.iter().all(|condition| condition.holds(field))),
            Self::Object { field: place, pattern } => pattern.matches(field(*place), 0),
            Self::Value { field: place, any } => {
                let value = field(*place).checked();
                let may_be_absent = any.iter().any(|operator| matches!(operator, Operator::Exists(false)));
                any_leaf(value, 0, &|leaf| any.iter().any(|operator| operator.matches(leaf)))
                    || (may_be_absent && !matches!(value, Field::NotJson) && !any_leaf(value, 0, &|_| true))
            }
        }
    }
}

/// An object has no leaf, and an array has those of its elements.
fn any_leaf(value: Field<'_>, depth: usize, test: &dyn Fn(&Leaf<'_>) -> bool) -> bool {
    let json = match value {
        Field::Text(text) => return test(&Leaf::Text(text.into())),
        Field::Number(number) => return test(&Leaf::Number(number)),
        Field::Json(json) => json,
        Field::Unknown => return true,
        Field::Absent | Field::Unchecked(_) | Field::NotJson => return false,
    };
    match json.as_bytes()[0] {
        b'{' => false,
        b'[' => any_element(json, depth, &mut |element| any_leaf(Field::Json(element), depth + 1, test)),
        b'"' => test(&Leaf::Text(text_in(json))),
        b'n' => test(&Leaf::Null),
        b't' | b'f' => test(&Leaf::Flag(json == "true")),
        _ => json.parse().is_ok_and(|number| test(&Leaf::Number(number))),
    }
}

fn any_element(array: &str, depth: usize, test: &mut dyn FnMut(&str) -> bool) -> bool {
    depth < DEEPEST_ARRAY && Deserializer::from_str(array).deserialize_seq(AnyElement(test)).unwrap_or(false)
}

struct AnyElement<'t>(&'t mut dyn FnMut(&str) -> bool);

impl<'de> Visitor<'de> for AnyElement<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<bool, A::Error> {
        let mut is_any = false;
        while let Some(element) = elements.next_element::<&RawValue>()? {
            is_any = is_any || self.0(element.get());
        }
        Ok(is_any)
    }
}

/// Finds the values of a pattern's fields in one object.
struct Pick<'p, 'de> {
    pattern: &'p Pattern,
    found: &'p mut [Option<&'de RawValue>],
}

impl<'de> Visitor<'de> for Pick<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<&RawValue>()? {
            let key = text_in(key.get());
            let mut fields = self.pattern.fields.iter();
            match fields
                .position(|field| field.name == key || (field.ignores_case && field.name.eq_ignore_ascii_case(&key)))
            {
                Some(place) => self.found[place] = Some(entries.next_value()?),
                None => _ = entries.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
