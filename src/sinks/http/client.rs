//! One request to the sink's service: authorized, sent, and judged by its status.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_smithy_types::date_time::{DateTime, Format};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, PROXY_AUTHORIZATION, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::timeout;

use super::body::Content;
use super::connection::{Connection, KeptConnection};
use super::connector::{BoxError, Connector, Proxy, shake_hands};
use super::renewal::{ConnectorSettings, RenewedConnector};
use super::token::TokenFile;
use super::{Endpoint, HttpSettings};
use crate::dmux::DmuxSettings;
use crate::sink::Failure;
use crate::sink::aws::Signer;
use crate::sinks::excerpt::excerpt;
use crate::util::{WarningLimit, chain, duration, time};
use crate::{Error, ErrorKind, Result};

/// A reply's body is read this far, so that its connection can be used again.
const LARGEST_REPLY: usize = 64 << 10;
/// Enough to find a long secret that begins within the excerpt.
const KEPT_OF_REFUSAL: usize = 16 << 10;
const REPLY_BODY_WAIT: Duration = Duration::from_millis(250);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(5);
const LONGEST_URL_SHOWN: usize = 400;
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

enum Authorization {
    /// At most a header of the settings, or the user of an endpoint.
    Fixed,
    Token(TokenFile),
    Signature(Signer),
}

pub(super) struct Client {
    connector: RenewedConnector,
    authorization: Authorization,
    /// For plain HTTP. With HTTPS it goes with the tunnel instead, and never reaches the service.
    proxy_authorization: Option<HeaderValue>,
    /// The secrets of the settings.
    secrets: Vec<Vec<u8>>,
    timeout: Duration,
    acknowledging: Vec<u16>,
    parking: Vec<u16>,
    route_warnings: WarningLimit,
}

impl Client {
    /// `aws` is needed for `sink.sigv4`.
    pub fn new(settings: &HttpSettings, dmux: &DmuxSettings, aws: Option<&SdkConfig>) -> Result<Self> {
        let endpoints: Vec<_> = settings.events_endpoint()?.into_iter().chain([settings.endpoint()?]).collect();
        let proxy = settings.proxy()?;
        let connector = RenewedConnector::open(ConnectorSettings {
            tls: settings.tls.clone(),
            is_https: endpoints.iter().any(Endpoint::is_https),
            proxy: proxy.as_ref().map(Proxy::at).transpose()?,
            // A connection that cannot be made is an outage, so it must fail before the request times out.
            connect_timeout: settings.timeout.mul_f32(0.9),
        })?;
        let authorization = match (&settings.token_file, settings.sigv4.as_ref().zip(aws)) {
            (Some(path), _) => Authorization::Token(TokenFile::open(path)?),
            (None, Some((service, aws))) => Authorization::Signature(Signer::new(service, None, aws)?),
            (None, None) => Authorization::Fixed,
        };
        let headers = settings.headers()?;
        let in_headers = headers
            .iter()
            .filter(|(name, _)| ![CONTENT_TYPE, ACCEPT].contains(name))
            .flat_map(|(_, value)| secrets_in(value).map(Into::into));
        Ok(Self {
            connector,
            authorization,
            secrets: endpoints.iter().chain(&proxy).flat_map(Endpoint::secrets).chain(in_headers).collect(),
            proxy_authorization: proxy.and_then(|proxy| proxy.credentials).map(|(_, value)| value),
            timeout: settings.timeout,
            route_warnings: WarningLimit::default(),
            acknowledging: settings.non_retriable.clone(),
            parking: dmux.sideline.as_ref().map_or_else(Vec::new, |sideline| sideline.response_codes.clone()),
        })
    }

    /// Tries all that can be tried without a request. `key` is the setting that gave `endpoint`.
    pub async fn check(&self, key: &str, endpoint: &Endpoint) -> Result<()> {
        let failed = |problem: String| Error::new(ErrorKind::Sink, problem);
        if let Authorization::Signature(signer) = &self.authorization {
            signer.find_credentials().await.map_err(|failure| failed(format!("sink.sigv4: {failure}")))?;
        }
        let connected = shake_hands(Connector::clone(&self.connector.current()), endpoint, CHECK_TIMEOUT).await;
        connected.map_err(|cause| {
            failed(format!("{key}: cannot connect to {}: {cause}{}", endpoint.origin, tls_advice(&cause)))
        })
    }

    async fn authorize(&self, request: &mut Request<Content>) -> Result<(), Failure> {
        match &self.authorization {
            // The events endpoint has a user of its own.
            _ if request.headers().contains_key(AUTHORIZATION) => {}
            Authorization::Fixed => {}
            Authorization::Token(file) => {
                request.headers_mut().insert(AUTHORIZATION, file.header());
            }
            Authorization::Signature(signer) => Box::pin(signer.sign(request, Content::signable)).await?,
        }
        if let Some(value) = &self.proxy_authorization
            && request.uri().scheme_str() == Some("http")
        {
            request.headers_mut().insert(PROXY_AUTHORIZATION, value.clone());
        }
        Ok(())
    }

