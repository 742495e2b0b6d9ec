//! The binary's sinks: stdout, file, null and HTTP.

mod http;
mod lines;
mod output;
mod request;
mod settings;
mod torn;

pub(crate) use http::HttpSink;
pub(crate) use lines::{LineSink, NullSink};
pub(crate) use output::Output;
pub(crate) use settings::{Endpoint, SinkFormat, SinkSettings, SinkType};
