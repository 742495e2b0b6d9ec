//! The names of settings in files and variables. A name that is not known is refused, with the likeliest one.

use std::collections::BTreeMap;

use heck::ToSnakeCase;
use serde_json::{Map, Value};

use crate::util::schema::Keys;
use crate::util::text::printable;
use crate::util::{Error, Result};

const PREFIX: &str = "SHARDMUX_";
/// The one flag that has a variable of its own.
const LOG_FORMAT: &str = "SHARDMUX_LOG_FORMAT";
/// A JSON object of settings. It lets a program that starts shardmux pass them without a file or a command line.
const OVERRIDES: &str = "SHARDMUX_OVERRIDES";
/// Names that users guess from a flag, each with the key that the flag sets.
const GUESSES: [(&str, &str); 10] = [
    ("stream", "source.streams"),
    ("from", "source.from"),
    ("until", "source.until"),
    ("decode", "source.decode"),
    ("filter", "source.filter"),
    ("consumer", "source.consumer"),
    ("sink", "sink.endpoint"),
    ("admin", "admin.listen"),
    ("parallelism", "subtask.parallelism"),
    ("workers", "dmux.size"),
];
/// Flags without a key, each with what to use in place of its variable.
const FLAGS_ALONE: [(&str, &str); 4] =
    [("config", "--config"), ("region", "AWS_REGION"), ("profile", "AWS_PROFILE"), ("endpointurl", "AWS_ENDPOINT_URL")];
/// go-dmux's names for keys that are otherwise in `snake_case`.
const GO_DMUX_KEYS: [&str; 5] =
    ["clusterName", "consumerGroupName", "nonRetriableHttpStatusCodes", "sidelineMeta", "sidelineResponseCodes"];
const LEAST_SIMILARITY: f64 = 0.6;

/// Gives go-dmux's `camelCase` keys their `snake_case` names. `prefix` goes before a key in a message.
pub(crate) fn normalize(known: &Keys, prefix: &str, table: Map<String, Value>) -> Result<Map<String, Value>> {
    let mut normalized = Map::new();
    for (name, value) in table {
        let key = format!("{prefix}{}", printable(&name));
        let snake_case_name = if GO_DMUX_KEYS.contains(&&*name) { name.to_snake_case() } else { name.clone() };
        let Some(keys) = known.get(&snake_case_name) else { return Err(unknown_key(known, &key, &name)) };
        let value = match value {
            plain if keys.is_plain_value() => plain,
            Value::Object(inner) => normalize(keys, &format!("{key}."), inner)?.into(),
            _ => return Err(Error::setting(&key, "must be a table of settings")),
        };
        if normalized.insert(snake_case_name, value).is_some() {
            return Err(Error::setting(&key, "is given twice, in snake_case and in camelCase; keep one"));
        }
    }
    Ok(normalized)
}

fn unknown_key(known: &Keys, key: &str, name: &str) -> Error {
    let known: Vec<_> = known.names().collect();
    let hint = most_similar(name, known.iter().copied()).map(|meant| format!("; did you mean `{meant}`?"));
    let problem = format!("unknown key `{}`, expected one of `{}`", printable(name), known.join("`, `"));
    Error::setting(key, format_args!("{problem}{}", hint.unwrap_or_default()))
}

fn letters_of(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

fn most_similar<'a>(given: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given = letters_of(given);
    let similarity = |candidate: &str| {
        let last_part = candidate.rsplit('.').next().unwrap_or(candidate);
        let to = |name: &str| strsim::normalized_damerau_levenshtein(&given, &letters_of(name));
        to(candidate).max(0.9 * to(last_part))
    };
    let best = candidates.max_by(|left, right| similarity(left).total_cmp(&similarity(right)));
    best.filter(|best| similarity(best) >= LEAST_SIMILARITY)
}

fn variable_of(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "__").to_uppercase())
}

/// Kubernetes sets these in every pod for each service whose name begins with `shardmux`.
fn is_of_a_kubernetes_service(name: &str) -> bool {
    name.ends_with("_PORT")
        || name.ends_with("_SERVICE_HOST")
        || name.contains("_PORT_")
        || name.contains("_SERVICE_PORT")
}

/// The settings that the process's variables give, by key.
pub(crate) fn from_variables(known: &Keys) -> Result<BTreeMap<String, Value>> {
    let mut keys = BTreeMap::new();
    for key in known.leaves() {
        if let Some(alias) = GO_DMUX_KEYS.iter().find(|alias| key.ends_with(&alias.to_snake_case())) {
            keys.insert(variable_of(&key.replace(&alias.to_snake_case(), alias)), key.clone());
        }
        keys.insert(variable_of(&key), key);
    }
    let mut given = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if !name.starts_with(PREFIX)
            || value.is_empty()
            || [LOG_FORMAT, OVERRIDES].contains(&&*name)
            || is_of_a_kubernetes_service(&name)
        {
            continue;
        }
        let Some(key) = keys.get(&*name) else { return Err(unknown_variable(&name, keys.values())) };
        let text = value.into_string().map_err(|_| Error::setting(key, format_args!("{name} is not UTF-8 text")))?;
        if given.insert(key.clone(), text.into()).is_some() {
            return Err(Error::setting(key, format_args!("is given by {name} and by another variable; keep one")));
        }
    }
    Ok(given)
}

pub(super) fn overrides(known: &Keys) -> Result<Map<String, Value>> {
    let Some(text) = std::env::var_os(OVERRIDES).filter(|text| !text.is_empty()) else { return Ok(Map::new()) };
    let table = serde_json::from_slice(text.as_encoded_bytes());
    normalize(known, "", table.map_err(|_| Error::setting(OVERRIDES, "must be a JSON object of settings"))?)
}

/// The value is never shown, since it may be a secret.
fn unknown_variable<'a>(name: &str, keys: impl Iterator<Item = &'a String>) -> Error {
    let given = letters_of(&name[PREFIX.len()..]);
    let look_up = |table: &[(&str, &'static str)]| table.iter().find(|entry| entry.0 == given).map(|entry| entry.1);
    let advice =
        match (look_up(&FLAGS_ALONE), look_up(&GUESSES).or_else(|| most_similar(&given, keys.map(String::as_str)))) {
            (Some(other), _) => format!("use {other}"),
            (None, Some(key)) => format!("did you mean {}, which sets {key}?", variable_of(key)),
            (None, None) => "unset it, or give it a name that does not begin with SHARDMUX_".into(),
        };
    Error::setting(&printable(name), format_args!("this variable names no setting; {advice}"))
}
