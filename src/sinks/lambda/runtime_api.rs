//! Lambda's Runtime API, on a loopback port for one child. Requests do not say which process they come from.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, ORIGIN};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::reply::LARGEST_PAYLOAD;
use crate::util::loopback::has_foreign_host;
use crate::util::time;

const PREFIX: &str = "/2018-06-01/runtime/";
/// Python's client sends an error's cause as a header of up to 1 MiB.
const LARGEST_HEAD: usize = 2 << 20;
const MOST_CONNECTIONS: usize = 8;

pub(super) struct Invocation {
    pub id: String,
    pub function_arn: String,
    /// In epoch milliseconds.
    pub deadline: i64,
    pub event: Bytes,
}

pub(super) enum Answer {
    Returned(Bytes),
    Threw(Bytes),
    /// It is past the limit, or broke off.
    Unreadable,
}

/// A request of the child.
pub(super) enum Call {
    Next(oneshot::Sender<Invocation>),
    Answer { id: String, answer: Answer },
    InitError(Bytes),
}

pub(super) struct RuntimeApi {
    pub address: SocketAddr,
    pub calls: mpsc::Receiver<Call>,
    _server: AbortOnDropHandle<()>,
}

impl RuntimeApi {
    pub async fn start() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (sender, calls) = mpsc::channel(1);
        Ok(Self {
            address: listener.local_addr()?,
            calls,
            _server: AbortOnDropHandle::new(tokio::spawn(serve(listener, sender))),
        })
    }
}

async fn serve(listener: TcpListener, calls: mpsc::Sender<Call>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((socket, _)) = listener.accept().await else {
            // Out of file handles, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        socket.set_nodelay(true).ok();
        let calls = calls.clone();
        let service = service_fn(move |request| respond(request, calls.clone()));
        let mut http = http1::Builder::new();
        // Hand-written runtimes look for the headers with their capitals.
        http.title_case_headers(true).max_buf_size(LARGEST_HEAD);
        connections.spawn(http.serve_connection(TokioIo::new(socket), service));
    }
}

async fn respond(request: Request<Incoming>, calls: mpsc::Sender<Call>) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    if head.headers.contains_key(ORIGIN)
        || head.headers.contains_key("sec-fetch-site")
        || has_foreign_host(&head.headers)
    {
        return Ok(status(StatusCode::FORBIDDEN));
    }
    let path: Vec<_> = head.uri.path().strip_prefix(PREFIX).unwrap_or_default().split('/').collect();
    let read = async || Some(Limited::new(body, LARGEST_PAYLOAD).collect().await.ok()?.to_bytes());
    let call = match (&head.method, &path[..]) {
        (&Method::GET, ["invocation", "next"]) => {
            return Ok(next(&calls).await.unwrap_or_else(|| status(StatusCode::GONE)));
        }
        (&Method::POST, ["invocation", id, "response"]) => {
            Call::Answer { id: id.to_string(), answer: read().await.map_or(Answer::Unreadable, Answer::Returned) }
        }
        (&Method::POST, ["invocation", id, "error"]) => {
            Call::Answer { id: id.to_string(), answer: read().await.map_or(Answer::Unreadable, Answer::Threw) }
        }
        (&Method::POST, ["init", "error"]) => Call::InitError(read().await.unwrap_or_default()),
        _ => return Ok(status(StatusCode::NOT_FOUND)),
    };
    let is_too_large = matches!(call, Call::Answer { answer: Answer::Unreadable, .. });
    calls.send(call).await.ok();
    Ok(status(if is_too_large { StatusCode::PAYLOAD_TOO_LARGE } else { StatusCode::ACCEPTED }))
}

async fn next(calls: &mpsc::Sender<Call>) -> Option<Response<Full<Bytes>>> {
    let (sender, invocation) = oneshot::channel();
    calls.send(Call::Next(sender)).await.ok()?;
    let Invocation { id, function_arn, deadline, event } = invocation.await.ok()?;
    Response::builder()
        .header(CONTENT_TYPE, "application/json")
        .header("lambda-runtime-aws-request-id", id)
        .header("lambda-runtime-deadline-ms", deadline)
        .header("lambda-runtime-invoked-function-arn", function_arn)
        .header("lambda-runtime-trace-id", trace_header())
        .body(event.into())
        .ok()
}

/// A new trace that is not sampled, as Lambda gives one while tracing is off.
fn trace_header() -> String {
    let seconds = time::local_now() / 1000;
    format!("Root=1-{seconds:08x}-{:024x};Parent={:016x};Sampled=0", fastrand::u128(..1 << 96), fastrand::u64(..))
}

fn status(code: StatusCode) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from("{}"));
    *response.status_mut() = code;
    response
}
