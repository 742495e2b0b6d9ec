//! What a handler's answer means for its batch.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserialize;

use crate::dmux::Failure;
use crate::sinks::excerpt::excerpt;

/// Lambda's limit for an event and for a reply.
pub(super) const LARGEST_PAYLOAD: usize = 6 << 20;

#[derive(Deserialize)]
struct Report<'a> {
    #[serde(borrow, rename = "batchItemFailures", alias = "BatchItemFailures")]
    failures: Option<Vec<Item<'a>>>,
}

#[derive(Deserialize)]
struct Item<'a> {
    #[serde(borrow, rename = "itemIdentifier", alias = "ItemIdentifier")]
    sequence: Cow<'a, str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Thrown {
    #[serde(default)]
    error_type: String,
    error_message: String,
}

/// The start of an error's body, for people.
pub(super) fn describe_error(body: &[u8]) -> String {
    let thrown = serde_json::from_slice(body)
        .map(|Thrown { error_type, error_message }| format!("{error_type}: {error_message}"));
    excerpt(thrown.as_ref().map_or(body, |words| words.trim_start_matches(": ").as_bytes()), std::iter::empty())
}

pub(super) fn function_error(body: &[u8]) -> Failure {
    Failure::retry(format_args!("a function error ({})", describe_error(body)))
}

/// Judges what a handler returned. `places_of` gives the records of the batch with a sequence number.
///
/// A handler that reports nothing may return anything. One that tries to report, and is not understood, fails its batch.
pub(super) fn judge(returned: &[u8], places_of: impl Fn(&str) -> Option<Range<usize>>) -> Result<(), Failure> {
    if memchr::memmem::find(returned, b"atchItemFailures").is_none() {
        return Ok(());
    }
    let unclear = || {
        let shown = excerpt(returned, std::iter::empty());
        Failure::retry(format_args!("batchItemFailures that are not all sequence numbers of the batch ({shown})"))
    };
    // Some handlers encode their report themselves, and the runtime encodes that text again.
    let text = serde_json::from_slice::<String>(returned).ok();
    let Report { failures } =
        serde_json::from_slice(text.as_ref().map_or(returned, String::as_bytes)).map_err(|_| unclear())?;
    let places: Option<Vec<_>> = failures.iter().flatten().map(|item| places_of(&item.sequence)).collect();
    match places.ok_or_else(unclear)?.into_iter().min_by_key(|places| places.start) {
        None => Ok(()),
        Some(lowest) => Err(Failure::retry("a record in batchItemFailures").among(lowest)),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_reply_passes_all_fails_from_its_lowest_record_or_fails_all() {
        let verdict = |reply: &str| {
            let batch = BTreeMap::from([("7", 0..1), ("8", 1..3), ("9", 3..4)]);
            judge(reply.as_bytes(), |sequence| batch.get(sequence).cloned()).map_err(|failure| failure.suspects)
        };
        let naming = |items: &str| verdict(&format!(r#"{{"batchItemFailures": {items}}}"#));
        for reply in ["", "null", "{}", "[]", "\"\"", "\"3 done\"", "done", r#"{"statusCode": 500}"#] {
            assert_eq!(verdict(reply), Ok(()), "{reply}");
        }
        assert_eq!([naming("null"), naming("[]")], [Ok(()), Ok(())]);
        assert_eq!(naming(r#"[{"itemIdentifier": "9"}, {"itemIdentifier": "8"}]"#), Err(Some(1..3)));
        assert_eq!(verdict(r#""{\"batchItemFailures\": [{\"itemIdentifier\": \"9\"}]}""#), Err(Some(3..4)));
        for item in [
            r#"{"itemIdentifier": ""}"#,
            r#"{"itemIdentifier": null}"#,
            r#"{"id": "7"}"#,
            r#"{"itemIdentifier": 123}"#,
            "{",
        ] {
            assert_eq!(naming(&format!(r#"[{{"itemIdentifier": "9"}}, {item}]"#)), Err(None), "{item}");
        }
    }
}
