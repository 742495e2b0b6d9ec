//! A pattern, read from its JSON. Each error names the place at fault.

use serde_json::Value;

use super::operators::Operator;

/// The most fields that one object of a pattern may name.
const MOST_FIELDS: usize = 256;

/// The conditions on one object.
#[derive(Debug, Default)]
pub(super) struct Pattern {
    /// Each field that a condition names, once. So one pass over an object finds them all.
    pub fields: Vec<FieldName>,
    pub all: Vec<Condition>,
}

#[derive(Debug, PartialEq)]
pub(super) struct FieldName {
    pub name: String,
    /// Lambda spells the fields of `userIdentity` otherwise than DynamoDB Streams does.
    pub ignores_case: bool,
}

/// A `field` is a place in [`Pattern::fields`].
#[derive(Debug)]
pub(super) enum Condition {
    Value { field: usize, any: Vec<Operator> },
    Object { field: usize, pattern: Pattern },
    Or(Vec<Vec<Condition>>),
}

impl Pattern {
    /// `path` is where it lies in the whole pattern.
    pub fn parse(given: &Value, path: &str) -> Result<Self, String> {
        let mut pattern = Self::default();
        pattern.all = pattern.conditions(given, path)?;
        if pattern.fields.len() > MOST_FIELDS {
            return Err(at(path, &format!("names more than {MOST_FIELDS} fields")));
        }
        Ok(pattern)
    }

    /// The fields that it names at its top.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.name.as_str())
    }

    fn conditions(&mut self, given: &Value, path: &str) -> Result<Vec<Condition>, String> {
        let object = given.as_object().filter(|object| !object.is_empty());
        let object =
            object.ok_or_else(|| at(path, "must be an object that names a field, such as {\"state\": [\"paid\"]}"))?;
        object.iter().map(|(name, value)| self.condition(name, value, path)).collect()
    }

    fn condition(&mut self, name: &str, given: &Value, parent: &str) -> Result<Condition, String> {
        let path = format!("{parent}/{}", name.escape_debug());
        let ignores_case = parent.ends_with("/userIdentity");
        match given {
            Value::Array(entries) if entries.is_empty() => Err(at(&path, "is an empty list, which nothing can match")),
            Value::Array(branches) if name == "$or" => {
                let branch = |(index, branch)| self.conditions(branch, &format!("{path}/{index}"));
                branches.iter().enumerate().map(branch).collect::<Result<_, _>>().map(Condition::Or)
            }
            _ if name == "$or" => Err(at(&path, "must be a list of patterns")),
            Value::Array(entries) => {
                let operator =
                    |(index, entry)| Operator::parse(entry).map_err(|problem| at(&format!("{path}/{index}"), &problem));
                let any = entries.iter().enumerate().map(operator).collect::<Result<_, _>>()?;
                Ok(Condition::Value { field: self.place_of(name, ignores_case), any })
            }
            Value::Object(_) => {
                Ok(Condition::Object { pattern: Self::parse(given, &path)?, field: self.place_of(name, ignores_case) })
            }
            _ => Err(at(&path, "must be a list of values, or an object; put [ ] around it")),
        }
    }

    fn place_of(&mut self, name: &str, ignores_case: bool) -> usize {
        let field = FieldName { name: name.into(), ignores_case };
        self.fields.iter().position(|known| *known == field).unwrap_or_else(|| {
            self.fields.push(field);
            self.fields.len() - 1
        })
    }
}

fn at(path: &str, problem: &str) -> String {
    if path.is_empty() { problem.into() } else { format!("{path} {problem}") }
}
