//! Whom the sink trusts, and how it shows who it is.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::settings::TlsSettings;
use crate::sink::aws::tls_config;
use crate::util::text_file::read_text;
use crate::{Error, Result};

const LARGEST_FILE: u64 = 4 << 20;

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
        builder.with_client_auth_cert(chain, private_key(key)?).map_err(misfit)
    }

    /// The text of each file that is named. It is only for telling a change.
    pub(super) fn file_contents(&self) -> Vec<Option<String>> {
        [&self.ca, &self.cert, &self.key].into_iter().flatten().map(|path| read_text(path, LARGEST_FILE).ok()).collect()
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if let Some(path) = &self.ca {
            for root in certificates("sink.tls.ca", path)? {
                roots.add(root).map_err(|cause| Error::setting("sink.tls.ca", format_args!("{path:?}: {cause}")))?;
            }
        }
        Ok(roots)
    }
}

/// A block that was pasted from YAML or a page is often indented.
fn read_pem(key: &str, path: &Path) -> Result<String> {
    let text = read_text(path, LARGEST_FILE).map_err(|cause| Error::setting(key, cause))?;
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(read_pem(key, path)?.as_bytes()).map(Result::ok).collect();
    let missing = || Error::setting(key, format_args!("{path:?} holds no whole PEM certificate (BEGIN CERTIFICATE)"));
    found.filter(|found| !found.is_empty()).ok_or_else(missing)
}

/// The parser's own error may quote a line of the key.
fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let missing =
        |_| Error::setting("sink.tls.key", format_args!("{path:?} holds no PEM private key, or one with a passphrase"));
    PrivateKeyDer::from_pem_slice(read_pem("sink.tls.key", path)?.as_bytes()).map_err(missing)
}
