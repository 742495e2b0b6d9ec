//! `sink.partition`: from a record to its folder, and from a folder's name back to its time.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::ops::Range;
use std::str::FromStr;

use serde::Deserialize;

use super::names::{Letters, SHORTEST_LIMIT, put_escaped};
use super::period::{Calendar, Unit};
use crate::codec::pointer::{Pointer, text_of};

/// Hive's word for a value that is missing or empty. Athena and pyarrow read it as null.
const MISSING: &str = "__HIVE_DEFAULT_PARTITION__";
/// What common file systems allow.
const LONGEST_SEGMENT: usize = 255;
/// An S3 key has at most 1,024 bytes, and holds the prefix and the file's name too.
const LONGEST_PATH: usize = 600;

#[derive(Clone, Debug)]
enum Part {
    Letter(char),
    Time(Unit),
    Field(Pointer),
}

impl Part {
    fn is_field(&self) -> bool {
        matches!(self, Self::Field(_))
    }

    fn unit(&self) -> Option<Unit> {
        if let Self::Time(unit) = self { Some(*unit) } else { None }
    }

    /// In bytes. A field's is not fixed, and counts as none.
    fn width(&self) -> usize {
        match self {
            Self::Letter(letter) => letter.len_utf8(),
            Self::Time(unit) => unit.digits(),
            Self::Field(_) => 0,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Partitioning {
    text: String,
    /// One for each level of folders.
    segments: Vec<Vec<Part>>,
    /// In bytes, once it is escaped.
    longest_value: usize,
    /// The length of a partition. None without a time, and where a partition recurs, as with only `%H`.
    finest: Option<Unit>,
    /// The archive's layout decides it.
    pub letters: Letters,
}

impl Partitioning {
    pub fn by_hour() -> Self {
        "dt=%Y-%m-%d/hour=%H".parse().expect("the default is valid")
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.segments.iter().flatten()
    }

    pub fn has_fields(&self) -> bool {
        self.parts().any(Part::is_field)
    }

    pub fn has_time(&self) -> bool {
        self.parts().any(|part| part.unit().is_some())
    }

    /// The names before each `=`, which readers make columns of.
    pub fn hive_keys(&self) -> impl Iterator<Item = &str> {
        self.text.split('/').filter_map(|segment| Some(segment.split_once('=')?.0))
    }

    pub fn levels(&self) -> usize {
        self.segments.len()
    }

    /// How many levels of folders it takes to tell a partition's period. None if partitions are never complete.
    pub fn levels_of_time(&self) -> Option<usize> {
        let last = self.segments.iter().rposition(|segment| segment.iter().any(|part| part.unit().is_some()));
        if self.finest.is_some() { Some(last? + 1) } else { None }
    }

    /// The period of the partitions that `time` falls into.
    pub fn period_of(&self, time: i64) -> Option<Range<i64>> {
        Calendar::at(time).down_to(self.finest?).period()
    }

    /// A record's folder, with a `/` after each level.
    pub fn folder(&self, time: i64, data: &[u8]) -> String {
        self.folder_of_fields(time, |pointer| pointer.find(data))
    }

    /// `find` gives the JSON of a field.
    pub fn folder_of_fields<'a>(&self, time: i64, find: impl Fn(&Pointer) -> Option<Cow<'a, str>>) -> String {
        let calendar = Calendar::at(time);
        let mut path = String::new();
        for segment in &self.segments {
            for part in segment {
                match part {
                    Part::Letter(letter) => path.push(*letter),
                    Part::Time(unit) => {
                        let value = calendar.get(*unit).unwrap_or(0);
                        write!(path, "{value:0width$}", width = unit.digits()).expect("a string takes any text");
                    }
                    Part::Field(pointer) => {
                        match find(pointer).as_deref().and_then(text_of).filter(|text| !text.is_empty()) {
                            Some(text) => put_escaped(&mut path, &text, self.longest_value, self.letters),
                            None => path.push_str(MISSING),
                        }
                    }
                }
            }
            path.push('/');
        }
        path
    }

    /// Adds what the `name` of a folder at `level` says of the time. None if no record is given such a folder.
    pub fn read_folder(&self, level: usize, name: &str, mut calendar: Calendar) -> Option<Calendar> {
        let segment = &self.segments[level];
        let front = segment.split(Part::is_field).next()?;
        let rest = read_fixed(front, name, &mut calendar)?;
        if front.len() == segment.len() {
            return rest.is_empty().then_some(calendar);
        }
        let back = segment.rsplit(Part::is_field).next()?;
        let start = rest.len().checked_sub(back.iter().map(Part::width).sum())?;
        read_fixed(back, rest.get(start..)?, &mut calendar).map(|_| calendar)
    }
}

/// Reads `parts`, of which none is a field, from the front of `text`. Gives the rest.
fn read_fixed<'a>(parts: &[Part], text: &'a str, calendar: &mut Calendar) -> Option<&'a str> {
    parts.iter().try_fold(text, |text, part| {
        let (taken, rest) = text.split_at_checked(part.width())?;
        match part {
            Part::Letter(letter) if !taken.starts_with(*letter) => return None,
            Part::Time(unit) => calendar.set(*unit, taken.parse().ok()?),
            Part::Letter(_) | Part::Field(_) => {}
        }
        Some(rest)
    })
}

