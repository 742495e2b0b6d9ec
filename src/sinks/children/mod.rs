//! The user's own programs, as child processes.

mod child;
mod keeper;
mod output;
mod program;

pub(super) use child::Child;
pub(crate) use keeper::keep_if_asked;
pub(super) use output::{Lines, log_line};
pub(super) use program::Program;
