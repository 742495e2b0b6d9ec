//! What any program needs: errors, times, retries, and the values of settings.

pub(crate) mod backoff;
pub(crate) mod duration;
mod error;
pub(crate) mod lenient;
#[cfg(feature = "cli")]
pub(crate) mod loopback;
pub(crate) mod schema;
pub(crate) mod text;
#[cfg(feature = "cli")]
pub(crate) mod text_file;
pub(crate) mod time;
mod warning;
mod watched;

pub use error::{Error, ErrorKind, Result};

pub(crate) use error::chain;
pub(crate) use warning::{LastError, WarningLimit};
pub(crate) use watched::Watched;
