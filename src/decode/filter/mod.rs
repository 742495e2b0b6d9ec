//! `source.filter`: Lambda's filter patterns, with EventBridge's operators.
//!
//! `pattern.rs` reads a pattern, `matching.rs` walks a record with it, and `operators.rs` judges single values.

mod matching;
mod operators;
mod pattern;
mod shape;

use serde_json::Value;

use self::matching::Field;
use self::pattern::Pattern;
use self::shape::{KINESIS_RECORD, Shape, TABLE_RECORD};
use crate::model::{Error, RawRecord, Result};

/// What a record is to a pattern.
#[derive(Clone, Debug)]
pub(crate) enum Subject {
    /// The `kinesis` object of Lambda's event, with `data` as JSON.
    Kinesis,
    /// The change record of a table's stream with this ARN.
    Table(String),
}

impl Subject {
    /// Why no record can match `pattern`, if none can.
    fn contradiction(&self, pattern: &Pattern, is_decoded: bool) -> Option<String> {
        let (shape, advice) = match self {
            Self::Kinesis => (KINESIS_RECORD, "on Kinesis, the payload's fields go under \"data\""),
            Self::Table(_) if is_decoded => (Shape::Anything, ""),
            Self::Table(_) => (TABLE_RECORD, "on DynamoDB, an item's fields go under \"dynamodb\" and \"NewImage\""),
        };
        pattern.contradiction(shape, "").map(|cause| format!("{cause}; {advice}"))
    }
}

/// A record passes if it matches any pattern.
#[derive(Debug)]
pub(crate) struct Filter(Vec<Pattern>);

impl Filter {
    /// Each text is a pattern, or Lambda's `Filters` or `FilterCriteria` around patterns. None if there is no text.
    pub fn parse(texts: &[String]) -> Result<Option<Self>> {
        let mut patterns = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let refuse = |problem: String| Error::setting(&format!("source.filter[{index}]"), problem);
            unwrap(parse_json(text).map_err(refuse)?, &mut patterns).map_err(refuse)?;
        }
        Ok((!patterns.is_empty()).then_some(Self(patterns)))
    }

    /// Refuses a stream of which no record can pass, and a pattern that fits none of the `streams`.
    pub fn check(&self, streams: &[(&str, Subject)], is_decoded: bool) -> Result<()> {
        let refuse = |what: &str, cause| Error::setting("source.filter", format_args!("{what}, since {cause}"));
        for (name, subject) in streams {
            if let Some(cause) = first_if_all(self.0.iter().map(|pattern| subject.contradiction(pattern, is_decoded))) {
                return Err(refuse(&format!("no record of stream {name:?} can match"), cause));
            }
        }
        for (pattern, number) in self.0.iter().zip(1..) {
            let causes = streams.iter().map(|(_, subject)| subject.contradiction(pattern, is_decoded));
            if let Some(cause) = first_if_all(causes) {
                return Err(refuse(&format!("no record can match pattern {number}"), cause));
            }
        }
        Ok(())
    }

    /// Whether a pattern looks into `record`'s data, and finds no JSON there.
    pub fn misses_json_in(&self, record: RawRecord<'_>) -> bool {
        let names_data = |name: &str| name.split('.').next() == Some("data");
        self.0.iter().flat_map(Pattern::names).any(names_data)
            && serde_json::from_slice::<serde::de::IgnoredAny>(record.data()).is_err()
    }

    pub fn passes(&self, record: RawRecord<'_>, subject: &Subject) -> bool {
        let data = || simdutf8::basic::from_utf8(record.data()).ok();
        match subject {
            Subject::Kinesis => {
                let field = |name: &str| match name {
                    "data" if record.entry().is_undecoded => Field::Unknown,
                    "data" => data().map_or(Field::NotJson, Field::Unchecked),
                    "partitionKey" => record.key().map_or(Field::Absent, Field::Text),
                    "sequenceNumber" => Field::Text(record.sequence()),
                    "approximateArrivalTimestamp" => Field::Number(record.arrival() as f64 / 1000.0),
                    "kinesisSchemaVersion" => Field::Text("1.0"),
                    _ => Field::Absent,
                };
                self.0.iter().any(|pattern| pattern.holds(&|place| field(&pattern.fields[place].name)))
            }
            Subject::Table(arn) => {
                let added = |name: &str| if name == "eventSourceARN" { Field::Text(arn) } else { Field::Absent };
                data().is_some_and(|change| self.0.iter().any(|pattern| pattern.matches_object(change, &added)))
            }
        }
    }
}

fn first_if_all(causes: impl Iterator<Item = Option<String>>) -> Option<String> {
    causes.collect::<Option<Vec<_>>>()?.into_iter().next()
}

fn parse_json(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).map_err(|cause| format!("is not JSON: {cause}"))
}

/// Adds the patterns in `given`. No pattern has text for a value, so Lambda's wrappers cannot be taken for one.
fn unwrap(given: Value, patterns: &mut Vec<Pattern>) -> Result<(), String> {
    let is_wrapped = |filter: &Value| filter["Pattern"].is_string();
    let criteria = given.get("FilterCriteria").unwrap_or(&given);
    match (given["Pattern"].as_str(), criteria["Filters"].as_array()) {
        (Some(text), _) => patterns.push(Pattern::parse(&parse_json(text)?, "")?),
        (_, Some(filters)) if filters.iter().all(is_wrapped) => {
            filters.iter().try_for_each(|filter| unwrap(filter.clone(), patterns))?;
        }
        _ => patterns.push(Pattern::parse(&given, "")?),
    }
    Ok(())
}
