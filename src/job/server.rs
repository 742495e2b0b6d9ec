//! The HTTP server under the admin routes and the page. It bounds what clients can take of the process.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::Context;
use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use http::{HeaderMap, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::handles;
use crate::util::loopback::has_foreign_host;
use crate::util::{Error, ErrorKind, Result};

const LARGEST_HEAD: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// `key` is the setting or flag that gave `text`.
pub(crate) fn parse_address(key: &str, text: &str) -> Result<SocketAddr> {
    let full = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.trim().into() };
    let address = full.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| Error::setting(key, format_args!("{text:?} is not an address such as 127.0.0.1:9100")))
}

/// It serves until it is dropped.
pub(crate) struct Server {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Server {
    pub async fn start(key: &str, address: SocketAddr, router: Router) -> anyhow::Result<Self> {
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("{key}: cannot listen on {address}"))?;
        let is_loopback = address.ip().is_loopback();
        let router = if is_loopback { router.layer(middleware::from_fn(refuse_foreign_host)) } else { router };
        Ok(Self {
            address: listener.local_addr()?,
            _task: AbortOnDropHandle::new(tokio::spawn(serve(listener, router))),
        })
    }
}

/// One request for each connection, so that one timeout bounds it all.
async fn serve(listener: TcpListener, router: Router) {
    let most_connections = handles::most_admin_connections();
    let mut connections = JoinSet::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LARGEST_HEAD).keep_alive(false);
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= most_connections {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((socket, _)) => {
                let connection = http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone()));
                connections.spawn(timeout(REQUEST_TIMEOUT, connection));
            }
            // Out of file handles, most likely.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn refuse_foreign_host(request: Request, next: Next) -> Result<Response, Refusal> {
    if has_foreign_host(request.headers()) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "reach this server as localhost or 127.0.0.1"));
    }
    Ok(next.run(request).await)
}

/// `admin.token`, if it is set.
#[derive(Clone, Default)]
pub(crate) struct Token(pub Option<String>);

/// Who a reply is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Audience {
    /// It may see keys, payloads and the sink's replies.
    Trusted,
    /// A token is set, and the request lacks it.
    Public,
}

impl Token {
    pub fn audience(&self, headers: &HeaderMap) -> Audience {
        let Some(token) = &self.0 else { return Audience::Trusted };
        let authorization = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let is_given = authorization.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && bool::from(given.trim().as_bytes().ct_eq(token.as_bytes()))
        });
        if is_given { Audience::Trusted } else { Audience::Public }
    }
}

pub(crate) struct Refusal {
    status: StatusCode,
    why: String,
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl ToString) -> Self {
        Self { status, why: why.to_string() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(
            if error.kind() == ErrorKind::Settings { StatusCode::BAD_REQUEST } else { StatusCode::SERVICE_UNAVAILABLE },
            error,
        )
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(serde_json::json!({"error": self.why}))).into_response()
    }
}
