//! The entries of a pattern's lists, and whether one value meets them.

use std::cmp::Ordering;
use std::net::IpAddr;

use ipnet::IpNet;

use super::json::{Leaf, Number, Tree};

const NAMES: &str = "prefix, suffix, equals-ignore-case, wildcard, cidr, numeric, exists and anything-but";

/// `number` must compare with `limit` in one of the `allowed` ways.
#[derive(Debug)]
pub(super) struct Bound {
    allowed: &'static [Ordering],
    limit: Number<'static>,
}

#[derive(Debug)]
pub(super) enum Operator {
    Equals(Leaf<'static>),
    /// The texts between the stars of a wildcard. A prefix or a suffix is one too.
    Pieces {
        pieces: Vec<String>,
        ignores_case: bool,
    },
    Cidr(IpNet),
    Numeric(Vec<Bound>),
    Exists(bool),
    AnythingBut(Vec<Operator>),
}

impl Operator {
    pub fn parse(given: &Tree) -> Result<Self, String> {
        match given {
            Tree::Leaf(leaf) => Ok(Self::Equals(leaf.clone())),
            Tree::List(_) => Err("is a list within a list".into()),
            Tree::Object(_) => only_entry(given).and_then(|(name, operand)| Self::named(name, operand)),
        }
    }

    fn named(name: &str, operand: &Tree) -> Result<Self, String> {
        let text = || operand.as_text().ok_or_else(|| format!("needs text for {name}"));
        match name {
            "prefix" | "suffix" => {
                let ignores_case = matches!(operand, Tree::Object(_));
                let piece = if ignores_case {
                    only_entry(operand)
                        .ok()
                        .filter(|(name, _)| *name == "equals-ignore-case")
                        .and_then(|(_, piece)| piece.as_text())
                } else {
                    operand.as_text()
                };
                let piece =
                    piece.ok_or_else(|| format!("needs text or {{\"equals-ignore-case\": TEXT}} for {name}"))?;
                let pieces = if name == "prefix" { [piece, ""] } else { ["", piece] };
                Ok(Self::pieces(pieces.map(Into::into).into(), ignores_case))
            }
            "equals-ignore-case" => Ok(Self::pieces(vec![text()?.into()], true)),
            "wildcard" => Ok(Self::pieces(split_wildcard(text()?)?, false)),
            "cidr" => {
                text()?.parse().map(Self::Cidr).map_err(|_| "needs a network for cidr, such as \"10.0.0.0/24\"".into())
            }
            "numeric" => match bounds(operand) {
                Some(bounds) if is_empty_range(&bounds) => Err("has a numeric range that no number is in".into()),
                Some(bounds) => Ok(Self::Numeric(bounds)),
                None => Err("needs one or two comparisons for numeric, such as [\">\", 0, \"<=\", 5]".into()),
            },
            "exists" => match operand {
                Tree::Leaf(Leaf::Flag(exists)) => Ok(Self::Exists(*exists)),
                _ => Err("needs true or false for exists".into()),
            },
            "anything-but" => excluded(operand).map(Self::AnythingBut),
            _ => Err(format!("has the unknown operator {name:?}; there are {NAMES}")),
        }
    }

    fn pieces(mut pieces: Vec<String>, ignores_case: bool) -> Self {
        if ignores_case {
            pieces = pieces.iter().map(|piece| lower(piece)).collect();
        }
        Self::Pieces { pieces, ignores_case }
    }

