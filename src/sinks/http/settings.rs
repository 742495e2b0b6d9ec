use std::path::PathBuf;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, Method};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::endpoint::{Endpoint, secret};
use crate::util::lenient::{Scalar, choice};
use crate::util::{backoff, duration, lenient};
use crate::{Error, Result};

choice! {
    pub(crate) enum SinkFormat {
        #[default]
        Dmux = "dmux",
        Json = "json",
    }
}

/// Not `Debug`, since endpoints and headers hold secrets.
#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct HttpSettings {
    endpoint: Option<String>,
    events_endpoint: Option<String>,
    method: String,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    pub timeout: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    retry_interval: Duration,
    retry_backoff: RetryBackoff,
    /// A list of tables with a `name` and a `value`.
    // Read by hand, since serde's errors would quote a misplaced secret.
    headers: serde_json::Value,
    #[serde(rename = "non_retriable_http_status_codes", alias = "nonRetriableHttpStatusCodes")]
    #[serde(deserialize_with = "lenient::status_codes")]
    #[schemars(with = "Vec<u16>")]
    pub non_retriable: Vec<u16>,
    pub format: SinkFormat,
    pub token_file: Option<PathBuf>,
    pub sigv4: Option<String>,
    pub tls: TlsSettings,
    proxy: Option<String>,
}

/// PEM files.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct TlsSettings {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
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
            token_file: None,
            sigv4: None,
            tls: TlsSettings::default(),
            proxy: None,
        }
    }
}

/// go-dmux's object. Waits always double and are jittered, so only its bounds are used.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct RetryBackoff {
    #[serde(deserialize_with = "lenient::flag")]
    #[schemars(with = "bool")]
    enabled: bool,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    initial_interval: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    #[schemars(with = "Scalar")]
    max_interval: Duration,
    #[serde(rename = "multiplier")]
    #[schemars(with = "f64")]
    _multiplier: IgnoredAny,
    #[serde(rename = "randomization_factor")]
    #[schemars(with = "f64")]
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
    pub fn check_values(&self) -> Result<()> {
        duration::require_period("sink.timeout", self.timeout)?;
        self.events_endpoint()?;
        self.endpoint()?;
        self.method()?;
        self.headers()?;
        self.proxy()?;
        self.check_authorization()?;
        self.check_encryption()
    }

    /// Whoever sets `sink.tls` believes that records and tokens are encrypted.
    fn check_encryption(&self) -> Result<()> {
        let TlsSettings { ca, cert, key } = &self.tls;
        let plain = match self.events_endpoint()? {
            _ if !self.endpoint()?.is_https() => "sink.endpoint",
            Some(events) if !events.is_https() => "sink.events_endpoint",
            _ => return Ok(()),
        };
        if ca.is_none() && cert.is_none() && key.is_none() {
            return Ok(());
        }
        let problem = format!("is set, but {plain} begins with http://, so nothing would be encrypted");
        Err(Error::setting("sink.tls", format_args!("{problem}; write https://, or remove sink.tls")))
    }

    fn check_authorization(&self) -> Result<()> {
        let is_service = |name: &String| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        };
        if !self.sigv4.iter().all(is_service) {
            return Err(Error::setting(
                "sink.sigv4",
                "must be a service's signing name, such as \"execute-api\" or \"lambda\"",
            ));
        }
        let sources = [
            ("sink.token_file", self.token_file.is_some()),
            ("sink.sigv4", self.sigv4.is_some()),
            ("sink.headers", self.headers()?.contains_key(AUTHORIZATION)),
            ("the user in sink.endpoint", self.endpoint()?.credentials.is_some()),
        ];
        let given: Vec<_> = sources.into_iter().filter(|(_, is_given)| *is_given).map(|(name, _)| name).collect();
        match given[..] {
            // A header has always won over the endpoint's user.
            [first, second, ..] if first != "sink.headers" => {
                Err(Error::setting(first, format_args!("sets Authorization, and so does {second}; keep one")))
            }
            _ => Ok(()),
        }
    }

    pub fn proxy(&self) -> Result<Option<Endpoint>> {
        match self.proxy.as_ref().map(|text| Endpoint::parse("sink.proxy", text)).transpose()? {
            Some(proxy) if proxy.is_https() => {
                Err(Error::setting("sink.proxy", "must begin with http://, also for an HTTPS endpoint"))
            }
            proxy => Ok(proxy),
        }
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
