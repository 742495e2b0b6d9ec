//! What a stream's records can hold, and so whether a pattern can ever match one. One that cannot drops all in silence.

use super::json::Leaf;
use super::operators::Operator;
use super::pattern::{Condition, Test};

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Anything,
    Absent,
    Text,
    /// Text that is one of these.
    Word(&'static [&'static str]),
    Number,
    Object(&'static [(&'static str, Shape)]),
    /// A DynamoDB item, or a map in one.
    Item,
    /// One value of an item, under the name of its type.
    Attribute,
}

pub(super) const KINESIS_RECORD: Shape = Shape::Object(&[
    ("data", Shape::Anything),
    ("partitionKey", Shape::Text),
    ("sequenceNumber", Shape::Text),
    ("approximateArrivalTimestamp", Shape::Number),
    ("kinesisSchemaVersion", Shape::Text),
]);

pub(super) const TABLE_RECORD: Shape = Shape::Object(&[
    ("dynamodb", CHANGE),
    ("eventName", Shape::Word(&["INSERT", "MODIFY", "REMOVE"])),
    ("userIdentity", Shape::Anything),
    ("eventID", Shape::Text),
    ("eventVersion", Shape::Text),
    ("eventSource", Shape::Text),
    ("eventSourceARN", Shape::Text),
    ("awsRegion", Shape::Text),
]);

const CHANGE: Shape = Shape::Object(&[
    ("Keys", Shape::Item),
    ("NewImage", Shape::Item),
    ("OldImage", Shape::Item),
    ("ApproximateCreationDateTime", Shape::Number),
    ("ApproximateCreationDateTimePrecision", Shape::Text),
    ("SequenceNumber", Shape::Text),
    ("SizeBytes", Shape::Number),
    ("StreamViewType", Shape::Text),
]);

impl Shape {
    fn field(self, name: &str) -> Self {
        match (self, name) {
            (Self::Anything, _) => Self::Anything,
            // A dot may join two names, or be a part of an attribute's own.
            (Self::Item, _) if name.contains('.') => Self::Anything,
            (Self::Item, _) => Self::Attribute,
            (_, _) if let Some((first, rest)) = name.split_once('.') => self.field(first).field(rest),
            (Self::Attribute, "S" | "N" | "B" | "SS" | "NS" | "BS") => Self::Text,
            (Self::Attribute, "BOOL" | "NULL") => Self::Anything,
            (Self::Attribute, "M") => Self::Item,
            (Self::Attribute, "L") => Self::Attribute,
            (Self::Object(fields), _) => {
                fields.iter().find(|field| field.0 == name).map_or(Self::Absent, |field| field.1)
            }
            _ => Self::Absent,
        }
    }

    fn can_meet(self, operator: &Operator) -> bool {
        match (self, operator) {
            (Self::Anything, _) => true,
            (Self::Word(words), _) => words.iter().any(|word| operator.matches(&Leaf::Text((*word).into()))),
            (Self::Text | Self::Number, Operator::Exists(true) | Operator::AnythingBut(_)) => true,
            (Self::Text, Operator::Equals(Leaf::Text(_)) | Operator::Pieces { .. } | Operator::Cidr(_)) => true,
            (Self::Number, Operator::Equals(Leaf::Number(_)) | Operator::Numeric(_)) => true,
            _ => false,
        }
    }

    /// Why no value of this shape can meet `condition`, if none can.
    pub fn contradiction_of(self, condition: &Condition) -> Option<String> {
        let Test::Any(operators) = &condition.test else { return None };
        let value = self.value_of(condition);
        if operators.iter().any(|operator| value.can_meet(operator)) {
            return None;
        }
        Some(value.explain(condition))
    }

    /// As [`contradiction_of`](Self::contradiction_of), and also an `exists: false` that every record meets.
    pub fn slip_in(self, condition: &Condition) -> Option<String> {
        match self.value_of(condition) {
            Self::Absent => Some(Self::Absent.explain(condition)),
            _ => self.contradiction_of(condition),
        }
    }

    fn value_of(self, condition: &Condition) -> Self {
        condition.names.iter().fold(self, |shape, name| shape.field(name))
    }

    fn explain(self, condition: &Condition) -> String {
        format!("/{} {}", condition.names.join("/").escape_debug(), self.describe())
    }

    /// What a value of this shape is, in words that follow its name.
    fn describe(self) -> String {
        match self {
            Self::Anything | Self::Absent => "is a field that no record has".into(),
            Self::Text => "is always text".into(),
            Self::Word(words) => format!("is one of {}", words.join(", ")),
            Self::Number => "is always a number".into(),
            Self::Object(_) | Self::Item => "is an object, so name one of its fields".into(),
            Self::Attribute => "needs its type, as in {\"S\": [\"paid\"]}".into(),
        }
    }
}
