use std::fs::File;
use std::io::Read;
use std::path::Path;

use config::{FileFormat, Format};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::model::{Error, Result};

const LARGEST_SETTINGS: u64 = 1 << 20;

/// A text file of at most `limit` bytes: UTF-8, or UTF-16 with its byte order mark.
pub(in crate::app) fn read_text(path: &Path, limit: u64) -> Result<String> {
    let refuse = |problem: &dyn std::fmt::Display| Error::setting(&path.display().to_string(), problem);
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)).map_err(|cause| refuse(&cause))?;
    if bytes.len() as u64 > limit {
        return Err(refuse(&format_args!("is larger than the limit of {} MiB", limit >> 20)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into()),
        _ => Err(refuse(&"is not UTF-8 text; save it as UTF-8")),
    }
}

pub(super) fn read_tree(path: &Path) -> Result<Value> {
    let refuse = |problem: &dyn std::fmt::Display| Error::setting(&path.display().to_string(), problem);
    let text = || read_text(path, LARGEST_SETTINGS);
    let tree = match path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase).as_deref() {
        Some("json") => serde_json::from_str::<Tree>(&text()?)
            .map_err(|cause| refuse(&format_args!("is not valid JSON: {cause}")))?,
        Some("toml") => {
            let table = FileFormat::Toml
                .parse(None, &text()?)
                .map_err(|cause| refuse(&format_args!("is not valid TOML: {}", without_excerpt(&cause.to_string()))))?;
            config::Value::new(None, table).try_deserialize().map_err(|cause| refuse(&cause))?
        }
        _ => return Err(refuse(&"--config takes a file whose name ends in .toml or .json")),
    };
    Some(tree.0).filter(Value::is_object).ok_or_else(|| refuse(&"must hold one JSON object"))
}

/// The parser quotes the line at fault, which may hold a token.
fn without_excerpt(message: &str) -> String {
    let is_excerpt = |line: &&str| line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|');
    message.lines().filter(|line| !is_excerpt(line)).collect::<Vec<_>>().join(": ").replace("TOML parse error ", "")
}

/// JSON in which null means "not given", and in which a key that is given twice is an error, not a silent choice.
struct Tree(Value);

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TreeVisitor).map(Self)
    }
}

struct TreeVisitor;

macro_rules! scalars {
    ($($method:ident($kind:ty)),+) => {$(
        fn $method<E: de::Error>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for TreeVisitor {
    type Value = Value;

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a setting")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| elements.next_element().transpose())
            .map(|element| element.map(|Tree(value)| value))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some((key, Tree(value))) = entries.next_entry::<String, _>()? {
            if map.insert(key.clone(), value).is_some() {
                return Err(de::Error::custom(format_args!("{key:?} is given twice")));
            }
        }
        map.retain(|_, value| !value.is_null());
        Ok(map.into())
    }
}
