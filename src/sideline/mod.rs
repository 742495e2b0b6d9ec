//! The built-in sideline, in the job's state store.

mod parking;
mod replay;

pub use parking::StoreSideline;
pub use replay::ParkedRecord;
pub(crate) use replay::{Replay, Selection};
