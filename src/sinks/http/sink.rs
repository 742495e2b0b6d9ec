//! The HTTP sink. It uses hyper itself, since clients built on the `url` crate fold a key of `..` away.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aws_smithy_types::date_time::{DateTime, Format};
use bytes::Bytes;
use foldhash::quality::FixedState;
use http::header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::timeout;

use super::request::Encoding;
use super::settings::{RetryWaits, SinkFormat};
use super::{Endpoint, HttpSettings};
use crate::aws::transport::{Connector, connector, tls_config};
use crate::codec::lines::event_line;
use crate::dmux::{DmuxSettings, Failure, Sink};
use crate::model::{Event, Record, Result, backoff, chain, duration, time};
use crate::rules::Pricing;

/// A reply's body is read only so that its connection can be used again.
const LARGEST_REPLY: usize = 64 << 10;
const REPLY_BODY_WAIT: Duration = Duration::from_millis(250);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(5);

const GENERATION: HeaderName = HeaderName::from_static("x-shardmux-generation");
const SHARD_ID: HeaderName = HeaderName::from_static("x-kinesis-shard-id");
const SEQUENCE: HeaderName = HeaderName::from_static("x-kinesis-sequence-number");
const SUBSEQUENCE: HeaderName = HeaderName::from_static("x-kinesis-subsequence-number");

#[derive(Clone)]
pub(crate) struct HttpSink {
    target: Arc<Target>,
    /// The job's generation, for events. A record brings its stream's.
    pub generation: Arc<AtomicU64>,
}

struct Target {
    client: Client<Connector, Full<Bytes>>,
    endpoint: Endpoint,
    events_endpoint: Option<Endpoint>,
    encoding: Encoding,
    method: Method,
    headers: HeaderMap,
    timeout: Duration,
    retry_waits: RetryWaits,
    acknowledging: Vec<u16>,
    parking: Vec<u16>,
}

impl HttpSink {
    pub fn new(settings: &HttpSettings, dmux: &DmuxSettings) -> Result<Self> {
        let endpoint = settings.endpoint()?;
        let events_endpoint = settings.events_endpoint()?;
        let tls =
            tls_config(events_endpoint.iter().chain([&endpoint]).any(|endpoint| endpoint.origin.starts_with("https")))?;
        // A connection that cannot be made is an outage, so it must fail before the request times out.
        let connector = connector(tls, settings.timeout.mul_f32(0.9), false);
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
        let target = Target {
            client: Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector),
            method: settings.method()?,
            timeout: settings.timeout,
            retry_waits: settings.retry_waits(),
            acknowledging: settings.non_retriable.clone(),
            parking: dmux.sideline.as_ref().map_or_else(Vec::new, |sideline| sideline.response_codes.clone()),
            endpoint,
            events_endpoint,
            encoding,
            headers,
        };
        Ok(Self { target: Arc::new(target), generation: Arc::default() })
    }

    /// What a record takes of the budget, with the copies that a request makes of it.
    pub fn pricing(&self) -> Pricing {
        match self.target.encoding {
            Encoding::Single => Pricing::BY_KEY,
            Encoding::Batch | Encoding::BatchV2 => Pricing::BY_KEY.with_copies(1),
            Encoding::Json => Pricing::BY_KEY.with_json_copy(),
        }
    }
}

impl Target {
    fn request(
        &self,
        endpoint: &Endpoint,
        url: String,
        body: Bytes,
        generation: u64,
    ) -> Result<Request<Full<Bytes>>, Failure> {
        let mut request = Request::new(Full::new(body));
        *request.uri_mut() =
            url.try_into().map_err(|cause| Failure::reject(format_args!("a URL that cannot be sent ({cause})")))?;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(GENERATION, generation.into());
        if let Some((name, value)) = &endpoint.credentials {
            request.headers_mut().entry(name).or_insert_with(|| value.clone());
        }
        Ok(request)
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Result<(), Failure> {
        let late = |_| Failure::timeout(format_args!("no answer in {}", duration::format(self.timeout)));
        let reply = timeout(self.timeout, self.client.request(request)).await.map_err(late)?;
        let (head, body) = reply
            .map_err(|cause| Failure::outage(format_args!("a connection error ({})", chain(&cause))))?
            .into_parts();
        timeout(REPLY_BODY_WAIT, Limited::new(body, LARGEST_REPLY).collect()).await.ok();
        let (status, words) = (head.status.as_u16(), format_args!("status {}", head.status.as_u16()));
        let failure = match status {
            // A status in both lists parks, since that loses nothing.
            _ if self.parking.contains(&status) => Failure::reject(words),
            _ if head.status.is_success() || self.acknowledging.contains(&status) => return Ok(()),
            429 | 502..=504 => Failure::outage(words),
            _ => Failure::retry(words),
        };
        Err(failure.after(retry_after(&head.headers).unwrap_or_default().min(LONGEST_RETRY_AFTER)))
    }
}

fn names_text(content_type: &HeaderValue) -> bool {
    let name = String::from_utf8_lossy(content_type.as_bytes()).to_lowercase();
    ["json", "xml", "text/", "form"].iter().any(|word| name.contains(word))
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let until = |date: DateTime| time::between(time::local_now(), date.secs().saturating_mul(1000));
    text.parse().map(Duration::from_secs).ok().or_else(|| DateTime::from_str(text, Format::HttpDate).ok().map(until))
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
        target.send(request).await
    }

    async fn event(&mut self, event: &Event) -> Result<(), Failure> {
        let Some(endpoint) = &self.target.events_endpoint else { return Ok(()) };
        let mut request =
            self.target.request(endpoint, endpoint.url(), event_line(event).into(), self.generation.load(Relaxed))?;
        *request.method_mut() = Method::POST;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        self.target.send(request).await
    }

    fn batch_group(&self, record: &Record) -> u64 {
        let shard = record.raw().shard();
        FixedState::default()
            .hash_one((shard.stream(), (self.target.encoding == Encoding::BatchV2).then(|| shard.id())))
    }

    fn batch_share(&self, record: &Record) -> f32 {
        self.target.encoding.share(&self.target.endpoint, record.raw())
    }

    fn retry_delay(&self, failures: u32) -> Duration {
        backoff::delay(self.target.retry_waits.first, self.target.retry_waits.longest, failures)
    }
}
