//! A worker's own connection. The task that sends a request also drives the socket, so no pool or other task is woken.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use http::header::HOST;
use http::{Extensions, HeaderValue, Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::client::legacy::connect::Connection as _;
use tower_service::Service;

use super::body::RequestBody;
use super::connector::{BoxError, Connector, FullSocket, Link};
use crate::util::time;

/// Something on the way may have forgotten a connection that was silent for longer.
const LONGEST_IDLE: Duration = Duration::from_secs(90);

type Http1 = http1::Connection<MaybeHttpsStream<Link>, RequestBody>;

/// It reads and writes only while it is polled, and is None once it has closed.
struct Socket(Option<Pin<Box<Http1>>>);

impl Socket {
    fn poll(&mut self, context: &mut Context<'_>) {
        // An error reaches the request too.
        self.0.take_if(|socket| socket.as_mut().poll(context).is_ready());
    }
}

pub(super) struct Connection {
    sender: http1::SendRequest<RequestBody>,
    socket: Socket,
    connector: Arc<Connector>,
    host: HeaderValue,
    /// A forwarding proxy needs the whole URL in each request.
    is_forwarded: bool,
    is_full: FullSocket,
    last_used: Instant,
}

impl Connection {
    /// Connects to the host of `url`.
    pub async fn open(connector: Arc<Connector>, url: &Uri) -> Result<Self, BoxError> {
        let stream = Connector::clone(&connector).call(url.clone()).await?;
        let is_forwarded = stream.connected().is_proxied();
        let mut extras = Extensions::new();
        stream.connected().get_extras(&mut extras);
        let is_full = extras.remove().unwrap_or_default();
        let (sender, socket) = http1::handshake(stream).await?;
        let usual_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
        let host = url.host().unwrap_or_default();
        let host = match url.port_u16() {
            Some(port) if port != usual_port => format!("{host}:{port}").try_into()?,
            _ => host.try_into()?,
        };
        Ok(Self {
            sender,
            socket: Socket(Some(Box::pin(socket))),
            connector,
            host,
            is_forwarded,
            is_full,
            last_used: time::now(),
        })
    }

    /// Whether it can take a request now. The service may have closed it, or `connector` may have newer certificates.
    pub fn is_usable(&mut self, connector: &Arc<Connector>) -> bool {
        self.socket.poll(&mut Context::from_waker(Waker::noop()));
        let idle = time::now() - std::mem::replace(&mut self.last_used, time::now());
        self.sender.is_ready() && Arc::ptr_eq(&self.connector, connector) && idle < LONGEST_IDLE
    }

    /// Read the reply's body within [`drive`](Self::drive).
    pub async fn send(&mut self, mut request: Request<RequestBody>) -> hyper::Result<Response<Incoming>> {
        request.headers_mut().entry(HOST).or_insert_with(|| self.host.clone());
        if !self.is_forwarded {
            *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        }
        let reply = self.sender.send_request(request);
        self.drive(reply).await
    }

    /// A service may answer before it has read the body. Waits until the rest is written, or the service has closed.
    pub async fn finish_request(&mut self) {
        poll_fn(|context| {
            if !self.is_done() {
                self.socket.poll(context);
            }
            if self.is_done() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn is_done(&self) -> bool {
        self.socket.0.is_none() || (self.sender.is_ready() && !self.is_full.get())
    }

    /// Reads and writes for as long as `work` takes.
    pub async fn drive<F: Future>(&mut self, work: F) -> F::Output {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.socket.poll(context);
            work.as_mut().poll(context)
        })
        .await
    }
}

/// A clone starts without the connection, since each worker has a clone of the sink.
#[derive(Default)]
pub(super) struct KeptConnection(pub Option<Connection>);

impl Clone for KeptConnection {
    fn clone(&self) -> Self {
        Self(None)
    }
}
