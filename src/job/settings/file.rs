use std::path::Path;

use config::{FileFormat, Format};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::properties::{self, Application};
use crate::util::text_file::{read_java_text, read_text};
use crate::util::{Error, Result};

const LARGEST_SETTINGS: u64 = 1 << 20;

fn read_json(path: &Path) -> Result<Value> {
    let text = read_text(path, LARGEST_SETTINGS)?;
    serde_json::from_str(&text)
        .map(|Tree(tree)| tree)
        .map_err(|cause| syntax_error(path, "JSON", &cause.to_string(), &text))
}

/// A settings file of any kind.
#[derive(Default)]
pub(crate) struct Given {
    pub table: Map<String, Value>,
    /// Only from a KCL properties file.
    pub application: Option<Application>,
}

/// `is_for_client` says that a program takes the place of a properties file's executable.
pub(crate) fn read(path: &Path, is_for_client: bool) -> Result<Given> {
    let refuse = |problem: &str| Error::setting(&path.display().to_string(), problem);
    let extension = path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
    let mut application = None;
    let mut tree = match extension.as_deref() {
        Some("json") => read_json(path)?,
        Some("toml") => read_toml(path)?,
        Some("properties") => {
            let (tree, described) = properties::read(path, &read_java_text(path, LARGEST_SETTINGS)?, is_for_client)?;
            application = Some(described);
            tree
        }
        _ => return Err(refuse("--config takes a file whose name ends in .toml or .json, or KCL's .properties")),
    };
    drop_nulls(&mut tree);
    match tree {
        Value::Object(table) => Ok(Given { table, application }),
        _ => Err(refuse("must hold one JSON object")),
    }
}

fn read_toml(path: &Path) -> Result<Value> {
    let text = read_text(path, LARGEST_SETTINGS)?;
    let table = FileFormat::Toml.parse(None, &text).map_err(|cause| {
        let cause = cause.downcast_ref().map_or_else(|| cause.to_string(), |cause| without_excerpt(cause, &text));
        syntax_error(path, "TOML", &cause, &text)
    })?;
    config::Value::new(None, table)
        .try_deserialize()
        .map_err(|cause| Error::setting(&path.display().to_string(), cause))
}

/// In settings, null means "not given".
fn drop_nulls(tree: &mut Value) {
    if let Value::Object(table) = tree {
        table.retain(|_, value| !value.is_null());
        for value in table.values_mut() {
            drop_nulls(value);
        }
    }
}

/// Adds the likely cause where a parser's position alone would not show it.
pub(crate) fn syntax_error(path: &Path, format: &str, cause: &str, text: &str) -> Error {
    let has_line = |start: &str| text.lines().any(|line| line.trim_start().starts_with(start));
    let hints = [
        (text.trim().is_empty(), "; the file is empty"),
        (has_line("```"), "; remove the Markdown fence"),
        (format == "JSON" && (has_line("//") || has_line("#") || has_line("/*")), "; JSON has no comments"),
        (text.contains('\u{a0}'), "; the file has a no-break space"),
        (text.contains(['“', '”']), "; the file has curly quotes"),
    ];
    let hint = hints.into_iter().find(|(applies, _)| *applies).map_or("", |(_, hint)| hint);
    Error::setting(&path.display().to_string(), format_args!("is not valid {format}: {cause}{hint}"))
}

/// The parser's own message quotes the line at fault, which may hold a token.
fn without_excerpt(error: &toml::de::Error, text: &str) -> String {
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return error.message().into() };
    let line = before.split('\n').count();
    let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
    format!("at line {line}, column {column}: {}", error.message())
}

/// JSON in which a key that is given twice is an error, not a silent choice.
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
        Ok(map.into())
    }
}
