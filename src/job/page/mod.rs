//! The job's page, and the JSON that it shows. It only reads, and all of it is built into the binary.

mod replies;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, HeaderValue};

pub(crate) use self::replies::JobReplies;
use super::server::{Audience, Refusal, Server, Token};
use super::status::JobView;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// A server that has nothing but the page. `key` is the flag that gave `address`.
pub(crate) async fn serve(key: &str, address: SocketAddr, view: JobView, token: Token) -> anyhow::Result<Server> {
    let replies = Arc::new(JobReplies::default());
    replies.attach(view);
    Server::start(key, address, router(replies, token)).await
}

pub(crate) fn router(replies: Arc<JobReplies>, token: Token) -> Router {
    let file = |kind: &'static str, content: &'static str| get(([(CONTENT_TYPE, kind)], content));
    let script = |content| file("text/javascript; charset=utf-8", content);
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("index.html")))
        .route("/page.css", file("text/css; charset=utf-8", include_str!("page.css")))
        .route("/icon.svg", file("image/svg+xml", include_str!("icon.svg")))
        .route("/page.js", script(include_str!("page.js")))
        .route("/charts.js", script(include_str!("charts.js")))
        .route("/tables.js", script(include_str!("tables.js")))
        .route("/words.js", script(include_str!("words.js")))
        .route("/job", get(move |replies, headers: HeaderMap| job(replies, token.audience(&headers))))
        .route_layer(middleware::from_fn(protect))
        .with_state(replies)
}

async fn job(State(replies): State<Arc<JobReplies>>, audience: Audience) -> Result<impl IntoResponse, Refusal> {
    Ok(([(CONTENT_TYPE, "application/json")], replies.json(audience).await?))
}

async fn protect(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    let headers = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
