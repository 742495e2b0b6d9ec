//! What a handler's answer means for its batch.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserialize;

use crate::sink::Failure;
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
    /// Python leaves it empty for an error that came before any event.
    request_id: Option<String>,
    #[serde(default, alias = "trace")]
    stack_trace: serde_json::Value,
}

/// The errors of Lambda's own that can only come from running an event.
const ERRORS_OF_AN_EVENT: [&str; 4] =
    ["Runtime.MarshalError", "Runtime.UnmarshalError", "Runtime.OutOfMemory", "Runtime.UnhandledPromiseRejection"];
/// What the types of errors in loading a function begin with. `Init<…>` is Ruby's.
const LOAD_ERROR_TYPES: [&str; 7] = [
    "Runtime.",
    "Extension.",
    "Init<",
    "java.lang.ClassNotFoundException",
    "java.lang.NoClassDefFoundError",
    "java.lang.ExceptionInInitializerError",
    "LambdaValidationException",
];
/// Frames that show an exception at the top level of a Node.js module.
const LOADING_FRAMES: [&str; 2] = ["at Module._compile", "at ModuleJob.run"];

impl Thrown {
    /// Lambda reports a failed start like any error of the handler, so only the words tell them apart.
    fn may_be_from_loading(&self) -> bool {
        let has_type = LOAD_ERROR_TYPES.iter().any(|start| self.error_type.starts_with(start))
            && !ERRORS_OF_AN_EVENT.contains(&self.error_type.as_str());
        let trace = self.stack_trace.to_string();
        has_type
            || self.request_id.as_deref() == Some("")
            || self.error_message.contains("Init phase")
            || LOADING_FRAMES.iter().any(|frame| trace.contains(frame))
    }
}

/// The start of an error's body, for people.
pub(super) fn describe_error(body: &[u8]) -> String {
    let thrown = serde_json::from_slice(body)
        .map(|Thrown { error_type, error_message, .. }| format!("{error_type}: {error_message}"));
    excerpt(thrown.as_ref().map_or(body, |words| words.trim_start_matches(": ").as_bytes()), std::iter::empty())
}

pub(super) fn function_error(body: &[u8]) -> Failure {
    let words = format!("a function error ({})", describe_error(body));
    match serde_json::from_slice::<Thrown>(body) {
        Ok(thrown) if thrown.may_be_from_loading() => Failure::ambiguous(words),
        _ => Failure::retry(words),
    }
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
    fn an_error_in_loading_the_function_is_not_simply_the_records_fault() {
        use crate::dmux::FailureKind::Ambiguous;
        use crate::dmux::FailureKind::Retry;

        for (fields, expected) in [
            (r#""errorType": "Runtime.ImportModuleError""#, Ambiguous),
            (r#""errorType": "Runtime.ExitError""#, Ambiguous),
            (r#""errorType": "Init<LoadError>""#, Ambiguous),
            (r#""errorType": "KeyError", "requestId": """#, Ambiguous),
            (r#""errorType": "Error", "trace": ["Error: no", "    at Module._compile (node:x)"]"#, Ambiguous),
            (r#""errorType": "KeyError", "requestId": "7", "stackTrace": []"#, Retry),
            (r#""errorType": "Runtime.MarshalError""#, Retry),
        ] {
            let body = format!(r#"{{"errorMessage": "no", {fields}}}"#);
            assert_eq!(function_error(body.as_bytes()).kind, expected, "{fields}");
        }
    }

    #[test]
    fn a_reply_passes_all_fails_from_its_lowest_record_or_fails_all() {
        let kind = |reply: &str| {
            let batch = BTreeMap::from([("7", 0..1), ("8", 1..3), ("9", 3..4)]);
            judge(reply.as_bytes(), |sequence| batch.get(sequence).cloned()).map_err(|failure| failure.suspects)
        };
        let naming = |items: &str| kind(&format!(r#"{{"batchItemFailures": {items}}}"#));
        for reply in ["", "null", "{}", "[]", "\"\"", "\"3 done\"", "done", r#"{"statusCode": 500}"#] {
            assert_eq!(kind(reply), Ok(()), "{reply}");
        }
        assert_eq!([naming("null"), naming("[]")], [Ok(()), Ok(())]);
        assert_eq!(naming(r#"[{"itemIdentifier": "9"}, {"itemIdentifier": "8"}]"#), Err(Some(1..3)));
        assert_eq!(kind(r#""{\"batchItemFailures\": [{\"itemIdentifier\": \"9\"}]}""#), Err(Some(3..4)));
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
