//! The sink's connections. When a file of `sink.tls` is renewed, later requests get new ones.

use std::sync::{Arc, Weak};
use std::time::Duration;

use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::RwLock;

use super::body::RequestBody;
use super::connector::{Connector, Proxy, connector};
use super::settings::TlsSettings;
use crate::Result;
use crate::util::WarningLimit;

const READ_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    pub client: legacy::Client<Connector, RequestBody>,
    pub connector: Connector,
}

pub(super) struct PoolSettings {
    pub tls: TlsSettings,
    pub is_https: bool,
    pub proxy: Option<Proxy>,
    pub connect_timeout: Duration,
}

impl PoolSettings {
    fn build(&self) -> Result<Arc<Pool>> {
        let connector = connector(self.tls.config(self.is_https)?, self.proxy.clone(), self.connect_timeout);
        let client =
            legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector.clone());
        Ok(Arc::new(Pool { client, connector }))
    }
}

/// The whole pool is replaced, since a connection that is kept alive or resumed would show the old certificate for ever.
pub(super) struct RenewedPool(Arc<RwLock<Arc<Pool>>>);

impl RenewedPool {
    pub fn open(settings: PoolSettings) -> Result<Self> {
        let contents = settings.tls.file_contents();
        let pool = Arc::new(RwLock::new(settings.build()?));
        if !contents.is_empty() {
            let watched = Arc::downgrade(&pool);
            std::thread::spawn(move || keep_renewing(&settings, contents, &watched));
        }
        Ok(Self(pool))
    }

    pub fn current(&self) -> Arc<Pool> {
        self.0.read().clone()
    }
}

/// A certificate and its key are seldom replaced at the same moment, so a pair that does not fit is tried again.
fn keep_renewing(settings: &PoolSettings, mut in_use: Vec<Option<String>>, pool: &Weak<RwLock<Arc<Pool>>>) {
    let warnings = WarningLimit::default();
    loop {
        std::thread::sleep(READ_INTERVAL);
        let Some(pool) = pool.upgrade() else { return };
        let contents = settings.tls.file_contents();
        if contents == in_use {
            continue;
        }
        match settings.build() {
            Ok(renewed) => {
                *pool.write() = renewed;
                in_use = contents;
                tracing::info!("the files of sink.tls have changed, and new connections use them");
            }
            Err(error) => warnings.warn(format_args!("{error}; the last certificates stay in use")),
        }
    }
}
