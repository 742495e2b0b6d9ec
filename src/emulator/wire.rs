//! Requests and errors as the JSON protocol has them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) type Answer<T = Value> = Result<T, Refusal>;

#[derive(Debug)]
pub(super) struct Refusal {
    pub code: &'static str,
    pub message: String,
}

impl Refusal {
    pub fn new(code: &'static str, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new("InvalidArgumentException", message)
    }

    pub fn not_found(what: impl std::fmt::Display) -> Self {
        Self::new("ResourceNotFoundException", format!("{what} not found."))
    }

    pub fn in_use(message: impl ToString) -> Self {
        Self::new("ResourceInUseException", message)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Request(pub Value);

impl Request {
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Answer<Option<T>> {
        Option::deserialize(&self.0[name])
            .map_err(|cause| Refusal::new("SerializationException", format!("{name}: {cause}")))
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Answer<T> {
        self.optional(name)?.ok_or_else(|| Refusal::new("ValidationException", format!("{name} is required")))
    }

    pub fn bounded(&self, name: &str, most: usize) -> Answer<usize> {
        let value = Some(self.optional(name)?.unwrap_or(most)).filter(|value| (1..=most).contains(value));
        value.ok_or_else(|| Refusal::new("ValidationException", format!("{name} must be from 1 to {most}")))
    }

    pub fn stream_name(&self) -> Answer<String> {
        let arn = ["StreamARN", "StreamArn", "ConsumerARN"].iter().find_map(|name| self.0[name].as_str());
        let name = self.0["StreamName"].as_str().or_else(|| arn?.split('/').nth(1));
        name.map(Into::into).ok_or_else(|| Refusal::invalid("StreamName or StreamARN is required"))
    }
}

/// Iterators and paging tokens are opaque to clients.
pub(super) fn pack(token: &impl Serialize) -> String {
    base64_simd::STANDARD.encode_to_string(serde_json::to_vec(token).expect("a token holds only text and numbers"))
}

pub(super) fn unpack<T: DeserializeOwned>(token: &str) -> Answer<T> {
    let json = base64_simd::STANDARD.decode_to_vec(token).map_err(|_| Refusal::invalid("Invalid token"))?;
    serde_json::from_slice(&json).map_err(|_| Refusal::invalid("Invalid token"))
}

pub(super) fn seconds(millis: i64) -> f64 {
    millis as f64 / 1000.0
}
