//! The way to the sink's host: direct, or through `sink.proxy`, with TLS on top.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderValue, Uri};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tower_service::Service;

use super::Endpoint;
use crate::util::chain;
use crate::{Error, Result};

/// With TLS 1.3 a server refuses a client's certificate only after the client has finished its handshake.
const LATE_REFUSAL: Duration = Duration::from_millis(500);

/// A NAT gateway forgets a connection that is silent for 350 s, as one is that waits for a long call.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Proxy {
    uri: Uri,
    authorization: Option<HeaderValue>,
}

impl Proxy {
    pub fn at(endpoint: &Endpoint) -> Result<Self> {
        let uri = endpoint.origin.parse().map_err(|cause| Error::setting("sink.proxy", cause))?;
        Ok(Self { uri, authorization: endpoint.credentials.clone().map(|(_, value)| value) })
    }

    /// The proxy that `HTTPS_PROXY` and its kin name for a call to AWS.
    pub fn from_variables(target: &Uri) -> Option<Self> {
        let found = Matcher::from_env().intercept(target)?;
        Some(Self { uri: found.uri().clone(), authorization: found.basic_auth().cloned() })
    }
}

#[derive(Clone)]
pub(crate) struct Dialer {
    tcp: HttpConnector,
    proxy: Option<Proxy>,
}

pub(crate) type Connector = HttpsConnector<Dialer>;

pub(crate) fn connector(tls: ClientConfig, proxy: Option<Proxy>, connect_timeout: Duration) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEP_ALIVE));
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(connect_timeout));
    HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .enable_http1()
        .wrap_connector(Dialer { tcp, proxy })
}

/// Connects, completes any handshake, and sends no request.
pub(crate) async fn shake_hands(mut connector: Connector, endpoint: &Endpoint, limit: Duration) -> Result<(), String> {
    let uri: Uri = endpoint.origin.parse().map_err(|cause| format!("{cause}"))?;
    let silent =
        |_| if endpoint.is_https() { "no answer to the TLS handshake; does it speak plain HTTP?" } else { "no answer" };
    let connection = timeout(limit, connector.call(uri)).await.map_err(silent)?.map_err(|cause| chain(&*cause))?;
    if endpoint.is_https()
        && let Ok(Err(cause)) = timeout(LATE_REFUSAL, TokioIo::new(connection).read(&mut [0])).await
    {
        return Err(chain(&cause));
    }
    Ok(())
}

impl Dialer {
    async fn dial(mut self, target: Uri) -> Result<Link, BoxError> {
        let Some(Proxy { uri, authorization }) = self.proxy else {
            return Ok(Link::new(self.tcp.call(target).await?, false));
        };
        let blame = |cause: &(dyn std::error::Error + 'static)| format!("sink.proxy: {}", chain(cause));
        if target.scheme_str() == Some("http") {
            return Ok(Link::new(self.tcp.call(uri).await.map_err(|cause| blame(&cause))?, true));
        }
        let mut tunnel = authorization.into_iter().fold(Tunnel::new(uri, self.tcp), Tunnel::with_auth);
        Ok(Link::new(tunnel.call(target).await.map_err(|cause| blame(&cause))?, false))
    }
}

impl Service<Uri> for Dialer {
    type Response = Link;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Link, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        Box::pin(self.clone().dial(target))
    }
}

/// A socket that tells hyper whether its requests must name the whole URL, as a forwarding proxy needs.
pub(crate) struct Link {
    socket: TokioIo<TcpStream>,
    is_forwarded: bool,
    is_full: FullSocket,
}

/// Set while bytes wait above the socket, since its last write found no room. hyper does not tell that.
#[derive(Clone, Default)]
pub(super) struct FullSocket(Arc<AtomicBool>);

impl FullSocket {
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    fn note<R>(&self, write: Poll<R>) -> Poll<R> {
        self.0.store(write.is_pending(), Relaxed);
        write
    }
}

impl Link {
    fn new(socket: TokioIo<TcpStream>, is_forwarded: bool) -> Self {
        Self { socket, is_forwarded, is_full: FullSocket::default() }
    }
}

impl Connection for Link {
    fn connected(&self) -> Connected {
        self.socket.connected().proxy(self.is_forwarded).extra(self.is_full.clone())
    }
}

impl Read for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl Write for Link {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.socket).poll_write(context, bytes);
        self.is_full.note(write)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.socket).poll_write_vectored(context, slices);
        self.is_full.note(write)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
