//! An HTTP endpoint for the sink, and a plain client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use http::request::Parts;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use shardmux::codec::{decode, decode_v2};
use tokio::net::TcpListener;

use super::orders::{Pair, number};
use super::process::pair_of_line;

#[derive(Clone)]
pub struct Request {
    pub head: Parts,
    pub body: Bytes,
    pub time: Instant,
}

impl Request {
    /// The records, in whichever format they came to `/in`.
    pub fn pairs(&self) -> Vec<Pair> {
        let text = |encoded: &str| percent_decode_str(encoded).decode_utf8().unwrap().into_owned();
        let labels =
            self.head.uri.query().and_then(|query| query.split_once("batch=")).map(|(_, labels)| labels.split('~'));
        match (&self.head.uri.path().split('/').collect::<Vec<_>>()[1..], labels) {
            (["in"], _) => serde_json::from_slice::<Vec<Value>>(&self.body).unwrap().iter().map(pair_of_line).collect(),
            (["in", _, _, key, _], _) => vec![(text(key), number(&self.body))],
            (["in", _], Some(labels)) => labels
                .zip(decode(&self.body).unwrap())
                .map(|(label, data)| (text(label.split(',').nth(1).unwrap()), number(data)))
                .collect(),
            (["in", _], None) => decode_v2(&self.body)
                .unwrap()
                .1
                .iter()
                .map(|one| (String::from_utf8_lossy(one.key).into(), number(one.data)))
                .collect(),
            _ => Vec::new(),
        }
    }
}

type Answer = Box<dyn FnMut(&Request) -> (Duration, Response) + Send>;

#[derive(Default)]
pub struct Received {
    pub requests: Vec<Request>,
    pub accepted: Vec<Pair>,
    pub connections: usize,
    answer: Option<Answer>,
}

pub struct Receiver {
    pub address: SocketAddr,
    pub received: Arc<Mutex<Received>>,
}

impl Receiver {
    pub async fn start() -> Self {
        let (listener, received) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Received>>::default());
        let (address, for_requests, for_connections) =
            (listener.local_addr().unwrap(), received.clone(), received.clone());
        let handle = move |head: Parts, body: Bytes| async move {
            let request = Request { head, body, time: Instant::now() };
            for_requests.lock().requests.push(request.clone());
            let (delay, response) =
                for_requests.lock().answer.as_mut().map_or_else(Default::default, |answer| answer(&request));
            tokio::time::sleep(delay).await;
            if response.status().is_success() {
                for_requests.lock().accepted.extend(request.pairs());
            }
            response
        };
        let router = axum::Router::new().fallback(handle).layer(DefaultBodyLimit::disable());
        tokio::spawn(
            axum::serve(listener.tap_io(move |_| for_connections.lock().connections += 1), router).into_future(),
        );
        Self { address, received }
    }

    pub fn sink(&self) -> Value {
        json!({"endpoint": format!("http://{}/in", self.address), "retry_interval": "20ms"})
    }

    pub fn answer<R: IntoResponse>(&self, mut answer: impl FnMut(&Request) -> (Duration, R) + Send + 'static) {
        self.received.lock().answer = Some(Box::new(move |request| {
            let (delay, response) = answer(request);
            (delay, response.into_response())
        }));
    }

    /// A request gets the highest status of its records.
    pub fn status(&self, status: impl Fn(&str, u64) -> u16 + Send + 'static) {
        self.answer(move |request| {
            let highest = request.pairs().iter().map(|(key, n)| status(key, *n)).max().unwrap_or(200);
            (Duration::ZERO, http::StatusCode::from_u16(highest).unwrap())
        });
    }

    pub fn accepted(&self) -> Vec<Pair> {
        self.received.lock().accepted.clone()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.received.lock().requests.clone()
    }

    pub async fn until_accepted(&self, count: usize) {
        super::until(&format!("{count} accepted records"), || self.received.lock().accepted.len() >= count).await;
    }
}

/// The status and body of the reply.
pub async fn call(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
    let request = headers
        .iter()
        .fold(http::Request::builder().method(method).uri(url), |request, (name, value)| request.header(*name, *value));
    let request = request.body(Full::new(Bytes::from(body.to_owned()))).unwrap();
    let (head, body) = Client::builder(TokioExecutor::new()).build_http().request(request).await.unwrap().into_parts();
    (head.status.as_u16(), String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap())
}
