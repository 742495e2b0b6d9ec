//! The binary's sinks. Each has a folder or a file, with its own settings.

mod archive;
mod children;
mod destination;
mod excerpt;
mod http;
mod kcl;
mod lambda;
mod lines;
mod null;
mod settings;
mod signer;

pub(crate) use archive::{ArchiveSettings, ArchiveSink, FileStore, JobSettings, encoders};
pub(crate) use children::run_reaper_if_asked;
pub(crate) use destination::Destination;
pub(crate) use http::{Endpoint, HttpSink};
pub(crate) use kcl::KclSink;
pub(crate) use lambda::{EventSource, LambdaSink};
pub(crate) use lines::{Output, ReplayedLines};
pub(crate) use settings::SinkSettings;
