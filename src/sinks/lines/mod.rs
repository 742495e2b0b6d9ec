//! JSON lines, to stdout or to a file.

mod output;
mod reader;
mod settings;
mod sink;
mod torn;
mod unread;

pub(crate) use output::Output;
pub(crate) use settings::FileSettings;
pub(crate) use sink::{LineSink, ReplayedLines};