    pub fn matches(&self, leaf: &Leaf<'_>) -> bool {
        match (self, leaf) {
            (Self::Equals(wanted), _) => wanted == leaf,
            (Self::Exists(exists), _) => *exists,
            (Self::AnythingBut(excluded), _) => !excluded.iter().any(|operator| operator.matches(leaf)),
            (Self::Pieces { pieces, ignores_case: false }, Leaf::Text(text)) => has_pieces(text, pieces),
            (Self::Pieces { pieces, ignores_case: true }, Leaf::Text(text)) => has_pieces(&lower(text), pieces),
            (Self::Cidr(network), Leaf::Text(text)) => {
                text.parse().is_ok_and(|address: IpAddr| network.contains(&address))
            }
            (Self::Numeric(bounds), Leaf::Number(number)) => bounds
                .iter()
                .all(|bound| number.partial_cmp(&bound.limit).is_some_and(|order| bound.allowed.contains(&order))),
            _ => false,
        }
    }
}

/// Letter by letter, so that a piece is lowered as it would be within a longer text. The way through upper case makes
/// `ς` equal to `σ`, and `ß` to `ss`.
fn lower(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

fn only_entry(given: &Tree) -> Result<(&str, &Tree), String> {
    let entry = match given {
        Tree::Object(fields) if fields.len() == 1 => fields.first_key_value(),
        _ => None,
    };
    entry.map(|(name, operand)| (name.as_str(), operand)).ok_or_else(|| format!("must have exactly one of {NAMES}"))
}

fn excluded(operand: &Tree) -> Result<Vec<Operator>, String> {
    let (name, operand) = match operand {
        Tree::Object(_) => only_entry(operand).map(|(name, operand)| (Some(name), operand))?,
        _ => (None, operand),
    };
    let operator = |entry: &Tree| match name {
        Some(name @ ("prefix" | "suffix" | "equals-ignore-case" | "wildcard")) => Operator::named(name, entry),
        None if !matches!(entry, Tree::Object(_)) => Operator::parse(entry),
        _ => Err("needs values, or prefix, suffix, equals-ignore-case or wildcard, for anything-but".into()),
    };
    match operand {
        Tree::List(entries) if entries.is_empty() => Err("has an empty list for anything-but".into()),
        Tree::List(entries) => entries.iter().map(operator).collect(),
        one => Ok(vec![operator(one)?]),
    }
}

fn bounds(operand: &Tree) -> Option<Vec<Bound>> {
    use Ordering::{Equal, Greater, Less};
    let bound = |pair: &[Tree]| {
        let [comparison, Tree::Leaf(Leaf::Number(limit))] = pair else { return None };
        let allowed: &[Ordering] = match comparison.as_text()? {
            "=" => &[Equal],
            "<" => &[Less],
            "<=" => &[Less, Equal],
            ">" => &[Greater],
            ">=" => &[Greater, Equal],
            _ => return None,
        };
        Some(Bound { allowed, limit: limit.clone() })
    };
    match operand {
        Tree::List(entries) if matches!(entries.len(), 2 | 4) => entries.chunks(2).map(bound).collect(),
        _ => None,
    }
}

fn is_empty_range(bounds: &[Bound]) -> bool {
    use Ordering::{Equal, Greater, Less};
    let [first, second] = bounds else { return false };
    // How a number compares with the two limits: below both, at the lower, between them, at the higher, above both.
    let places: &[[Ordering; 2]] = match first.limit.partial_cmp(&second.limit) {
        Some(Less) => &[[Less, Less], [Equal, Less], [Greater, Less], [Greater, Equal], [Greater, Greater]],
        Some(Greater) => &[[Less, Less], [Less, Equal], [Less, Greater], [Equal, Greater], [Greater, Greater]],
        _ => &[[Less, Less], [Equal, Equal], [Greater, Greater]],
    };
    !places.iter().any(|[to_first, to_second]| first.allowed.contains(to_first) && second.allowed.contains(to_second))
}

fn split_wildcard(wildcard: &str) -> Result<Vec<String>, String> {
    let mut pieces = Vec::new();
    let mut piece = String::new();
    let mut letters = wildcard.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '*' if piece.is_empty() && !pieces.is_empty() => {
                return Err("has two stars in a row in its wildcard".into());
            }
            '*' => pieces.push(std::mem::take(&mut piece)),
            '\\' => piece.push(
                letters
                    .next()
                    .filter(|next| matches!(next, '*' | '\\'))
                    .ok_or("has a \\ in its wildcard that escapes neither * nor \\")?,
            ),
            _ => piece.push(letter),
        }
    }
    pieces.push(piece);
    Ok(pieces)
}

/// The earliest place of each piece leaves the most room for the rest, so nothing is tried twice.
fn has_pieces(text: &str, pieces: &[String]) -> bool {
    let [first, middle @ .., last] = pieces else { return pieces.iter().eq([text]) };
    let between = text.strip_prefix(first.as_str()).and_then(|rest| rest.strip_suffix(last.as_str()));
    between
        .and_then(|between| middle.iter().try_fold(between, |rest, piece| Some(rest.split_once(piece.as_str())?.1)))
        .is_some()
}
