//! A pattern, read from its JSON and flattened as EventBridge does. Each error names the place at fault.

use std::sync::Arc;

use super::json::Tree;
use super::operators::Operator;

/// EventBridge's limit on the ways to choose among a pattern's `$or`s.
const MOST_ALTERNATIVES: usize = 1000;
/// Each takes a bit of a `u128` while a record is walked.
pub(super) const MOST_CONDITIONS: usize = 128;
const DEEPEST_FIELD: usize = 128;

/// A record matches if it meets all conditions of any alternative.
#[derive(Debug)]
pub(super) struct Pattern {
    pub alternatives: Vec<Alternative>,
}

pub(super) type Alternative = Vec<Condition>;

#[derive(Clone, Debug)]
pub(super) struct Condition {
    /// The names that lead to the field, as the pattern writes them.
    pub names: Arc<[String]>,
    pub test: Test,
}

#[derive(Clone, Debug)]
pub(super) enum Test {
    /// Some value of the field meets one of these.
    Any(Arc<[Operator]>),
    Absent,
}

impl Condition {
    /// A name with dots is the same as nested objects.
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        self.names.iter().flat_map(|name| name.split('.'))
    }
}

impl Pattern {
    pub fn parse(given: &Tree) -> Result<Self, String> {
        let mut alternatives = alternatives_of(given, &[], "")?;
        for conditions in &mut alternatives {
            // The order matters to `exists: false` within an array.
            conditions.sort_by_cached_key(|condition| condition.names.join("."));
            if let Some([twice, _]) = conditions.windows(2).find(|pair| pair[0].steps().eq(pair[1].steps())) {
                let field = format!("/{}", twice.names.join("/").escape_debug());
                return Err(at(&field, "has two conditions, of which EventBridge would use only one; keep one"));
            }
        }
        Ok(Self { alternatives })
    }
}

/// `names` lead to `given`, and `path` is where it lies in the pattern's JSON.
fn alternatives_of(given: &Tree, names: &[String], path: &str) -> Result<Vec<Alternative>, String> {
    let fields = match given {
        Tree::Object(fields) if !fields.is_empty() => fields,
        _ => return Err(at(path, "must be an object that names a field, such as {\"state\": [\"paid\"]}")),
    };
    let mut combined = vec![Alternative::new()];
    for (name, value) in fields {
        let choices = alternatives_of_field(name, value, names, path)?;
        if combined.len() * choices.len() > MOST_ALTERNATIVES {
            return Err(at(path, &format!("has more than {MOST_ALTERNATIVES} combinations of $or")));
        }
        let extend =
            |before: &Alternative| choices.iter().map(|choice| [&before[..], choice].concat()).collect::<Vec<_>>();
        combined = combined.iter().flat_map(extend).collect();
        if combined.iter().any(|conditions| conditions.len() > MOST_CONDITIONS) {
            return Err(at(path, &format!("names more than {MOST_CONDITIONS} fields")));
        }
    }
    Ok(combined)
}

fn alternatives_of_field(
    name: &str,
    given: &Tree,
    parents: &[String],
    parent_path: &str,
) -> Result<Vec<Alternative>, String> {
    let path = format!("{parent_path}/{}", name.escape_debug());
    let names: Arc<[String]> = [parents, &[name.into()]].concat().into();
    if names.iter().flat_map(|name| name.split('.')).count() > DEEPEST_FIELD {
        return Err(at(parent_path, &format!("names a field more than {DEEPEST_FIELD} levels deep")));
    }
    match given {
        Tree::List(entries) if entries.is_empty() => Err(at(&path, "is an empty list, which nothing can match")),
        Tree::List(branches) if name == "$or" => {
            let mut alternatives = Vec::new();
            for (index, branch) in branches.iter().enumerate() {
                alternatives.extend(alternatives_of(branch, parents, &format!("{path}/{index}"))?);
                if alternatives.len() > MOST_ALTERNATIVES {
                    break;
                }
            }
            Ok(alternatives)
        }
        _ if name == "$or" => Err(at(&path, "must be a list of patterns")),
        Tree::List(entries) => {
            let operator =
                |(index, entry)| Operator::parse(entry).map_err(|problem| at(&format!("{path}/{index}"), &problem));
            let mut operators: Vec<_> = entries.iter().enumerate().map(operator).collect::<Result<_, _>>()?;
            operators.retain(|operator| !matches!(operator, Operator::Exists(false)));
            let absent = (operators.len() < entries.len()).then_some(Test::Absent);
            let present = (!operators.is_empty()).then(|| Test::Any(operators.into()));
            Ok(present.into_iter().chain(absent).map(|test| vec![Condition { names: names.clone(), test }]).collect())
        }
        Tree::Object(_) => alternatives_of(given, &names, &path),
        Tree::Leaf(_) => Err(at(&path, "must be a list of values, or an object; put [ ] around it")),
    }
}

fn at(path: &str, problem: &str) -> String {
    if path.is_empty() { problem.into() } else { format!("{path} {problem}") }
}
