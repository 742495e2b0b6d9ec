use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::guard::Guard;
use super::{Running, metrics};
use crate::job::handles;
use crate::job::server::{Audience, Refusal};
use crate::job::status::{OwnStatus, WITHHELD};
use crate::util::{Error, time};

const LARGEST_BODY: usize = 1024;

type Subtask = State<Arc<OnceLock<Running>>>;

pub(crate) fn router(running: Arc<OnceLock<Running>>, guard: Guard) -> Router {
    let token = guard.token.clone();
    Router::new()
        .route("/resize", post(resize))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route_layer(middleware::from_fn_with_state(Arc::new(guard), guarded))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/status", get(move |subtask, headers: HeaderMap| status(subtask, token.audience(&headers))))
        .route("/metrics", get(metrics))
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .with_state(running)
}

async fn guarded(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Result<Response, Refusal> {
    guard.admit(request.headers())?;
    Ok(next.run(request).await)
}

fn running(subtask: &Subtask) -> Result<&Running, Refusal> {
    subtask.get().ok_or_else(|| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the subtask is starting"))
}

async fn ready(subtask: Subtask) -> Result<&'static str, Refusal> {
    if running(&subtask)?.fetcher.is_running() {
        Ok("ready\n")
    } else {
        Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the subtask is stopping"))
    }
}

async fn status(subtask: Subtask, audience: Audience) -> Result<impl IntoResponse, Refusal> {
    let running = running(&subtask)?;
    let recent = if audience == Audience::Trusted { &running.status } else { &running.public_status };
    Ok(([(CONTENT_TYPE, "application/json")], recent.or_make(render_status(running, audience)).await?))
}

async fn render_status(Running { fetcher, stage, .. }: &Running, audience: Audience) -> Result<String, Error> {
    let reports = fetcher.reports().await?;
    let fixed = fetcher.fixed_subtask()?;
    let parked_keys = stage.stats.parked_keys.load(Relaxed);
    let mut shards = OwnStatus::new(&reports, parked_keys as usize, fetcher.streams.clock.now()).shards;
    let subtasks = || reports.iter().map(|report| &report.subtask);
    let age_ms = |since| time::millis(time::now() - since);
    let mut last_error = fetcher.health.last_error.get().max(stage.stats.last_error.get());
    if audience == Audience::Public {
        for shard in &mut shards {
            shard.withhold_data();
        }
        if let Some(last) = &mut last_error {
            last.message = WITHHELD.into();
        }
    }
    Ok(json!({
        "subtask": fixed.map(|fixed| fixed.subtask.index),
        "member": fetcher.member(),
        "subtasks": subtasks().map(|subtask| subtask.subtask.index).collect::<Vec<_>>(),
        "parallelism": subtasks().next().map(|subtask| subtask.subtask.parallelism),
        "generation": fetcher.control.generation(),
        "state": if !fetcher.is_running() { "stopping" } else if fetcher.is_paused() { "paused" } else { "running" },
        "watermark": subtasks().map(|subtask| *subtask.watermark.lock()).min(),
        "snapshot_age_ms": subtasks().map(|subtask| age_ms(*subtask.stored_at.lock())).max(),
        "workers": {"size": stage.size(), "busy": stage.busy_workers()},
        "buffer": {"used": fetcher.pool.used(), "limit": fetcher.pool.total()},
        "parked_keys": parked_keys,
        "last_error": last_error.map(|last| json!({"message": last.message, "age_ms": age_ms(last.at)})),
        "shards": shards,
    })
    .to_string())
}

async fn metrics(subtask: Subtask) -> Result<impl IntoResponse, Refusal> {
    let running = running(&subtask)?;
    let text = running.metrics.or_make(metrics::render(running)).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

async fn resize(subtask: Subtask, body: Bytes) -> Result<Json<Value>, Refusal> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Resize {
        size: usize,
    }
    let Resize { size } = serde_json::from_slice(&body)
        .map_err(|cause| Refusal::new(StatusCode::BAD_REQUEST, format!("send {{\"size\": N}}: {cause}")))?;
    let running = running(&subtask)?;
    if let Some(shortage) = handles::shortage(size)
        && running.holds_connections
    {
        return Err(Error::setting("size", shortage).into());
    }
    running.stage.resize(size).await?;
    Ok(Json(json!({"size": size})))
}

async fn pause(subtask: Subtask) -> Result<Json<Value>, Refusal> {
    running(&subtask)?.stage.pause().await?;
    tracing::info!("paused");
    Ok(Json(json!({"paused": true})))
}

async fn resume(subtask: Subtask) -> Result<Json<Value>, Refusal> {
    running(&subtask)?.stage.resume().await?;
    tracing::info!("resumed");
    Ok(Json(json!({"paused": false})))
}
