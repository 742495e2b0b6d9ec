//! How the sink connects. When a file of `sink.tls` is renewed, later requests get new connections.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use super::connector::{Connector, Proxy, connector};
use super::settings::TlsSettings;
use crate::Result;
use crate::util::WarningLimit;

const READ_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct ConnectorSettings {
    pub tls: TlsSettings,
    pub is_https: bool,
    pub proxy: Option<Proxy>,
    pub connect_timeout: Duration,
}

impl ConnectorSettings {
    fn build(&self) -> Result<Arc<Connector>> {
        Ok(Arc::new(connector(self.tls.config(self.is_https)?, self.proxy.clone(), self.connect_timeout)))
    }
}

/// It is replaced whole, since a session that is resumed would show the old certificate for ever.
pub(super) struct RenewedConnector(Arc<RwLock<Arc<Connector>>>);

impl RenewedConnector {
    pub fn open(settings: ConnectorSettings) -> Result<Self> {
        let contents = settings.tls.file_contents();
        let current = Arc::new(RwLock::new(settings.build()?));
        if !contents.is_empty() {
            let watched = Arc::downgrade(&current);
            std::thread::spawn(move || keep_renewing(&settings, contents, &watched));
        }
        Ok(Self(current))
    }

    pub fn current(&self) -> Arc<Connector> {
        self.0.read().clone()
    }
}

/// A certificate and its key are seldom replaced at the same moment, so a pair that does not fit is tried again.
fn keep_renewing(
    settings: &ConnectorSettings,
    mut in_use: Vec<Option<String>>,
    current: &Weak<RwLock<Arc<Connector>>>,
) {
    let warnings = WarningLimit::default();
    loop {
        std::thread::sleep(READ_INTERVAL);
        let Some(current) = current.upgrade() else { return };
        let contents = settings.tls.file_contents();
        if contents == in_use {
            continue;
        }
        match settings.build() {
            Ok(renewed) => {
                *current.write() = renewed;
                in_use = contents;
                tracing::info!("the files of sink.tls have changed, and new connections use them");
            }
            Err(error) => warnings.warn(format_args!("{error}; the last certificates stay in use")),
        }
    }
}
