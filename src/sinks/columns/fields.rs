//! Finds what each column takes. One pass over a record's top level serves all columns that go by name.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::dynamodb::{Change, ChangeRecord};
use super::field::Field;
use super::source::Source;
use crate::RawRecord;
use crate::codec::json::{with_non_finite_quoted, without_byte_order_mark};

pub(crate) struct FieldReader {
    sources: Vec<Source>,
    /// The columns that go by each name, which is in lower case here.
    by_name: HashMap<String, Vec<usize>>,
}

/// What one record has for each column.
pub(crate) struct Row<'a> {
    pub fields: Vec<Field<'a>>,
    /// Set for a record of DynamoDB Streams.
    pub change: Option<Change>,
    object: &'a [u8],
    is_object: Option<bool>,
}

impl Row<'_> {
    pub fn is_object(&self) -> bool {
        self.is_object.unwrap_or_else(|| {
            let is_object = |json: &[u8]| for_each_member(json, |_, _| {});
            is_object(self.object) || with_non_finite_quoted(self.object).is_some_and(|quoted| is_object(&quoted))
        })
    }
}

/// The best field so far for one name.
pub(super) struct NameMatch<'a> {
    pub field: Field<'a>,
    is_exact: bool,
}

impl Default for NameMatch<'_> {
    fn default() -> Self {
        Self { field: Field::Missing, is_exact: false }
    }
}

impl<'a> NameMatch<'a> {
    /// Takes a field whose name is the same but perhaps for its case.
    pub fn offer(&mut self, is_exact: bool, field: Field<'a>) {
        if is_exact {
            *self = Self { field, is_exact };
        } else if !self.is_exact {
            self.field = if self.field == Field::Missing { field } else { Field::Ambiguous };
        }
    }
}

impl FieldReader {
    pub fn new(sources: Vec<Source>) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::default();
        for (index, source) in sources.iter().enumerate() {
            if let Source::Field(name) = source {
                by_name.entry(name.to_lowercase()).or_default().push(index);
            }
        }
        Self { sources, by_name }
    }

    /// `is_change` says that the record is of DynamoDB Streams. The row may borrow from a copy, so it is only lent.
    pub fn read<R>(&self, record: RawRecord<'_>, is_change: bool, take: impl FnOnce(&Row<'_>) -> R) -> R {
        let change = if is_change { ChangeRecord::parse(record.data()) } else { None };
        let object = change.as_ref().map_or(without_byte_order_mark(record.data()), |change| change.item.as_bytes());
        let mut named = self.find_named(object);
        let quoted = if named.is_none() { with_non_finite_quoted(object) } else { None };
        if let Some(quoted) = &quoted {
            named = self.find_named(quoted);
        }
        let is_object = (!self.by_name.is_empty()).then_some(named.is_some());
        let mut named = named.unwrap_or_default().into_iter();
        let fields = self.sources.iter().map(|source| match (source, named.next()) {
            (Source::Field(_), found) => found.unwrap_or_default().field,
            // A pointer reaches the change record itself too, such as its `/eventName`.
            (Source::Pointer(pointer), _) => {
                let in_item = || pointer.find(change.as_ref()?.item.as_bytes());
                pointer.find(record.data()).or_else(in_item).map_or(Field::Missing, Field::of_json)
            }
            (Source::Stream, _) => Field::Text(record.shard().stream()),
            (Source::Shard, _) => Field::Text(record.shard().id()),
            (Source::Sequence, _) => Field::Text(record.sequence()),
            (Source::Subsequence, _) => Field::of_json(record.subsequence().to_string()),
            (Source::Key, _) => record.key().map_or(Field::Null, Field::Text),
            (Source::Time, _) => Field::Time(record.timestamp()),
            (Source::Data, _) => Field::Data(record.data()),
        });
        take(&Row { fields: fields.collect(), change: change.as_ref().map(|change| change.kind), object, is_object })
    }

    /// One for each column, or none at all if no column goes by name. None if `object` is no object.
    fn find_named<'a>(&self, object: &'a [u8]) -> Option<Vec<NameMatch<'a>>> {
        let mut found = Vec::new();
        if self.by_name.is_empty() {
            return Some(found);
        }
        found.resize_with(self.sources.len(), NameMatch::default);
        let is_object = for_each_member(object, |name, json| {
            let is_lower = name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase());
            let columns = if is_lower { self.by_name.get(name) } else { self.by_name.get(&name.to_lowercase()) };
            for index in columns.into_iter().flatten() {
                let is_exact = matches!(&self.sources[*index], Source::Field(wanted) if wanted == name);
                found[*index].offer(is_exact, Field::of_json(json));
            }
        });
        is_object.then_some(found)
    }
}

/// Calls `visit` with the name and the JSON of each member. False unless `json` is one whole object.
pub(crate) fn for_each_member<'a>(json: &'a [u8], visit: impl FnMut(&str, &'a str)) -> bool {
    let Ok(json) = str::from_utf8(json) else { return false };
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_map(Members(visit)).and_then(|()| parser.end()).is_ok()
}

struct Members<F>(F);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for Members<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((Name(name), value)) = map.next_entry::<Name<'a>, &RawValue>()? {
            self.0(&name, value.get());
        }
        Ok(())
    }
}
