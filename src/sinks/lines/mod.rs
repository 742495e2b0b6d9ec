//! JSON lines, to stdout or to a file.

pub(crate) mod output;
mod reader;
mod settings;
pub(crate) mod sink;
mod torn;
mod unread;

pub(crate) use output::Output;
pub(crate) use settings::{FileSettings, StdoutSettings};
