//! The user's own programs, as child processes.

mod child;
mod output;
mod program;
pub(crate) mod reaper;

pub(super) use child::Child;
pub(super) use output::{Lines, log_line};
pub(super) use program::Program;
pub(crate) use reaper::run_reaper_if_asked;

use crate::sink::Failure;

/// The child is sound, and the stage tries again if the records are still ours.
pub(super) fn started_too_late() -> Failure {
    Failure::outage("records that may no longer be sent, now that the child has started")
}
