//! The binary's sinks. Each has a folder or a file, with its own settings.

mod destination;
mod excerpt;
mod http;
mod lines;
mod null;
mod settings;
mod signer;

pub(crate) use destination::Destination;
pub(crate) use http::Endpoint;
pub(crate) use lines::{Output, ReplayedLines};
pub(crate) use settings::SinkSettings;
