//! The types of `sink.columns`, and how they are written.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// What 16 bytes hold.
pub(super) const MOST_DIGITS: u8 = 38;
pub(super) const DEEPEST: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ColumnType {
    String,
    Int64,
    Double,
    Boolean,
    Timestamp,
    Date,
    Decimal {
        precision: u8,
        scale: u8,
    },
    List(Box<ColumnType>),
    /// Its keys are strings.
    Map(Box<ColumnType>),
    Struct(Vec<Member>),
    Table(TableType),
}

/// A type that a table's own column may have, and that `sink.columns` cannot name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TableType {
    Int32,
    Float,
    Binary,
    /// So many bytes.
    Fixed(u16),
    Uuid,
    /// In microseconds.
    TimeOfDay,
    /// In microseconds. Without a zone it takes the time as it is written, or in UTC if that names a zone.
    Timestamp {
        has_zone: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub name: String,
    pub kind: ColumnType,
}

const PLAIN: [(&str, ColumnType); 6] = [
    ("string", ColumnType::String),
    ("int64", ColumnType::Int64),
    ("double", ColumnType::Double),
    ("boolean", ColumnType::Boolean),
    ("timestamp", ColumnType::Timestamp),
    ("date", ColumnType::Date),
];

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            Self::List(element) => write!(f, "list<{element}>"),
            Self::Map(value) => write!(f, "map<string,{value}>"),
            Self::Struct(members) => {
                let members: Vec<_> = members.iter().map(|Member { name, kind }| format!("{name}:{kind}")).collect();
                write!(f, "struct<{}>", members.join(","))
            }
            Self::Table(kind) => write!(f, "{kind:?}"),
            plain => f.write_str(PLAIN.iter().find(|(_, kind)| kind == plain).map_or("", |(name, _)| name)),
        }
    }
}

impl FromStr for ColumnType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser(text);
        match parser.column_type(0) {
            Some(kind) if parser.0.trim().is_empty() => Ok(kind),
            _ => Err(format!(
                "{text:?} is not one of string, int64, double, boolean, timestamp, date, decimal(P,S) with S <= P <= \
                 {MOST_DIGITS}, list<T>, map<string,T>, struct<name:T,…>, nested at most {DEEPEST} deep"
            )),
        }
    }
}

pub(super) fn is_word_character(character: char) -> bool {
    !character.is_control() && !"<>(),:".contains(character)
}

/// Holds the text that is still unread.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let (word, rest) = text.split_at(text.find(|character| !is_word_character(character)).unwrap_or(text.len()));
        self.0 = rest;
        word.trim_end()
    }

    fn expect(&mut self, sign: char) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(sign)?;
        Some(())
    }

    fn column_type(&mut self, depth: usize) -> Option<ColumnType> {
        let name = self.word().replace(['-', '_'], "").to_lowercase();
        if name == "decimal" {
            return self.decimal();
        }
        if depth == DEEPEST || self.expect('<').is_none() {
            return PLAIN.into_iter().find(|(plain, _)| *plain == name).map(|(_, kind)| kind);
        }
        let kind = match name.as_str() {
            "list" => ColumnType::List(self.column_type(depth + 1)?.into()),
            "map" if self.word().eq_ignore_ascii_case("string") => {
                self.expect(',')?;
                ColumnType::Map(self.column_type(depth + 1)?.into())
            }
            "struct" => ColumnType::Struct(self.members(depth + 1)?),
            _ => return None,
        };
        self.expect('>')?;
        Some(kind)
    }

    fn decimal(&mut self) -> Option<ColumnType> {
        self.expect('(')?;
        let precision = self.word().parse().ok()?;
        self.expect(',')?;
        let scale = self.word().parse().ok()?;
        self.expect(')')?;
        ((1..=MOST_DIGITS).contains(&precision) && scale <= precision)
            .then_some(ColumnType::Decimal { precision, scale })
    }

    fn members(&mut self, depth: usize) -> Option<Vec<Member>> {
        let mut members = Vec::new();
        let mut names = BTreeSet::new();
        loop {
            let name = self.word();
            if name.is_empty() || !names.insert(name.to_lowercase()) {
                return None;
            }
            self.expect(':')?;
            members.push(Member { name: name.into(), kind: self.column_type(depth)? });
            if self.expect(',').is_none() {
                return Some(members);
            }
        }
    }
}
