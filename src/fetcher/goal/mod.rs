//! Where a bounded run ends: `until_caught_up`, `source.until`, or both.
//!
//! 1. `resolve.rs` turns the settings into times, once for the process.
//! 2. `cutter.rs` cuts a shard's reads off at `source.until`.
//! 3. `progress.rs` says after each read whether the shard has reached the goal.
//! 4. A subtask is done once the sink has all of that, and its ownership has no shard left to open.
//! 5. `arrivals.rs` tells a member of a fleet which indexes are done.

mod arrivals;
mod cutter;
mod progress;
mod resolve;

pub(crate) use arrivals::Arrivals;
pub(crate) use cutter::{ARRIVAL_DISORDER_MS, Cut, UntilCutter};
pub(crate) use progress::{Goal, Next, ReadSummary};
pub(crate) use resolve::resolve_goal;
