//! One request to a REST catalog: authorized, sent, and read whole.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_sigv4::http_request::SignableBody;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use serde_json::Value;
use tokio::time::timeout;

use super::settings::IcebergSettings;
use crate::sink::aws::{Signer, tls_config};
use crate::sinks::excerpt::excerpt;
use crate::sinks::http::Endpoint;
use crate::sinks::http::connector::{Connector, Proxy, connector};
use crate::sinks::http::token::TokenFile;
use crate::util::chain;
use crate::{Error, ErrorKind, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// S3 Tables allows 50 MB of metadata.
const LARGEST_REPLY: usize = 64 << 20;

pub(super) struct RestClient {
    client: Client<Connector, Full<Bytes>>,
    endpoint: Endpoint,
    signer: Option<Signer>,
    token: Option<TokenFile>,
}

pub(super) struct Reply {
    pub status: StatusCode,
    pub body: Bytes,
    /// What went wrong, in words that hold no secret. Empty for a success.
    complaint: String,
}

impl Reply {
    pub fn error(&self, action: &str) -> Error {
        let status = self.status.as_u16();
        Error::new(ErrorKind::Store, format_args!("the catalog answers {status} to {action}: {}", self.complaint))
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Store, format_args!("cannot reach the catalog: {cause}"))
}

impl RestClient {
    pub fn new(url: &str, settings: &IcebergSettings, aws: &SdkConfig) -> Result<Self> {
        let endpoint = Endpoint::parse("sink.catalog", url)?;
        let origin: Uri = endpoint.origin.parse().map_err(|cause| Error::setting("sink.catalog", cause))?;
        // The catalog may be in another region than the stream.
        let host = origin.host().unwrap_or_default();
        let region =
            host.split_once(".amazonaws.com").and_then(|(start, _)| start.split('.').find(|part| is_region(part)));
        let connector = connector(tls_config(endpoint.is_https())?, Proxy::from_variables(&origin), CONNECT_TIMEOUT);
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector),
            signer: settings.sigv4.as_ref().map(|service| Signer::new(service, region, aws)).transpose()?,
            token: settings.token_file.as_deref().map(TokenFile::open).transpose()?,
            endpoint,
        })
    }

    /// `route` follows `/v1/`. A request with a body is a POST.
    pub async fn call(&self, route: &str, body: Option<&Value>) -> Result<Reply> {
        let url = format!("{}{}/v1/{route}", self.endpoint.origin, self.endpoint.path.trim_end_matches('/'));
        let request = Request::builder().method(if body.is_some() { Method::POST } else { Method::GET }).uri(url);
        let content = body.map_or_else(Bytes::new, |json| json.to_string().into());
        let mut request = request.header(CONTENT_TYPE, "application/json").body(content).map_err(failed)?;
        if let Some(signer) = &self.signer {
            signer.sign(&mut request, |content| SignableBody::Bytes(content)).await.map_err(failed)?;
        } else if let Some(token) = &self.token {
            request.headers_mut().insert(AUTHORIZATION, token.header());
        } else if let Some((name, value)) = &self.endpoint.credentials {
            request.headers_mut().insert(name, value.clone());
        }
        let mut secrets = self.endpoint.secrets();
        for name in [AUTHORIZATION.as_str(), "x-amz-security-token"] {
            let last_word =
                request.headers().get(name).and_then(|value| value.as_bytes().rsplit(|byte| *byte == b' ').next());
            secrets.extend(last_word.map(Vec::from));
        }

        let exchange = async {
            let (head, body) =
                self.client.request(request.map(Full::new)).await.map_err(|cause| failed(chain(&cause)))?.into_parts();
            let body = Limited::new(body, LARGEST_REPLY).collect().await.map_err(|cause| failed(chain(&*cause)))?;
            Ok::<_, Error>((head.status, body.to_bytes()))
        };
        let (status, body) = timeout(TIME_LIMIT, exchange).await.map_err(|_| failed("no answer in 30s"))??;
        let mut complaint = String::new();
        if !status.is_success() {
            complaint = excerpt(&body, secrets.iter().map(Vec::as_slice));
        }
        if matches!(status.as_u16(), 401 | 403) {
            complaint += "; check sink.sigv4 or sink.token_file, and the rights on the table";
            if let Some(signer) = &self.signer {
                signer.invalidate_credentials();
            }
        }
        Ok(Reply { status, body, complaint })
    }
}

/// Such as `eu-west-1`.
fn is_region(label: &str) -> bool {
    label.find('-') == Some(2) && label.ends_with(|last: char| last.is_ascii_digit())
}
