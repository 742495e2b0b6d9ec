//! The HTTP sink. It uses hyper itself, since clients built on the `url` crate fold a key of `..` away.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};

use super::body::Content;
use super::client::Client;
use super::connection::KeptConnection;
use super::request::{Encoding, LARGEST_BODY};
use super::settings::{RetryWaits, SinkFormat};
use super::{Endpoint, HttpSettings};
use crate::codec::lines::event_line;
use crate::sink::{Failure, JobSignals, MemoryCost, Sink, SinkContext};
use crate::util::backoff;
use crate::{Event, Record, Result};

const GENERATION: HeaderName = HeaderName::from_static("x-shardmux-generation");
const SHARD_ID: HeaderName = HeaderName::from_static("x-kinesis-shard-id");
const SEQUENCE: HeaderName = HeaderName::from_static("x-kinesis-sequence-number");
const SUBSEQUENCE: HeaderName = HeaderName::from_static("x-kinesis-subsequence-number");
/// Those four, and the host, the length and the credentials.
const ADDED_HEADERS: usize = 7;

#[derive(Clone)]
pub(crate) struct HttpSink {
    target: Arc<Target>,
    /// It has the job's generation, for events. A record brings its stream's.
    signals: JobSignals,
    /// To the events endpoint in the clone that takes events, which consumes nothing.
    connection: KeptConnection,
}

struct Target {
    client: Client,
    endpoint: Endpoint,
    events_endpoint: Option<Endpoint>,
    encoding: Encoding,
    method: Method,
    headers: HeaderMap,
    retry_waits: RetryWaits,
    batch_size: usize,
}

impl HttpSink {
    pub async fn new(settings: &HttpSettings, context: &SinkContext<'_>) -> Result<Self> {
        let dmux = context.dmux;
        let aws = if settings.sigv4.is_some() { Some(context.aws().await?) } else { None };
        let endpoint = settings.endpoint()?;
        let events_endpoint = settings.events_endpoint()?;
        let encoding = match (settings.format, dmux.version, dmux.batch_size) {
            (SinkFormat::Json, ..) => Encoding::Json,
            (_, 2, _) => Encoding::BatchV2,
            (_, _, 2..) => Encoding::Batch,
            _ => Encoding::Single,
        };
        let mut headers = settings.headers()?;
        if matches!(encoding, Encoding::Batch | Encoding::BatchV2) && headers.get(CONTENT_TYPE).is_some_and(names_text)
        {
            let advice = "remove the header, or set sink.format = \"json\"";
            tracing::warn!(
                "sink.headers: the Content-Type is sent as given, but batches are binary and not text; {advice}"
            );
        }
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(concat!("shardmux/", env!("CARGO_PKG_VERSION"))));
        let content_type = if encoding == Encoding::Json { "application/json" } else { "application/octet-stream" };
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(content_type));
        // A clone keeps this room, so the headers of a request never make it grow.
        headers.reserve(ADDED_HEADERS);
        let target = Target {
            client: Client::new(settings, dmux, aws)?,
            method: settings.method()?,
            retry_waits: settings.retry_waits(),
            batch_size: dmux.batch_size,
            endpoint,
            events_endpoint,
            encoding,
            headers,
        };
        Ok(Self { target: Arc::new(target), signals: context.signals.clone(), connection: KeptConnection::default() })
    }

    /// Connects to each endpoint, and says what holds.
    pub async fn check(&self) -> Result<String> {
        let Target { client, endpoint, events_endpoint, .. } = &*self.target;
        if let Some(events) = events_endpoint {
            client.check("sink.events_endpoint", events).await?;
        }
        client.check("sink.endpoint", endpoint).await?;
        let handshake = if endpoint.is_https() { ", and completes a TLS handshake" } else { "" };
        Ok(format!("{} takes connections{handshake}", endpoint.origin))
    }

    /// What a record takes of the budget, with the copies that a request makes of it.
    pub fn memory_cost(&self) -> MemoryCost {
        let memory_cost = match self.target.encoding {
            Encoding::Single => MemoryCost::BY_KEY,
            Encoding::Batch | Encoding::BatchV2 => MemoryCost::BY_KEY.with_copies(1),
            Encoding::Json => MemoryCost::BY_KEY.with_json_copy(),
        };
        memory_cost.streaming_above(LARGEST_BODY)
    }
}

impl Target {
    fn request(
        &self,
        endpoint: &Endpoint,
        url: String,
        body: Content,
        generation: u64,
    ) -> Result<Request<Content>, Failure> {
        let mut request = Request::new(body);
        *request.uri_mut() =
            url.try_into().map_err(|cause| Failure::reject(format_args!("a URL that cannot be sent ({cause})")))?;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(GENERATION, generation.into());
        if let Some((name, value)) = &endpoint.credentials {
            request.headers_mut().entry(name).or_insert_with(|| value.clone());
        }
        Ok(request)
    }
}

fn names_text(content_type: &HeaderValue) -> bool {
    let name = String::from_utf8_lossy(content_type.as_bytes()).to_lowercase();
    ["json", "xml", "text/", "form"].iter().any(|word| name.contains(word))
}

impl Sink<Record> for HttpSink {
    async fn consume(&mut self, record: &Record) -> Result<(), Failure> {
        self.consume_batch(std::slice::from_ref(record)).await
    }

    async fn consume_batch(&mut self, records: &[Record]) -> Result<(), Failure> {
        let target = &*self.target;
        let first = records[0].raw();
        let url = target.encoding.url(&target.endpoint, records);
        let body = target.encoding.body(records);
        let mut request = target.request(&target.endpoint, url, body, first.generation())?;
        *request.method_mut() = target.method.clone();
        if target.encoding == Encoding::Single {
            let texts = [(SHARD_ID, first.shard().id()), (SEQUENCE, first.sequence())];
            request
                .headers_mut()
                .extend(texts.into_iter().filter_map(|(name, text)| Some((name, text.parse::<HeaderValue>().ok()?))));
            request.headers_mut().insert(SUBSEQUENCE, first.subsequence().into());
        }
        target.client.send(&target.endpoint, &mut self.connection, request).await
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        let Some(endpoint) = &self.target.events_endpoint else { return Ok(()) };
        let mut request = self.target.request(
            endpoint,
            endpoint.url(),
            Content::Whole(event_line(event).into()),
            self.signals.generation(),
        )?;
        *request.method_mut() = Method::POST;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        self.target.client.send(endpoint, &mut self.connection, request).await
    }

    fn batch_group(&self, record: &Record) -> u64 {
        let shard = record.raw().shard();
        FixedState::default()
            .hash_one((shard.stream(), (self.target.encoding == Encoding::BatchV2).then(|| shard.id())))
    }

    fn batch_share(&self, record: &Record) -> f32 {
        self.target.encoding.share(&self.target.endpoint, record.raw(), self.target.batch_size)
    }

    fn retry_delay(&self, failures: u32) -> Duration {
        backoff::delay(self.target.retry_waits.first, self.target.retry_waits.longest, failures)
    }
}
