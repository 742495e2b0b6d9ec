//! `sink.function`: Lambda's Invoke call, which waits for the function's answer.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_sigv4::http_request::SignableBody;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::{Instant, sleep_until, timeout};

use super::reply::{LARGEST_PAYLOAD, describe_error, function_error};
use crate::sink::Failure;
use crate::sink::aws::{Signer, configured_endpoint, regional_endpoint, tls_config};
use crate::sinks::http::connector::{Connector, Proxy, connector, shake_hands};
use crate::sinks::http::endpoint::Endpoint;
use crate::util::{WarningLimit, chain, duration, time};
use crate::{Error, ErrorKind, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Lambda's limit of 15 minutes, and time for the function to start.
const LONGEST_INVOCATION: Duration = Duration::from_mins(16);
/// A connection that breaks sooner was most likely closed before the request went out.
const STALE_CONNECTION: Duration = Duration::from_secs(1);

pub(super) struct Function {
    client: Client<Connector, Full<Bytes>>,
    connector: Connector,
    endpoint: Endpoint,
    uri: Uri,
    signer: Signer,
    timeout: Duration,
    slow_warnings: WarningLimit,
}

impl Function {
    /// An ARN brings its own region.
    pub fn new(name: &str, timeout: Duration, aws: &SdkConfig) -> Result<Self> {
        let own_region = name.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2));
        let region = own_region.or(aws.region().map(AsRef::as_ref)).ok_or_else(Error::no_region)?;
        let url = configured_endpoint("Lambda", aws).unwrap_or_else(|| regional_endpoint("lambda", region, aws));
        let endpoint = Endpoint::parse("the endpoint of Lambda", &url)?;
        let segment = name.replace(':', "%3A").replace('$', "%24");
        let uri = format!("{}/2015-03-31/functions/{segment}/invocations", endpoint.url().trim_end_matches('/'));
        let uri = uri.parse().map_err(|cause| Error::setting("sink.function", cause))?;
        let connector = connector(tls_config(endpoint.is_https())?, Proxy::from_variables(&uri), CONNECT_TIMEOUT);
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector.clone()),
            signer: Signer::new("lambda", Some(region), aws)?,
            connector,
            endpoint,
            uri,
            timeout,
            slow_warnings: WarningLimit::default(),
        })
    }

    /// A dry run shows that the function exists and may be invoked, and does not run it.
    pub async fn check(&self) -> Result<String> {
        let failed =
            |cause: &dyn std::fmt::Display| Error::new(ErrorKind::Sink, format_args!("sink.function: {cause}"));
        let connected = shake_hands(self.connector.clone(), &self.endpoint, CONNECT_TIMEOUT).await;
        connected.map_err(|cause| failed(&format_args!("cannot connect to {}: {cause}", self.endpoint.origin)))?;
        let answer = timeout(self.timeout, self.call("DryRun", Bytes::new(), 204)).await;
        answer.map_err(|_| failed(&"no answer within sink.timeout"))?.map_err(|failure| failed(&failure))?;
        Ok("the function exists, and may be invoked".into())
    }

    /// Gives what the handler returned.
    ///
    /// An invocation cannot be cancelled. A retry would run beside it and break key order, so it is waited for.
    pub async fn invoke(&self, event: Bytes) -> Result<Bytes, Failure> {
        let mut call = std::pin::pin!(self.call("RequestResponse", event, 200));
        if let Ok(outcome) = timeout(self.timeout, &mut call).await {
            return outcome;
        }
        let waited = duration::format(self.timeout);
        self.slow_warnings.warn(format_args!(
            "the function has not answered within sink.timeout ({waited}); its keys wait until it has ended"
        ));
        let late = |_| Failure::timeout("no answer within Lambda's limit of 15 minutes");
        timeout(LONGEST_INVOCATION.saturating_sub(self.timeout), call).await.map_err(late)?
    }

    async fn call(&self, kind: &str, event: Bytes, success: u16) -> Result<Bytes, Failure> {
        let request =
            Request::post(&self.uri).header(CONTENT_TYPE, "application/json").header("x-amz-invocation-type", kind);
        let mut request = request.body(event).map_err(Failure::fatal)?;
        self.signer.sign(&mut request, |event| SignableBody::Bytes(event)).await?;
        let broken = |cause: &(dyn std::error::Error + 'static)| {
            Failure::outage(format_args!("a connection error ({})", chain(cause)))
        };
        let sent_at = Instant::now();
        let expected_end = time::after(self.timeout);
        let (head, body) = match self.client.request(request.map(Full::new)).await {
            Ok(reply) => reply.into_parts(),
            Err(cause) => {
                // The function runs on without its caller.
                if !cause.is_connect() && sent_at.elapsed() > STALE_CONNECTION {
                    sleep_until(expected_end).await;
                }
                return Err(broken(&cause));
            }
        };
        let body = Limited::new(body, 2 * LARGEST_PAYLOAD).collect().await.map_err(|cause| broken(&*cause))?.to_bytes();
        let status = head.status.as_u16();
        if status == success {
            return if head.headers.contains_key("x-amz-function-error") {
                Err(function_error(&body))
            } else {
                Ok(body)
            };
        }
        if status == 403 {
            self.signer.invalidate_credentials();
            // The body of a refused signature quotes the request, with its session token.
            return Err(Failure::outage("status 403; check the credentials, and allow lambda:InvokeFunction"));
        }
        let words = format!("status {status} ({})", describe_error(&body));
        // The function has not run, so only a refusal of the event itself can be a record's fault.
        Err(if matches!(status, 400 | 413) { Failure::retry(words) } else { Failure::outage(words) })
    }
}
