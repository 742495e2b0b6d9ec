//! The built-in sideline, in the job's state store.

mod parking;
mod replay;
mod selection;

pub use parking::StoreSideline;
pub use replay::ParkedRecord;
pub(crate) use replay::Replay;
pub use selection::Selection;
