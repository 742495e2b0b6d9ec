//! The shapes in which positions are saved. No tree of the file is built, so a wrong one takes little more than its size.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::leases::{Item, Leases};
use super::list::{List, MOST_ENTRIES};
use super::places::Places;
use super::shown::Shown;
use crate::job::settings::syntax_error;
use crate::source::Listing;
use crate::source::aws::StreamName;
use crate::util::text_file::read_text;
use crate::util::{Error, Result};

const LARGEST_FILE: u64 = 64 << 20;
const EXPORT_ADVICE: &str = "save the table with `aws dynamodb scan --table-name APPLICATION --output json`";
const UNKNOWN_SHAPE: &str =
    "has neither the \"shards\" of `state show --json` nor the \"Items\" of `aws dynamodb scan`";

pub(crate) enum Export {
    Shown(Shown),
    Leases(Leases),
}

/// The keys by which one top-level object is known.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Shape<'a> {
    #[serde(rename = "shards")]
    shards: Option<IgnoredAny>,
    /// A page of a scan.
    #[serde(borrow)]
    items: Option<&'a RawValue>,
    /// A line of an export to S3.
    #[serde(borrow)]
    item: Option<Item<'a>>,
    /// An item by itself.
    #[serde(rename = "leaseKey")]
    lease_key: Option<IgnoredAny>,
    last_evaluated_key: Option<IgnoredAny>,
    next_token: Option<IgnoredAny>,
}

impl Export {
    /// Leases of streams that `configured` lacks are left out, unless it is empty.
    pub fn read(path: &Path, configured: &[StreamName]) -> Result<Self> {
        let refuse = |problem: String| Error::setting(&path.display().to_string(), problem);
        let text = read_text(path, LARGEST_FILE)?;
        if text.lines().next().is_some_and(|header| header.contains("leaseKey") && !header.contains(['{', '['])) {
            return Err(refuse(format!(
                "is CSV, where a spreadsheet may have rounded the checkpoints; {EXPORT_ADVICE}"
            )));
        }
        let mut values = Vec::new();
        for value in serde_json::Deserializer::from_str(&text).into_iter::<&RawValue>().take(MOST_ENTRIES + 1) {
            values.push(value.map_err(|cause| {
                syntax_error(path, "JSON", &format!("{cause}; for leases, {EXPORT_ADVICE}"), &text)
            })?);
        }
        let export = Self::from_values(&values, configured).map_err(refuse)?;
        let is_name = |stream: &String| StreamName::parse(stream).is_ok_and(|parsed| parsed.name == *stream);
        let is_known = |stream: &String| is_name(stream) || configured.iter().any(|named| named.name == *stream);
        match export.streams().into_iter().find(|stream| !is_known(stream)) {
            Some(stranger) => Err(refuse(format!("{stranger:.200?} is not a stream's name"))),
            None => Ok(export),
        }
    }

    fn from_values(values: &[&RawValue], configured: &[StreamName]) -> Result<Self, String> {
        let mut items = Vec::new();
        let mut has_next_page = false;
        for value in values {
            if value.get().starts_with('[') {
                items.extend(
                    parse::<List<Item<'_>>>(value).ok().filter(|list| !list.0.is_empty()).ok_or(UNKNOWN_SHAPE)?.0,
                );
            } else {
                let shape: Shape<'_> = parse(value).map_err(|cause| format!("{UNKNOWN_SHAPE} ({cause})"))?;
                has_next_page = shape.last_evaluated_key.is_some() || shape.next_token.is_some();
                match shape {
                    Shape { items: Some(page), .. } => items.extend(parse::<List<Item<'_>>>(page)?.0),
                    Shape { item: Some(item), .. } => items.push(item),
                    Shape { lease_key: Some(_), .. } => items.push(parse(value)?),
                    Shape { shards: Some(_), .. } if values.len() == 1 => return parse(value).map(Self::Shown),
                    _ => return Err(UNKNOWN_SHAPE.into()),
                }
            }
            if items.len() > MOST_ENTRIES {
                return Err(format!("has more than {MOST_ENTRIES} entries"));
            }
        }
        match (values.is_empty(), has_next_page) {
            (true, _) => Err("holds no position; the file is empty".into()),
            (_, true) => {
                Err("is only one page of the scan (it has a LastEvaluatedKey or NextToken); scan the whole table"
                    .into())
            }
            _ => Leases::read(&items, configured).map(Self::Leases),
        }
    }

    pub fn streams(&self) -> Vec<String> {
        let names: BTreeSet<_> = match self {
            Self::Shown(shown) => shown.streams().collect(),
            Self::Leases(leases) => leases.streams().collect(),
        };
        names.into_iter().map(Into::into).collect()
    }

    pub fn places(&self, stream: &str, listing: &Listing) -> Result<Places, String> {
        match self {
            Self::Shown(shown) => shown.places(stream),
            Self::Leases(leases) => leases.places(stream, listing.created),
        }
    }
}

fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Result<T, String> {
    let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(value.get()));
    // The cause may quote a value of any length.
    parsed.map_err(|cause| format!("{:.300}", cause.to_string()))
}
