//! The admin server: health, status, metrics, the job's page, and the guarded routes that steer a running subtask.

mod guard;
mod metrics;
mod recent;
mod routes;
mod running;

use std::sync::{Arc, OnceLock};

use self::guard::Guard;
pub(crate) use self::running::Running;
use super::page::{self, JobReplies};
use super::server::{Server, Token};
use super::settings::Settings;
use super::status::JobView;
use crate::util::Result;

/// It answers `/healthz` from the start, and the rest once the subtask runs.
#[derive(Default)]
pub(crate) struct Admin {
    running: Arc<OnceLock<Running>>,
    job: Arc<JobReplies>,
    server: Option<Server>,
}

impl Admin {
    pub async fn start(settings: &Settings) -> Result<Self> {
        let admin = Self::default();
        let token = Token(settings.admin_token()?);
        let Some(address) = settings.admin_address()? else { return Ok(admin) };
        let is_loopback = address.ip().is_loopback();
        let router = routes::router(admin.running.clone(), Guard { token: token.clone(), is_loopback });
        let server =
            Server::start("admin.listen", address, router.merge(page::router(admin.job.clone(), token))).await?;
        tracing::info!("the admin server listens on {}", server.address);
        Ok(Self { server: Some(server), ..admin })
    }

    pub fn attach(&self, running: Running, mut view: JobView) {
        if let Some(server) = &self.server {
            view.commands.set_admin(server.address);
        }
        self.job.attach(view);
        self.running.get_or_init(|| running);
    }
}
