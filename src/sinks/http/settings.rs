use std::time::Duration;

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, Method};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::endpoint::{Endpoint, secret};
use crate::model::lenient::{self, Scalar, choice};
use crate::model::{Error, Result, backoff, duration};

choice! {
    pub(crate) enum SinkFormat {
        #[default]
        Dmux = "dmux",
        Json = "json",
    }
}

/// Not `Debug`, since endpoints and headers hold secrets.
#[derive(Deserialize)]
#[serde(default)]
pub(crate) struct HttpSettings {
    endpoint: Option<String>,
    events_endpoint: Option<String>,
    method: String,
    #[serde(deserialize_with = "duration::deserialize")]
    pub timeout: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    retry_interval: Duration,
    retry_backoff: RetryBackoff,
    /// Read by hand, since serde's errors would quote a misplaced secret.
    headers: serde_json::Value,
    #[serde(rename = "nonRetriableHttpStatusCodes", deserialize_with = "lenient::status_codes")]
    pub non_retriable: Vec<u16>,
    pub format: SinkFormat,
}

impl Default for HttpSettings {
    fn default() -> Self {
        Self {
            endpoint: None,
            events_endpoint: None,
            method: "POST".into(),
            timeout: Duration::from_secs(10),
            retry_interval: backoff::FIRST,
            retry_backoff: RetryBackoff::default(),
            headers: serde_json::Value::Array(Vec::new()),
            non_retriable: Vec::new(),
            format: SinkFormat::default(),
        }
    }
}

/// go-dmux's object. Waits always double and are jittered, so only its bounds are used.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RetryBackoff {
    #[serde(deserialize_with = "lenient::flag")]
    enabled: bool,
    #[serde(deserialize_with = "duration::deserialize")]
    initial_interval: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    max_interval: Duration,
    #[serde(rename = "multiplier")]
    _multiplier: IgnoredAny,
    #[serde(rename = "randomization_factor")]
    _randomization_factor: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    value: Scalar,
}

#[derive(Clone, Copy)]
pub(crate) struct RetryWaits {
    pub first: Duration,
    pub longest: Duration,
}

impl HttpSettings {
    pub fn checked(self) -> Result<Self> {
        duration::require_period("sink.timeout", self.timeout)?;
        self.events_endpoint()?;
        self.endpoint()?;
        self.method()?;
        self.headers()?;
        Ok(self)
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let text =
            self.endpoint.as_ref().ok_or_else(|| Error::setting("sink.endpoint", "is needed for an HTTP sink"))?;
        Endpoint::parse("sink.endpoint", text)
    }

    pub fn events_endpoint(&self) -> Result<Option<Endpoint>> {
        self.events_endpoint.as_ref().map(|text| Endpoint::parse("sink.events_endpoint", text)).transpose()
    }

    pub fn method(&self) -> Result<Method> {
        match self.method.trim().to_ascii_uppercase().as_str() {
            "" => Ok(Method::POST),
            name => {
                name.parse().map_err(|_| Error::setting("sink.method", format_args!("{name:?} is not an HTTP method")))
            }
        }
    }

    pub fn retry_waits(&self) -> RetryWaits {
        let given = |wait: Duration| Some(wait).filter(|wait| self.retry_backoff.enabled && !wait.is_zero());
        RetryWaits {
            first: given(self.retry_backoff.initial_interval)
                .unwrap_or(self.retry_interval)
                .max(Duration::from_millis(1)),
            longest: given(self.retry_backoff.max_interval).unwrap_or(backoff::LONGEST),
        }
    }

    pub fn headers(&self) -> Result<HeaderMap> {
        let refuse = |problem: &str| Error::setting("sink.headers", problem);
        let given = match &self.headers {
            serde_json::Value::String(json) => serde_json::from_str::<Vec<Header>>(json),
            list => Vec::deserialize(list),
        };
        let mut headers = HeaderMap::new();
        for Header { name, value } in
            given.map_err(|_| refuse("must be a list such as [{name = \"X-Team\", value = \"billing\"}]"))?
        {
            let name: HeaderName =
                name.trim().parse().map_err(|_| refuse("a name may hold only letters, digits and -"))?;
            if name == CONTENT_LENGTH || name == TRANSFER_ENCODING {
                return Err(refuse(&format!("{name} is set for each request, and cannot be given")));
            }
            let value = secret(value.to_string().trim())
                .ok_or_else(|| refuse(&format!("the value of {name} holds a control character")))?;
            headers.append(name, value);
        }
        Ok(headers)
    }
}
