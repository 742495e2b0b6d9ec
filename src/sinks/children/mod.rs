//! The user's own programs, as child processes.

mod child;
mod keeper;
mod output;
mod program;

pub(super) use child::Child;
pub(crate) use keeper::keep_if_asked;
pub(super) use output::{Lines, log_line};
pub(super) use program::Program;

use crate::dmux::Failure;

/// The child is sound, and the stage tries again if the records are still ours.
pub(super) fn started_too_late() -> Failure {
    Failure::outage("records that another member may have taken while the child started")
}
