//! `source.filter`: Lambda's filter patterns, with EventBridge's operators.
//!
//! `pattern.rs` reads a pattern, `matching.rs` walks a record with it, and `operators.rs` judges single values.

mod json;
mod matching;
mod operators;
mod pattern;
mod shape;

use self::json::{Leaf, Tree};
use self::matching::{Bits, Matcher, Node};
use self::pattern::{Condition, Pattern};
use self::shape::{KINESIS_RECORD, Shape, TABLE_RECORD};
use crate::record::RawRecord;
use crate::util::{Error, Result};

/// What a record is to a pattern.
#[derive(Clone, Debug)]
pub(crate) enum Subject {
    /// The `kinesis` object of Lambda's event, with `data` as JSON.
    Kinesis,
    /// The change record of a table's stream with this ARN.
    Table(String),
}

impl Subject {
    /// The first of `conditions` that `find_fault` objects to, with advice.
    fn fault_in(
        &self,
        conditions: &[Condition],
        is_decoded: bool,
        find_fault: fn(Shape, &Condition) -> Option<String>,
    ) -> Option<String> {
        let (shape, advice) = match self {
            Self::Kinesis => (KINESIS_RECORD, "on Kinesis, the payload's fields go under \"data\""),
            Self::Table(_) if is_decoded => (Shape::Anything, ""),
            Self::Table(_) => (TABLE_RECORD, "on DynamoDB, an item's fields go under \"dynamodb\" and \"NewImage\""),
        };
        conditions.iter().find_map(|one| find_fault(shape, one)).map(|cause| format!("{cause}; {advice}"))
    }

    /// None if it is a table's record and no JSON.
    fn test(&self, root: &Node, record: RawRecord<'_>) -> Option<Bits> {
        let test = |name: &str, leaf: Leaf<'_>| root.find(name).map_or(0, |field| field.test_leaf(&leaf));
        if let Self::Table(arn) = self {
            return Some(root.test_data(record.data())? | test("eventSourceARN", Leaf::Text(arn.into())));
        }
        let of_data = match root.find("data") {
            None => 0,
            // Dropping it might lose a wanted record.
            Some(data) if record.entry().is_undecoded => data.all_met(),
            Some(data) => data.test_data(record.data()).unwrap_or(data.none_met()),
        };
        let of_metadata = record.key().map_or(0, |key| test("partitionKey", Leaf::Text(key.into())))
            | test("sequenceNumber", Leaf::Text(record.sequence().into()))
            | test("approximateArrivalTimestamp", Leaf::Number((record.arrival() as f64 / 1000.0).into()))
            | test("kinesisSchemaVersion", Leaf::Text("1.0".into()));
        Some(of_data | of_metadata)
    }
}

/// A record passes if it matches any pattern.
#[derive(Debug)]
pub(crate) struct Filter {
    patterns: Vec<Pattern>,
    matchers: Vec<Matcher>,
}

impl Filter {
    /// Each text is a pattern, or Lambda's `Filters` or `FilterCriteria` around patterns. None if there is no text.
    pub fn parse(texts: &[String]) -> Result<Option<Self>> {
        let mut patterns = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let refuse = |problem: String| Error::setting(&format!("source.filter[{index}]"), problem);
            unwrap(&Tree::parse(text).map_err(refuse)?, &mut patterns).map_err(refuse)?;
        }
        let matchers = Matcher::for_all(patterns.iter().flat_map(|pattern| &pattern.alternatives));
        Ok((!patterns.is_empty()).then_some(Self { patterns, matchers }))
    }

    /// Refuses a stream of which no record can pass, and a part of a pattern that fits none of the `streams`.
    pub fn check(&self, streams: &[(&str, Subject)], is_decoded: bool) -> Result<()> {
        let refuse = |what: &str, cause| Error::setting("source.filter", format_args!("{what}, since {cause}"));
        for (name, subject) in streams {
            let alternatives = self.patterns.iter().flat_map(|pattern| &pattern.alternatives);
            let causes = alternatives.map(|one| subject.fault_in(one, is_decoded, Shape::contradiction_of));
            if let Some(cause) = first_if_all(causes) {
                return Err(refuse(&format!("no record of stream {name:?} can match"), cause));
            }
        }
        for (pattern, number) in self.patterns.iter().zip(1..) {
            for conditions in &pattern.alternatives {
                let causes =
                    streams.iter().map(|(_, subject)| subject.fault_in(conditions, is_decoded, Shape::slip_in));
                if let Some(cause) = first_if_all(causes) {
                    return Err(refuse(&format!("pattern {number} does not fit the records"), cause));
                }
            }
        }
        Ok(())
    }

    /// Whether a pattern looks into `record`'s data, and finds no JSON there.
    pub fn misses_json_in(&self, record: RawRecord<'_>) -> bool {
        let data = self.matchers.iter().find_map(|matcher| matcher.root.find("data"));
        data.is_some_and(|data| data.test_data(record.data()).is_none())
    }

    pub fn passes(&self, record: RawRecord<'_>, subject: &Subject) -> bool {
        self.matchers
            .iter()
            .any(|matcher| subject.test(&matcher.root, record).is_some_and(|bits| matcher.is_met_by(bits)))
    }
}

fn first_if_all(causes: impl Iterator<Item = Option<String>>) -> Option<String> {
    causes.collect::<Option<Vec<_>>>()?.into_iter().next()
}

/// Adds the patterns in `given`. No pattern has text for a value, so Lambda's wrappers cannot be taken for one.
fn unwrap(given: &Tree, patterns: &mut Vec<Pattern>) -> Result<(), String> {
    let is_wrapped = |filter: &Tree| filter.get("Pattern").and_then(Tree::as_text).is_some();
    let criteria = given.get("FilterCriteria").unwrap_or(given);
    match (given.get("Pattern").and_then(Tree::as_text), criteria.get("Filters")) {
        (Some(text), _) => patterns.push(Pattern::parse(&Tree::parse(text)?)?),
        (_, Some(Tree::List(filters))) if filters.iter().all(is_wrapped) => {
            for filter in filters {
                unwrap(filter, patterns)?;
            }
        }
        _ => patterns.push(Pattern::parse(given)?),
    }
    Ok(())
}
