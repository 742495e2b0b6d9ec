//! The admin server: health, status, metrics, and the guarded routes that steer a running subtask.

mod guard;
mod job;
mod metrics;
mod recent;
mod routes;
mod running;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::guard::Guard;
pub(super) use self::running::Running;
use super::handles;
use super::settings::Settings;

const LARGEST_HEAD: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// It answers `/healthz` from the start, and the rest once the subtask runs.
pub(super) struct Admin {
    running: Arc<OnceLock<Running>>,
    _server: Option<AbortOnDropHandle<()>>,
}

impl Admin {
    pub async fn start(settings: &Settings) -> anyhow::Result<Self> {
        let running = Arc::<OnceLock<Running>>::default();
        let token = settings.admin_token()?;
        let Some(address) = settings.admin_address()? else { return Ok(Self { running, _server: None }) };
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("admin.listen: cannot listen on {address}"))?;
        tracing::info!("the admin server listens on {}", listener.local_addr()?);
        let router = routes::router(running.clone(), Guard { token, is_loopback: address.ip().is_loopback() });
        Ok(Self { running, _server: Some(AbortOnDropHandle::new(tokio::spawn(serve(listener, router)))) })
    }

    pub fn attach(&self, running: Running) {
        self.running.get_or_init(|| running);
    }
}

/// One request for each connection, so that one timeout bounds it all.
async fn serve(listener: TcpListener, router: Router) {
    let most_connections = handles::most_admin_connections();
    let mut connections = JoinSet::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LARGEST_HEAD).keep_alive(false);
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= most_connections {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((socket, _)) => {
                let connection = http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone()));
                connections.spawn(timeout(REQUEST_TIMEOUT, connection));
            }
            // Out of file handles, most likely.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}
