//! HTTP: finds the operation, applies the hook's fault, and answers.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use futures_util::stream::{self, StreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};

use serde_json::json;
use tokio::net::TcpListener;

use super::service::Service;
use super::streams::now;
use super::wire::{Answer, Refusal, Request, unpack};
use super::{Call, Fault, fanout, reading};

const LARGEST_REQUEST: usize = 16 << 20;
const JSON: &str = "application/x-amz-json-1.1";
/// Short, so that a test sees the credentials renewed.
const ROLE_LIFETIME_MS: i64 = 1000;

pub(super) async fn serve(listener: TcpListener, service: Arc<Service>) -> io::Result<()> {
    let router = Router::new().fallback(handle).layer(DefaultBodyLimit::max(LARGEST_REQUEST)).with_state(service);
    axum::serve(listener.tap_io(|connection| drop(connection.set_nodelay(true))), router).await
}

async fn handle(State(service): State<Arc<Service>>, headers: HeaderMap, body: Bytes) -> Response {
    respond(&service, &headers, &body).await.unwrap_or_else(|Refusal { code, message }| {
        let status =
            if code.starts_with("Internal") { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::BAD_REQUEST };
        (status, [(CONTENT_TYPE, JSON)], json!({"__type": code, "message": message}).to_string()).into_response()
    })
}

async fn respond(service: &Arc<Service>, headers: &HeaderMap, body: &[u8]) -> Answer<Response> {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let scope = header(AUTHORIZATION.as_str()).strip_prefix("AWS4-HMAC-SHA256 Credential=").unwrap_or_default();
    let [access_key, _, region, ..] = scope.split('/').collect::<Vec<_>>()[..] else {
        return Err(Refusal::new("MissingAuthenticationTokenException", "The request is not signed."));
    };
    let (operation, request) = match header("x-amz-target").rsplit_once('.') {
        Some((_, operation)) => {
            (operation, serde_json::from_slice(body).map_err(|cause| Refusal::new("SerializationException", cause))?)
        }
        None if body.starts_with(b"Action=AssumeRole&") => ("AssumeRole", Request::default()),
        None => {
            return Err(Refusal::new("UnknownOperationException", "Only Kinesis and DynamoDB Streams are emulated."));
        }
    };
    let iterator =
        request.optional::<String>("ShardIterator")?.map(|token| unpack::<reading::Iterator>(&token)).transpose()?;
    let shard = iterator.map(|iterator| iterator.shard).or(request.optional("ShardId")?);
    let call = Call {
        operation: operation.into(),
        shard,
        access_key: access_key.into(),
        region: region.into(),
        time: Instant::now(),
    };

    let torn = |wait: Duration| {
        let end =
            stream::once(tokio::time::sleep(wait)).map(|()| Err(io::Error::from(io::ErrorKind::ConnectionAborted)));
        Body::from_stream(stream::iter([Ok(r#"{"Records":["#)]).chain(end))
    };
    let body = match service.fault(&call) {
        Some(Fault::Error(code)) => return Err(Refusal::new(code, "injected")),
        Some(Fault::Cut) => torn(Duration::from_millis(1)),
        Some(Fault::Hang) => torn(Duration::from_hours(1)),
        Some(Fault::Body(body)) => body.into(),
        fault @ (Some(Fault::Delay(_)) | None) => {
            if let Some(Fault::Delay(delay)) = fault {
                tokio::time::sleep(delay).await;
            }
            match operation {
                "AssumeRole" => return Ok(assumed_role().into_response()),
                "SubscribeToShard" => {
                    let events = Body::from_stream(fanout::subscribe(service, request, call)?);
                    return Ok(([(CONTENT_TYPE, "application/vnd.amazon.eventstream")], events).into_response());
                }
                _ => service.answer(operation, &request)?.to_string().into(),
            }
        }
    };
    Ok(([(CONTENT_TYPE, JSON)], body).into_response())
}

fn assumed_role() -> String {
    let expiry = jiff::Timestamp::from_millisecond(now() + ROLE_LIFETIME_MS).unwrap_or_default();
    let keys = format!("<AccessKeyId>role{}</AccessKeyId><SecretAccessKey>test</SecretAccessKey>", now());
    let credentials =
        format!("<Credentials>{keys}<SessionToken>test</SessionToken><Expiration>{expiry}</Expiration></Credentials>");
    format!("<AssumeRoleResponse><AssumeRoleResult>{credentials}</AssumeRoleResult></AssumeRoleResponse>")
}
