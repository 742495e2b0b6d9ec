//! Reads settings whose values come typed from a file, or as text from a variable.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, Error as _, SeqAccess, Visitor};

use super::error::Error;

/// Reads a table of settings. An error names the key at fault, after `prefix`.
pub fn read_table<T: de::DeserializeOwned>(prefix: &str, table: &serde_json::Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(table)
        .map_err(|error| Error::setting(&format!("{prefix}{}", error.path()), error.inner()))
}

/// A value that may be written as a number or as text.
#[derive(Debug, JsonSchema)]
#[schemars(untagged, description = "")]
pub enum Scalar {
    /// A whole number from 0 up.
    Whole(u64),
    /// Anything else.
    Text(String),
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Ok(Self::Text(text)),
            other => {
                let integral = |number: &f64| number.fract() == 0.0 && *number >= 0.0;
                let whole = other.as_u64().or_else(|| other.as_f64().filter(integral).map(|number| number as u64));
                Ok(whole.map_or_else(|| Self::Text(other.to_string()), Self::Whole))
            }
        }
    }
}

impl Scalar {
    pub(crate) fn whole<N: TryFrom<u64>>(&self) -> Result<N, String> {
        let text = self.to_string();
        let number: u64 = text.trim().parse().map_err(|_| format!("{text:?} is not a whole number from 0 up"))?;
        N::try_from(number).map_err(|_| format!("{number} is too large"))
    }
}

/// A whole number from 0 up, with or without quotes.
pub fn whole<'de, D: Deserializer<'de>, N: TryFrom<u64>>(deserializer: D) -> Result<N, D::Error> {
    Scalar::deserialize(deserializer)?.whole().map_err(D::Error::custom)
}

pub(crate) fn some_whole<'de, D: Deserializer<'de>, N: TryFrom<u64>>(deserializer: D) -> Result<Option<N>, D::Error> {
    whole(deserializer).map(Some)
}

/// Text that may have been written as a bare number.
pub fn some_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Some(Scalar::deserialize(deserializer)?.to_string()))
}

/// A number for each second. As elsewhere in go-dmux's settings, 0 means the default.
pub(crate) fn rate_or_off<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    let text = Scalar::deserialize(deserializer)?.to_string();
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    let rate: f64 = text
        .trim()
        .parse()
        .map_err(|_| D::Error::custom(format_args!("{text:?} is neither a number of records a second nor \"off\"")))?;
    Ok(Some(rate).filter(|rate| *rate != 0.0))
}

/// `true` or `false`, with or without quotes.
pub fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    one_of(deserializer, &[("true", true), ("false", false)])
}

/// A size such as `256MiB`, or a number of bytes.
pub fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let text = Scalar::deserialize(deserializer)?.to_string();
    let size = text.trim().parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
    size.ok_or_else(|| D::Error::custom(format_args!("{text:?} is not a size; write \"256MiB\" or a number of bytes")))
}

/// A list, or one text with its elements between commas or as a JSON array.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    struct List;

    impl<'de> Visitor<'de> for List {
        type Value = Vec<Scalar>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<Self::Value, A::Error> {
            Deserialize::deserialize(SeqAccessDeserializer::new(elements))
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            if text.trim_start().starts_with('[') {
                return serde_json::from_str(text).map_err(E::custom);
            }
            Ok(text.split_terminator(',').map(|element| Scalar::Text(element.into())).collect())
        }

        fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
            Ok(Vec::new())
        }
    }

    Ok(deserializer.deserialize_any(List)?.iter().map(|element| element.to_string().trim().to_owned()).collect())
}

/// As [`list`], of words that each name a choice.
pub(crate) fn choices<'de, D: Deserializer<'de>, T: de::DeserializeOwned>(deserializer: D) -> Result<Vec<T>, D::Error> {
    list(deserializer)?.into_iter().map(|word| serde_json::from_value(word.into()).map_err(D::Error::custom)).collect()
}

/// One JSON document or a list of them, each as text or as a table. Gives their texts.
pub fn documents<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let given = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) if text.trim_start().starts_with('[') => {
            serde_json::from_str(&text).map_err(D::Error::custom)?
        }
        serde_json::Value::Array(list) => list,
        one => vec![one],
    };
    Ok(given.iter().map(|one| one.as_str().map_or_else(|| one.to_string(), Into::into)).collect())
}

/// As [`list`], of HTTP status codes.
pub fn status_codes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u16>, D::Error> {
    let code = |text: &String| {
        let code = text.parse().ok().filter(|code| (100..1000).contains(code));
        code.ok_or_else(|| D::Error::custom(format_args!("{text:?} is not an HTTP status code")))
    };
    list(deserializer)?.iter().map(code).collect()
}

/// Declares a setting that is one of some words, in any case and with `-` or `_`.
#[doc(hidden)]
#[macro_export]
macro_rules! __choice {
    ($(#[$meta:meta])* $visibility:vis enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        $visibility enum $name { $($(#[$variant_meta])* $variant,)+ }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl $crate::schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut $crate::schemars::SchemaGenerator) -> $crate::schemars::Schema {
                $crate::schemars::json_schema!({"enum": [$($word),+]})
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                $crate::util::lenient::one_of(deserializer, &[$(($word, Self::$variant),)+])
            }
        }
    };
}
#[doc(inline)]
pub use __choice as choice;

/// One of some words, in any case and with `-` or `_`.
pub fn one_of<'de, D: Deserializer<'de>, T: Copy>(deserializer: D, choices: &[(&str, T)]) -> Result<T, D::Error> {
    let plain = |word: &str| word.trim().replace(['-', '_'], "").to_lowercase();
    let text = Scalar::deserialize(deserializer)?.to_string();
    choices.iter().find(|(word, _)| plain(word) == plain(&text)).map(|(_, choice)| *choice).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        // A URL under the wrong key may hold a password.
        let shown = if text.contains("://") { "a URL".into() } else { format!("{text:?}") };
        D::Error::custom(format_args!("{shown} is not one of {}", words.join(", ")))
    })
}