    /// It is no part of the failure, which is stored, and which would then differ for each record.
    fn warn_of_route(&self, endpoint: &Endpoint, path: &str, status: u16) {
        let advice = if path == endpoint.path {
            ""
        } else {
            "; sink.format = \"dmux\" adds to the endpoint's path, so pass --format json to post JSON arrays to the endpoint itself"
        };
        let url = endpoint.shown_url(path);
        let url = &url[..url.floor_char_boundary(LONGEST_URL_SHOWN)];
        self.route_warnings.warn(format_args!("the service answers status {status} to a request for {url}{advice}"));
    }

    async fn exchange(
        &self,
        kept: &mut KeptConnection,
        request: Request<Content>,
    ) -> Result<(Connection, Response<Incoming>), BoxError> {
        let connector = self.connector.current();
        let mut connection = match kept.0.take_if(|connection| connection.is_usable(&connector)) {
            Some(connection) => connection,
            None => {
                kept.0 = None;
                // Boxed, since a handshake's future is large and every request's task would have room for it.
                Box::pin(Connection::open(connector, request.uri())).await?
            }
        };
        let reply = connection.send(request.map(Content::into_body)).await?;
        Ok((connection, reply))
    }

    /// `kept` must always be used with the same `endpoint`.
    pub async fn send(
        &self,
        endpoint: &Endpoint,
        kept: &mut KeptConnection,
        mut request: Request<Content>,
    ) -> Result<(), Failure> {
        self.authorize(&mut request).await?;
        let changing_secrets =
            [AUTHORIZATION.as_str(), "x-amz-security-token"].map(|name| request.headers().get(name).cloned());
        let uri = request.uri().clone();
        let late = |_| Failure::timeout(format_args!("no answer in {}", duration::format(self.timeout)));
        let exchanged = timeout(self.timeout, self.exchange(kept, request)).await.map_err(late)?;
        let (mut connection, reply) = exchanged.map_err(|cause| connection_failure(&cause))?;
        let (head, body) = reply.into_parts();
        let status = head.status.as_u16();
        // A status in both lists parks, since that loses nothing.
        let parks = self.parking.contains(&status);
        let is_taken = !parks && (head.status.is_success() || self.acknowledging.contains(&status));
        let body = if body.is_end_stream() {
            Vec::new()
        } else {
            connection.drive(start_of(body, if is_taken { 0 } else { KEPT_OF_REFUSAL })).await
        };
        if is_taken {
            timeout(self.timeout, connection.finish_request()).await.map_err(late)?;
        }
        kept.0 = Some(connection);
        if is_taken {
            return Ok(());
        }
        if let (Authorization::Signature(signer), 401 | 403) = (&self.authorization, status) {
            signer.invalidate_credentials();
        }
        if matches!(status, 404 | 405) {
            self.warn_of_route(endpoint, uri.path(), status);
        }
        let secrets =
            self.secrets.iter().map(Vec::as_slice).chain(changing_secrets.iter().flatten().flat_map(secrets_in));
        let words = match excerpt(&body, secrets) {
            said if said.is_empty() => format!("status {status}"),
            said => format!("status {status} ({said})"),
        };
        let failure = match status {
            _ if parks => Failure::reject(words),
            401 | 403 | 407 => Failure::ambiguous(words),
            429 | 502..=504 => Failure::outage(words),
            _ => Failure::retry(words),
        };
        Err(failure.after(retry_after(&head.headers).unwrap_or_default().min(LONGEST_RETRY_AFTER)))
    }
}

/// A credential without its scheme, or each pair and value in a list such as a cookie's.
fn secrets_in(value: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let parts = value.as_bytes().split(|byte| b";,".contains(byte));
    let last_words = parts.filter_map(|part| part.trim_ascii().rsplit(|byte| *byte == b' ').next());
    last_words.flat_map(|word| [word].into_iter().chain(word.splitn(2, |byte| *byte == b'=').nth(1)))
}

fn connection_failure(cause: &BoxError) -> Failure {
    let cause = chain(&**cause);
    Failure::outage(format_args!("a connection error ({cause}{})", tls_advice(&cause)))
}

fn tls_advice(cause: &str) -> &'static str {
    let advice = [
        ("UnknownIssuer", "; give its CA as sink.tls.ca"),
        ("CertificateRequired", "; set sink.tls.cert and sink.tls.key"),
        ("corrupt message", "; does it speak plain HTTP?"),
    ];
    advice.into_iter().find(|(sign, _)| cause.contains(sign)).map_or("", |(_, advice)| advice)
}

/// Reads a body for a short while, and gives its first `kept` bytes.
async fn start_of(mut body: Incoming, kept: usize) -> Vec<u8> {
    let mut start = Vec::new();
    let read = async {
        let mut length = 0;
        while length <= LARGEST_REPLY
            && let Some(Ok(frame)) = body.frame().await
        {
            let data = frame.into_data().unwrap_or_default();
            length += data.len();
            start.extend(data.iter().take(kept - start.len()));
        }
    };
    timeout(REPLY_BODY_WAIT, read).await.ok();
    start
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until = |date: DateTime| time::between(time::local_now(), date.secs().saturating_mul(1000));
    text.parse().map(Duration::from_secs).ok().or_else(|| DateTime::from_str(text, Format::HttpDate).ok().map(until))
}
