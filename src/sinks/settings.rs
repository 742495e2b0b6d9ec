use std::path::PathBuf;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::model::lenient::{self, Scalar, choice};
use crate::model::{Error, Result, backoff, duration};

choice! {
    pub(crate) enum SinkType {
        #[default]
        Stdout = "stdout",
        Null = "null",
        File = "file",
        Http = "http",
    }
}

choice! {
    pub(crate) enum SinkFormat {
        #[default]
        Dmux = "dmux",
        Json = "json",
    }
}

/// Not `Debug`, since endpoints and headers hold secrets.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SinkSettings {
    #[serde(rename = "type")]
    given_type: Option<SinkType>,
    pub path: Option<PathBuf>,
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

impl Default for SinkSettings {
    fn default() -> Self {
        Self {
            given_type: None,
            path: None,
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
#[serde(default, deny_unknown_fields)]
struct RetryBackoff {
    enabled: bool,
    #[serde(deserialize_with = "duration::deserialize")]
    initial_interval: Duration,
    #[serde(deserialize_with = "duration::deserialize")]
    max_interval: Duration,
    #[serde(rename = "multiplier")]
    _multiplier: f64,
    #[serde(rename = "randomization_factor")]
    _randomization_factor: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    value: Scalar,
}

impl SinkSettings {
    pub fn sink_type(&self) -> SinkType {
        match (self.given_type, &self.endpoint, &self.path) {
            (Some(given), ..) => given,
            (None, Some(_), _) => SinkType::Http,
            (None, None, Some(_)) => SinkType::File,
            (None, None, None) => SinkType::Stdout,
        }
    }

    pub fn is_given(&self) -> bool {
        self.given_type.is_some() || self.sink_type() != SinkType::Stdout
    }

    pub fn check(&self) -> Result<()> {
        self.events_endpoint()?;
        match self.sink_type() {
            SinkType::File if self.path.as_ref().is_none_or(|path| path.as_os_str().is_empty()) => {
                Err(Error::setting("sink.path", "is needed for a file sink"))
            }
            SinkType::Http => {
                duration::require_period("sink.timeout", self.timeout)?;
                self.endpoint().and(self.method()).and(self.headers()).map(drop)
            }
            _ => Ok(()),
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

    /// The first wait and the longest.
    pub fn retry_waits(&self) -> (Duration, Duration) {
        let given = |wait: Duration| Some(wait).filter(|wait| self.retry_backoff.enabled && !wait.is_zero());
        let first =
            given(self.retry_backoff.initial_interval).unwrap_or(self.retry_interval).max(Duration::from_millis(1));
        (first, given(self.retry_backoff.max_interval).unwrap_or(backoff::LONGEST))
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

fn secret(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub(crate) struct Endpoint {
    /// Scheme, host and port: the only part that may be shown.
    pub origin: String,
    pub host: String,
    pub port: u16,
    pub(super) path: String,
    pub(super) query: Option<String>,
    /// From a user and password in the URL.
    pub(super) credentials: Option<(HeaderName, HeaderValue)>,
}

impl Endpoint {
    pub fn parse(key: &str, text: &str) -> Result<Self> {
        Self::recognize(text.trim())
            .ok_or_else(|| Error::setting(key, "must be a URL such as http://127.0.0.1:8080/in"))
    }

    fn recognize(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
        let authority = uri.authority()?;
        let (user, address) = authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
        let basic =
            format!("Basic {}", base64_simd::STANDARD.encode_to_string(percent_decode_str(user).collect::<Vec<_>>()));
        let usual_port = (address == authority.host()).then_some(if scheme == "https" { 443 } else { 80 });
        Some(Self {
            origin: format!("{scheme}://{address}"),
            host: Some(authority.host().trim_matches(['[', ']'])).filter(|host| !host.is_empty())?.into(),
            port: authority.port_u16().or(usual_port)?,
            path: uri.path().into(),
            query: uri.query().filter(|query| !query.is_empty()).map(Into::into),
            credentials: secret(&basic).filter(|_| !user.is_empty()).map(|value| (AUTHORIZATION, value)),
        })
    }
}