impl fmt::Display for Partitioning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl TryFrom<String> for Partitioning {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for Partitioning {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches('/');
        let too_long = || "is too long for a path, or has too many fields".to_owned();
        if text.len() > 4 * LONGEST_PATH {
            return Err(too_long());
        }
        let segments = split(text)?;
        segments.iter().try_for_each(|segment| check_segment(segment))?;

        let whole = segments.concat();
        let mut longest_value = share_of_a_field(&whole, LONGEST_PATH.saturating_sub(segments.len()));
        for segment in &segments {
            longest_value = longest_value.min(share_of_a_field(segment, LONGEST_SEGMENT));
        }
        let longest_value = longest_value.filter(|longest| *longest >= SHORTEST_LIMIT).ok_or_else(too_long)?;

        let units = || whole.iter().filter_map(Part::unit);
        let has_all_down_to =
            |finest: &Unit| Unit::ALL[..*finest as usize].iter().all(|unit| units().any(|given| given == *unit));
        let finest = units().max().filter(has_all_down_to);
        Ok(Self { text: text.into(), segments, longest_value, finest, letters: Letters::Kept })
    }
}

/// What each field among `parts` may take of `room`. None if the other parts alone need more.
fn share_of_a_field(parts: &[Part], room: usize) -> Option<usize> {
    let left = room.checked_sub(parts.iter().map(Part::width).sum())?;
    Some(left.checked_div(parts.iter().filter(|part| part.is_field()).count()).unwrap_or(LONGEST_SEGMENT))
}

fn split(text: &str) -> Result<Vec<Vec<Part>>, String> {
    let mut segments = Vec::new();
    let mut segment = Vec::new();
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '/' => segments.push(std::mem::take(&mut segment)),
            '%' => {
                let unit = letters.next().and_then(Unit::of_letter);
                segment.push(Part::Time(unit.ok_or("a % must begin one of %Y, %m, %d, %H and %M")?));
            }
            '{' => {
                let (pointer, rest) = letters.as_str().split_once('}').ok_or("a { is not closed")?;
                let problem = || format!("{pointer:?} is no JSON pointer; write a field as in {{/region}}");
                segment.push(Part::Field(Pointer::parse(pointer).ok_or_else(problem)?));
                letters = rest.chars();
            }
            '}' | '\\' => return Err(format!("a {letter} cannot stand in a folder's name")),
            _ if letter.is_control() => return Err("holds a control character".into()),
            _ => segment.push(Part::Letter(letter)),
        }
    }
    segments.extend((!text.is_empty()).then_some(segment));
    Ok(segments)
}

fn check_segment(segment: &[Part]) -> Result<(), &'static str> {
    let between_fields = segment.split(Part::is_field).skip(1).collect::<Vec<_>>();
    let is_time_enclosed =
        between_fields.iter().rev().skip(1).any(|parts| parts.iter().any(|part| part.unit().is_some()));
    match segment.first() {
        None => Err("has two slashes in a row"),
        Some(Part::Letter('_' | '.')) => {
            Err("a folder's name cannot begin with _ or a dot, since readers pass over it")
        }
        _ if is_time_enclosed => Err("a time cannot stand between two fields in one folder's name"),
        _ => Ok(()),
    }
}
