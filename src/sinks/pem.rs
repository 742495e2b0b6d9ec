//! Certificates and keys in PEM files. `key` is the setting that names the file.

use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::util::text_file::read_text;
use crate::{Error, Result};

pub(super) const LARGEST_FILE: u64 = 4 << 20;

/// A block that was pasted from YAML or a page is often indented.
fn read_pem(key: &str, path: &Path) -> Result<String> {
    let text = read_text(path, LARGEST_FILE).map_err(|cause| Error::setting(key, cause))?;
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

pub(super) fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(read_pem(key, path)?.as_bytes()).map(Result::ok).collect();
    let missing = || Error::setting(key, format_args!("{path:?} holds no whole PEM certificate (BEGIN CERTIFICATE)"));
    found.filter(|found| !found.is_empty()).ok_or_else(missing)
}

/// The parser's own error may quote a line of the key.
pub(super) fn private_key(key: &str, path: &Path) -> Result<PrivateKeyDer<'static>> {
    let missing = |_| Error::setting(key, format_args!("{path:?} holds no PEM private key, or one with a passphrase"));
    PrivateKeyDer::from_pem_slice(read_pem(key, path)?.as_bytes()).map_err(missing)
}

pub(super) fn add_roots(roots: &mut RootCertStore, key: &str, path: &Path) -> Result<()> {
    for root in certificates(key, path)? {
        roots.add(root).map_err(|cause| Error::setting(key, format_args!("{path:?}: {cause}")))?;
    }
    Ok(())
}
