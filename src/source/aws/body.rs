//! Takes a reply's body from the SDK, which still signs the call and types its errors, to decode it faster.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::config::http::HttpResponse;
use aws_sdk_kinesis::config::interceptors::BeforeDeserializationInterceptorContextMut;
use aws_sdk_kinesis::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_kinesis::error::BoxError;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::date_time::{DateTime, Format};
use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::transport::Width;
use crate::source::error::ReadError;
use crate::util::{chain, time};

/// Ten mebibytes of data as base64, and ten thousand keys with every character escaped.
const LARGEST_BODY: usize = 32 << 20;
/// What bodies may take while they arrive, beside the byte budget.
const INTAKE: usize = 24 << 20;
/// Smaller bodies do not queue, so idle shards are polled on time whatever the busy ones do.
const SMALL_BODY: usize = 16 << 10;
const WIDE_CONNECTIONS: usize = 48;
/// A subscription that is held fills its window, so it counts as two connections.
const WIDE_SUBSCRIPTION: u32 = 2;

/// An interceptor for one call.
#[derive(Clone, Debug, Default)]
pub(super) struct ReplyInterceptor {
    /// What the SDK decodes in the body's place, if the body is to be taken.
    stand_in: Option<&'static str>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Debug, Default)]
struct Seen {
    date: Option<i64>,
    body: Option<Body>,
}

impl ReplyInterceptor {
    pub fn taking_body(stand_in: &'static str) -> Self {
        Self { stand_in: Some(stand_in), seen: Arc::default() }
    }

    /// The reply's `Date`, which is rounded down to the second.
    pub fn service_time(&self) -> i64 {
        self.seen.lock().date.unwrap_or_else(time::local_now)
    }

    pub fn into_body(self) -> Body {
        self.seen.lock().body.take().unwrap_or_else(|| Body {
            stream: SdkBody::empty(),
            length: None,
            rest: Bytes::new(),
        })
    }
}

impl Intercept for ReplyInterceptor {
    fn name(&self) -> &'static str {
        "ReplyInterceptor"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let response = context.response_mut();
        let mut seen = self.seen.lock();
        match self.stand_in {
            Some(stand_in) if response.status().is_success() => seen.body = Some(Body::take(response, stand_in)),
            _ => {
                let date =
                    response.headers().get("date").and_then(|date| DateTime::from_str(date, Format::HttpDate).ok());
                seen.date = date.map(|date| date.secs() * 1000);
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Body {
    stream: SdkBody,
    length: Option<usize>,
    rest: Bytes,
}

impl Body {
    pub fn take(response: &mut HttpResponse, stand_in: &'static str) -> Self {
        let length = response.headers().get("content-length").and_then(|length| length.parse().ok());
        let stand_in = Bytes::from_static(stand_in.as_bytes()).into();
        Self { stream: std::mem::replace(response.body_mut(), stand_in), length, rest: Bytes::new() }
    }

    /// Waits until `rest` has some bytes. False at the end of the body.
    async fn has_more(&mut self, deadline: Instant) -> Result<bool, ReadError> {
        while self.rest.is_empty() {
            let silent = |_| ReadError::transient("the reply did not arrive within source.request_timeout");
            let Some(frame) = timeout_at(deadline, self.stream.frame()).await.map_err(silent)? else {
                return Ok(false);
            };
            let broken =
                |cause: BoxError| ReadError::transient(format_args!("the reply broke off: {}", chain(&*cause)));
            self.rest = frame.map_err(broken)?.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    /// Reads until `out` has `length` bytes. False if the body ends first.
    pub async fn fill(&mut self, out: &mut Vec<u8>, length: usize, deadline: Instant) -> Result<bool, ReadError> {
        while out.len() < length && self.has_more(deadline).await? {
            out.extend_from_slice(&self.rest.split_to(self.rest.len().min(length - out.len())));
        }
        Ok(out.len() >= length)
    }
}

/// Bounds the memory of the bodies that all shards are receiving.
#[derive(Clone, Debug)]
pub(super) struct Intake {
    bytes: Arc<Semaphore>,
    wide_connections: Arc<Semaphore>,
    pub timeout: Duration,
}

pub(super) struct Received {
    pub bytes: Bytes,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Intake {
    pub fn new(timeout: Duration) -> Self {
        Self {
            bytes: Arc::new(Semaphore::new(INTAKE)),
            wide_connections: Arc::new(Semaphore::new(WIDE_CONNECTIONS)),
            timeout,
        }
    }

    /// The right to a wide subscription, if few enough have one. Half of them are kept for shards that are behind.
    pub fn widen_subscription(&self, is_behind: bool) -> Option<OwnedSemaphorePermit> {
        if !is_behind && self.wide_connections.available_permits() <= WIDE_CONNECTIONS / 2 {
            return None;
        }
        self.wide_connections.clone().try_acquire_many_owned(WIDE_SUBSCRIPTION).ok()
    }

    /// The first few polled shards get wide connections, for as long as they keep the permit.
    pub fn width(&self) -> (Width, Option<Arc<OwnedSemaphorePermit>>) {
        let permit = self.wide_connections.clone().try_acquire_owned().ok();
        (if permit.is_some() { Width::Wide } else { Width::Narrow }, permit.map(Arc::new))
    }

    /// Reads on until there are `length` bytes, or to the end where the length is unknown. Queueing is not timed.
    pub async fn receive(
        &self,
        body: &mut Body,
        mut bytes: Vec<u8>,
        length: Option<usize>,
        mut deadline: Instant,
    ) -> Result<Received, ReadError> {
        let too_large = || ReadError::transient("the reply is larger than the service allows");
        if length.is_none() && !body.fill(&mut bytes, SMALL_BODY, deadline).await? {
            return Ok(Received { bytes: bytes.into(), _permit: None });
        }
        let expected = length.unwrap_or(INTAKE / 2);
        let queued_at = Instant::now();
        let permit = match expected {
            ..=SMALL_BODY => None,
            _ if expected <= LARGEST_BODY => {
                self.bytes.clone().acquire_many_owned(expected.min(INTAKE) as u32).await.ok()
            }
            _ => return Err(too_large()),
        };
        deadline += queued_at.elapsed();
        bytes.reserve_exact(length.unwrap_or(0).saturating_sub(bytes.len()));
        match (body.fill(&mut bytes, length.unwrap_or(LARGEST_BODY), deadline).await?, length) {
            (true, Some(_)) | (false, None) => Ok(Received { bytes: bytes.into(), _permit: permit }),
            (false, Some(_)) => Err(ReadError::transient("the reply broke off")),
            (true, None) => Err(too_large()),
        }
    }

    pub async fn receive_all(&self, mut body: Body, deadline: Instant) -> Result<Received, ReadError> {
        let length = body.length;
        // A small reply mostly arrives in one piece, and is then decoded where it lies.
        let received = if body.has_more(deadline).await? && length == Some(body.rest.len()) {
            Received { bytes: std::mem::take(&mut body.rest), _permit: None }
        } else {
            self.receive(&mut body, Vec::new(), length, deadline).await?
        };
        // Only a body that is read to its end leaves the connection open for the next call.
        body.has_more(time::after(self.timeout)).await?;
        Ok(received)
    }
}
