//! GetRecords without the SDK's orchestration, which costs more than all else in a small poll.
//!
//! The SDK still decides everything. It makes a call now and then, and that request is the *template* for those that
//! follow: they have its endpoint, headers, scope and clock, and differ in their body and signature. Whatever is no
//! success goes back to the SDK, to be read as if it had made that call too.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_kinesis::config::interceptors::BeforeTransmitInterceptorContextRef;
use aws_sdk_kinesis::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_kinesis::error::BoxError;
use aws_smithy_runtime_api::client::http::{HttpConnector, SharedHttpConnector};
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::ConnectorError;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use self::template::RequestTemplate;
use crate::source::credentials::CredentialsCache;
use crate::util::time;

/// The SDK corrects its clock with each reply, so it gets a call this often.
const TEMPLATE_LIFETIME: Duration = Duration::from_secs(10);
/// Enough for an iterator of the service and an ARN.
const USUAL_BODY: usize = 512;

/// What the connector gave, which the SDK can be handed in a call's place.
pub(super) type Outcome = Result<HttpResponse, ConnectorError>;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct GetRecords<'a> {
    pub shard_iterator: &'a str,
    pub limit: i32,
    #[serde(rename = "StreamARN", skip_serializing_if = "Option::is_none")]
    pub stream_arn: Option<&'a str>,
}

/// The latest template of one stream.
#[derive(Clone, Default)]
pub(super) struct Templates(Arc<Mutex<Option<Arc<RequestTemplate>>>>);

/// As an interceptor, it takes its template from a call of the SDK.
#[derive(Clone)]
pub(super) struct FastGetRecords {
    /// The one that the SDK's client uses too.
    pub connector: SharedHttpConnector,
    pub credentials: CredentialsCache,
    pub templates: Templates,
}

impl FastGetRecords {
    /// None if nothing was sent, and the SDK must make this call.
    pub async fn send(&self, call: &GetRecords<'_>, deadline: Instant) -> Option<Outcome> {
        let template = self.templates.0.lock().clone()?;
        let age = time::now() - template.seen_at;
        if age >= TEMPLATE_LIFETIME || self.credentials.keys_at_hand()? != template.keys {
            return None;
        }
        let mut body = Vec::with_capacity(USUAL_BODY);
        serde_json::to_writer(&mut body, call).ok()?;
        let reply = self.connector.call(template.request(body, age)?);
        let late = |_| Err(ConnectorError::timeout("no answer within source.request_timeout".into()));
        Some(timeout_at(deadline, reply).await.unwrap_or_else(late))
    }

    /// After a failure the SDK makes the next call, with what it has learnt from that failure.
    pub fn forget_template(&self) {
        *self.templates.0.lock() = None;
    }
}

impl Intercept for FastGetRecords {
    fn name(&self) -> &'static str {
        "FastGetRecords"
    }

    fn read_before_transmit(
        &self,
        context: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let template = self.credentials.keys_at_hand().and_then(|keys| RequestTemplate::of(context.request(), keys));
        *self.templates.0.lock() = template.map(Arc::new);
        Ok(())
    }
}

impl fmt::Debug for FastGetRecords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FastGetRecords").finish_non_exhaustive()
    }
}

mod template;
#[cfg(test)]
mod tests;
