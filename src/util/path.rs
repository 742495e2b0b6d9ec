//! Paths of the local file system.

use std::io;
use std::path::{Path, PathBuf};

/// The canonical form of a path whose last parts may not exist yet.
pub fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(cause), Some(parent), Some(name)) if cause.kind() == io::ErrorKind::NotFound => {
            Ok(resolve_path(parent)?.join(name))
        }
        (outcome, ..) => outcome,
    }
}
