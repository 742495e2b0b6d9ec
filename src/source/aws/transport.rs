//! HTTP connections with small buffers. The SDK's own keep about 400 KiB each, which a thousand shards cannot afford.

use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::{ClientConfig, RootCertStore};

use super::access::CONNECT_TIMEOUT;
use crate::util::{Error, ErrorKind, Result};

const PING_INTERVAL: Duration = Duration::from_secs(10);

type Connector = HttpsConnector<connect::HttpConnector>;

/// TLS with the system's root certificates. Plain HTTP needs none, and then a system without any is no error.
pub fn tls_config(needs_roots: bool) -> Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = config.with_safe_default_protocol_versions().expect("the provider has the default versions");
    let config = if needs_roots {
        config.with_native_roots()
    } else {
        Ok(config.with_root_certificates(RootCertStore::empty()))
    };
    let no_roots =
        |cause| Error::new(ErrorKind::Settings, format_args!("{cause}; install ca-certificates or set SSL_CERT_FILE"));
    Ok(config.map_err(no_roots)?.with_no_client_auth())
}

fn connector(tls: ClientConfig, offers_http2: bool) -> Connector {
    let mut tcp = connect::HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
    if offers_http2 { builder.enable_http2().wrap_connector(tcp) } else { builder.wrap_connector(tcp) }
}

/// Wide connections cost less CPU, and narrow ones less memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Width {
    Wide,
    Narrow,
}

/// A shard's 2 MiB a second are 2.7 as base64, and the window opens again only once half of it is used. So this is
/// enough for a round trip of 180 ms.
const WIDE_WINDOW: u32 = 1 << 20;

/// None where the SDK's client or the caller's is left in place.
#[derive(Clone, Debug)]
pub(super) struct Transport(Option<Trust>);

#[derive(Clone, Debug)]
struct Trust {
    tls: ClientConfig,
    /// It fails only the calls that use TLS, since each service can have an endpoint of its own.
    missing_roots: Option<Error>,
}

impl Transport {
    pub fn new(config: &SdkConfig) -> Self {
        // Without a given endpoint the host differs from call to call, so any proxy may apply.
        let endpoints =
            config.endpoint_url().map_or(vec!["http://any.invalid", "https://any.invalid"], |given| vec![given]);
        let proxies = Matcher::from_env();
        let is_proxied = endpoints.iter().flat_map(|url| url.parse()).any(|uri| proxies.intercept(&uri).is_some());
        if is_proxied || config.http_client().is_some() {
            return Self(None);
        }
        Self(match tls_config(true) {
            Ok(tls) => Some(Trust { tls, missing_roots: None }),
            Err(error) => tls_config(false).ok().map(|tls| Trust { tls, missing_roots: Some(error) }),
        })
    }

    /// A new pool of connections. Subscriptions need HTTP/2, and take a pool each, so that a held one stalls no other.
    pub fn pool(&self, width: Width, offers_http2: bool) -> Option<SharedHttpConnector> {
        let Trust { tls, missing_roots } = self.0.clone()?;
        let (buffer, window) = match width {
            Width::Wide => (256 << 10, WIDE_WINDOW),
            Width::Narrow => (16 << 10, 64 << 10),
        };
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http1_max_buf_size(buffer)
            .http2_initial_stream_window_size(window)
            .http2_keep_alive_interval(PING_INTERVAL)
            .build(connector(tls, offers_http2));
        Some(SharedHttpConnector::new(Pool { client, missing_roots }))
    }
}

/// `connector` as the SDK's builders take it.
pub(super) fn client_on(connector: SharedHttpConnector) -> SharedHttpClient {
    http_client_fn(move |_, _| connector.clone())
}

#[derive(Debug)]
struct Pool {
    client: Client<Connector, SdkBody>,
    missing_roots: Option<Error>,
}

impl HttpConnector for Pool {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        if let Some(error) = &self.missing_roots
            && request.uri().starts_with("https:")
        {
            return HttpConnectorFuture::ready(Err(ConnectorError::user(error.clone().into())));
        }
        let sent = request.try_into_http1x().map(|request| self.client.request(request));
        HttpConnectorFuture::new(async move {
            let response = sent
                .map_err(|cause| ConnectorError::user(cause.into()))?
                .await
                .map_err(|cause| ConnectorError::io(cause.into()))?;
            response
                .map(SdkBody::from_body_1_x)
                .try_into()
                .map_err(|cause| ConnectorError::other(Box::new(cause), None))
        })
    }
}
