//! Whom the sink trusts, and how it shows who it is.

use std::sync::Arc;

use rustls::{ClientConfig, RootCertStore};

use super::settings::TlsSettings;
use crate::sink::aws::tls_config;
use crate::sinks::pem::{LARGEST_FILE, add_roots, certificates, private_key};
use crate::util::text_file::read_text;
use crate::{Error, Result};

impl TlsSettings {
    pub(super) fn config(&self, is_https: bool) -> Result<ClientConfig> {
        let identity = match (&self.cert, &self.key) {
            (None, None) if self.ca.is_none() => return tls_config(is_https),
            (None, None) => None,
            (Some(cert), Some(key)) => Some((certificates("sink.tls.cert", cert)?, key)),
            (Some(_), None) => {
                return Err(Error::setting("sink.tls.key", "is needed with sink.tls.cert; it may name the same file"));
            }
            (None, Some(_)) => return Err(Error::setting("sink.tls.cert", "is needed with sink.tls.key")),
        };
        let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let builder = builder.with_safe_default_protocol_versions().expect("the provider has the default versions");
        let builder = builder.with_root_certificates(self.roots()?);
        let Some((chain, key)) = identity else { return Ok(builder.with_no_client_auth()) };
        let misfit = |cause| {
            Error::setting("sink.tls.key", format_args!("{key:?} is not a usable key for sink.tls.cert ({cause})"))
        };
        builder.with_client_auth_cert(chain, private_key("sink.tls.key", key)?).map_err(misfit)
    }

    /// The text of each file that is named. It is only for telling a change.
    pub(super) fn file_contents(&self) -> Vec<Option<String>> {
        [&self.ca, &self.cert, &self.key].into_iter().flatten().map(|path| read_text(path, LARGEST_FILE).ok()).collect()
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if let Some(path) = &self.ca {
            add_roots(&mut roots, "sink.tls.ca", path)?;
        }
        Ok(roots)
    }
}
