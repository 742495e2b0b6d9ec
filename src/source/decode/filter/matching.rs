//! Holds a record against several alternatives in one walk. It builds no tree, and passes over fields that none names.
//!
//! Each condition has a bit. It is set once a value meets the condition, or for `exists: false` once the field is found.
//! As in EventBridge:
//!
//! - All conditions on the elements of one array must be met by the same element.
//! - `exists: false` looks at every element, unless a condition whose field sorts before its own has chosen one.

use std::fmt;
use std::sync::Arc;

use serde::de::{Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::json::{Leaf, text_in};
use super::operators::Operator;
use super::pattern::{Alternative, MOST_CONDITIONS, Test};
use crate::codec::json::{with_non_finite_quoted, without_byte_order_mark};

/// Arrays within arrays are searched this deep, so that no record can overflow the stack.
const DEEPEST_ARRAY: usize = 16;

pub(super) type Bits = u128;

/// The conditions of one alternative that lie at or below a field.
#[derive(Clone, Copy, Debug, Default)]
struct Masks {
    /// The alternative's place in its [`Matcher`].
    alternative: usize,
    wanted: Bits,
    absent_from_all: Bits,
    absent_from_chosen: Bits,
}

impl Masks {
    fn all(self) -> Bits {
        self.wanted | self.absent_from_all | self.absent_from_chosen
    }
}

/// A field that a condition names, or that leads to one.
#[derive(Debug, Default)]
pub(super) struct Node {
    name: String,
    children: Vec<Node>,
    /// Lambda spells the fields of a change's `userIdentity` otherwise than DynamoDB Streams does.
    ignores_case: bool,
    /// None stands for `exists: false`.
    tests: Vec<(Bits, Option<Arc<[Operator]>>)>,
    masks: Vec<Masks>,
}

/// As many alternatives as have [`MOST_CONDITIONS`] together.
#[derive(Debug, Default)]
pub(super) struct Matcher {
    pub root: Node,
    conditions: usize,
}

impl Matcher {
    pub fn for_all<'a>(alternatives: impl Iterator<Item = &'a Alternative>) -> Vec<Self> {
        let mut matchers = Vec::<Self>::new();
        for alternative in alternatives {
            match matchers.last_mut() {
                Some(last) if last.conditions + alternative.len() <= MOST_CONDITIONS => last.add(alternative),
                _ => matchers.push_mut(Self::default()).add(alternative),
            }
        }
        matchers
    }

    fn add(&mut self, conditions: &Alternative) {
        let alternative = self.root.masks.len();
        for condition in conditions {
            let bit = 1 << self.conditions;
            self.conditions += 1;
            let mut node = &mut self.root;
            node.note(alternative, bit, &condition.test);
            for (depth, step) in condition.steps().enumerate() {
                node = node.child_or_new(step);
                node.ignores_case = depth == 0 && step == "userIdentity";
                node.note(alternative, bit, &condition.test);
            }
            let operators = if let Test::Any(operators) = &condition.test { Some(operators.clone()) } else { None };
            node.tests.push((bit, operators));
        }
    }

    pub fn is_met_by(&self, bits: Bits) -> bool {
        self.root.masks.iter().any(|masks| bits & masks.all() == masks.wanted)
    }
}

impl Node {
    fn note(&mut self, alternative: usize, bit: Bits, test: &Test) {
        let masks = match self.masks.last_mut() {
            Some(last) if last.alternative == alternative => last,
            _ => self.masks.push_mut(Masks { alternative, ..Masks::default() }),
        };
        match test {
            Test::Any(_) => masks.wanted |= bit,
            Test::Absent if masks.wanted == 0 => masks.absent_from_all |= bit,
            Test::Absent => masks.absent_from_chosen |= bit,
        }
    }

    fn child_or_new(&mut self, name: &str) -> &mut Self {
        match self.children.iter().position(|child| child.name == name) {
            Some(place) => &mut self.children[place],
            None => self.children.push_mut(Self { name: name.into(), ..Self::default() }),
        }
    }

    /// The field that `key` names, with or without dots.
    pub fn find(&self, key: &str) -> Option<&Self> {
        key.as_bytes().split(|byte| *byte == b'.').try_fold(self, |node, step| {
            let exact = node.children.iter().find(|child| child.name.as_bytes() == step);
            if exact.is_some() || !node.ignores_case {
                return exact;
            }
            node.children.iter().find(|child| child.name.as_bytes().eq_ignore_ascii_case(step))
        })
    }

    /// The bits with which every condition at or below this field holds.
    pub fn all_met(&self) -> Bits {
        self.masks.iter().fold(0, |bits, masks| bits | masks.wanted)
    }

    /// Those with which none does, not even that of being absent.
    pub fn none_met(&self) -> Bits {
        self.masks.iter().fold(0, |bits, masks| bits | (masks.all() & !masks.wanted))
    }

    pub fn test_leaf(&self, leaf: &Leaf<'_>) -> Bits {
        let is_met = |operators: &Arc<[Operator]>| operators.iter().any(|operator| operator.matches(leaf));
        let met = self.tests.iter().filter(|(_, operators)| operators.as_ref().is_none_or(is_met));
        met.fold(0, |bits, (bit, _)| bits | bit)
    }

    /// None if `data` is not JSON.
    pub fn test_data(&self, data: &[u8]) -> Option<Bits> {
        let data = without_byte_order_mark(data);
        self.test_unchecked(data).or_else(|| self.test_unchecked(&with_non_finite_quoted(data)?))
    }

    fn test_unchecked(&self, data: &[u8]) -> Option<Bits> {
        let text = simdutf8::basic::from_utf8(data).ok()?;
        if text.starts_with('{') {
            return self.test_value(text, 0).ok();
        }
        self.test_value(serde_json::from_str::<&RawValue>(text).ok()?.get(), 0).ok()
    }

    /// `json` is valid unless it is an object. `depth` counts the arrays around it.
    fn test_value(&self, json: &str, depth: usize) -> serde_json::Result<Bits> {
        let mut parser = Deserializer::from_str(json);
        let walk = Walk { node: self, depth };
        let bits = match json.as_bytes()[0] {
            b'{' => parser.deserialize_map(walk)?,
            b'[' if depth < DEEPEST_ARRAY => parser.deserialize_seq(walk)?,
            _ => return Ok(Leaf::parse(json).map_or(0, |leaf| self.test_leaf(&leaf))),
        };
        parser.end()?;
        Ok(bits)
    }
}

struct Walk<'a> {
    node: &'a Node,
    depth: usize,
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = Bits;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Bits, A::Error> {
        let mut bits = 0;
        while let Some(key) = entries.next_key::<&RawValue>()? {
            match self.node.find(&text_in(key.get())) {
                Some(child) => {
                    bits |= child.test_value(entries.next_value::<&RawValue>()?.get(), self.depth).unwrap_or(0)
                }
                None => {
                    entries.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(bits)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Bits, A::Error> {
        let mut bits = 0;
        while let Some(element) = elements.next_element::<&RawValue>()? {
            let of_element = self.node.test_value(element.get(), self.depth + 1).unwrap_or(0);
            for masks in &self.node.masks {
                bits |= of_element & masks.absent_from_all;
                if of_element & (masks.wanted | masks.absent_from_chosen) == masks.wanted {
                    bits |= masks.wanted;
                }
            }
        }
        Ok(bits)
    }
}
