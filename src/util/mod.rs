//! What the built-in sinks share with the rest of the crate: times, retries, warnings, and the values of settings.
//!
//! A sink of your own may use these too. They can change in any release.

pub mod backoff;
pub mod duration;
mod error;
pub mod lenient;
pub mod loopback;
mod path;
mod retry;
pub(crate) mod schema;
pub mod text;
#[cfg(feature = "job")]
pub mod text_file;
pub mod time;
mod warning;
mod watched;

pub use error::{Error, ErrorKind, Result, chain};
pub use path::resolve_path;
pub(crate) use retry::COMMAND_TIMEOUT;
pub use retry::{retry_briefly, retry_for};
pub use text::digest;
pub(crate) use warning::LastError;
pub use warning::WarningLimit;
pub use watched::Watched;
