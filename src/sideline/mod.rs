//! The built-in sideline, in the job's state store.

mod key_limit;
mod key_replay;
mod listing;
mod parking;
mod replay;
mod replay_memory;
mod replay_stage;
mod selection;

pub(crate) use listing::ParkedSample;
pub use listing::{ParkedKey, ParkedRecord};
pub use parking::StoreSideline;
pub(crate) use replay::Replay;
pub use selection::Selection;
