//! Names in SQL. Each is quoted wherever it is used.

use std::fmt;

/// PostgreSQL cuts a longer name without a word.
pub(super) const LONGEST_NAME: usize = 63;

pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// `name` or `schema.name`. It is shown as SQL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TableName(Vec<String>);

impl TableName {
    /// Reads `text` as SQL would: in lower case, unless it stands in double quotes.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Err("is needed for PostgreSQL; pass --table".into());
        }
        let wrong = || format!("{text:?} is not a table's name, such as orders, sales.orders or \"Order Lines\"");
        let (first, rest) = identifier(text).ok_or_else(wrong)?;
        let parts = match rest.strip_prefix('.').and_then(identifier) {
            Some((second, "")) => vec![first, second],
            None if rest.is_empty() => vec![first],
            _ => return Err(wrong()),
        };
        if parts.iter().any(|part| part.is_empty() || part.len() > LONGEST_NAME || part.contains(char::is_control)) {
            return Err(wrong());
        }
        Ok(Self(parts))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|part| quote(part)).collect::<Vec<_>>().join("."))
    }
}

/// The name at the start of `text`, and what follows it. A stream's name may have hyphens, so they need no quotes here.
fn identifier(text: &str) -> Option<(String, &str)> {
    let text = text.trim_start();
    let Some(mut rest) = text.strip_prefix('"') else {
        let is_plain = |character: char| character.is_alphanumeric() || "_$-".contains(character);
        let (name, rest) = text.split_at(text.find(|character| !is_plain(character)).unwrap_or(text.len()));
        return Some((name.to_ascii_lowercase(), rest.trim_start()));
    };
    let mut name = String::new();
    loop {
        let (part, after) = rest.split_once('"')?;
        name += part;
        let Some(after_doubled_quote) = after.strip_prefix('"') else { return Some((name, after.trim_start())) };
        name.push('"');
        rest = after_doubled_quote;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_as_sql_reads_it_and_nothing_else_passes() {
        let shown = |text| TableName::parse(text).map(|name| name.to_string());
        assert_eq!(shown(r#" Sales . "Order ""A"".B" "#).unwrap(), r#""sales"."Order ""A"".B""#);
        for text in ["", "a.b.c", "a.", "a; DROP TABLE b", "\"a", "\"\"", "a b", &"x".repeat(64)] {
            assert!(shown(text).is_err(), "{text}");
        }
    }
}
