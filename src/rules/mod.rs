//! The fetcher's decisions. Each takes events and the time, and gives answers or actions: no tasks, locks or clocks.

mod absence;
mod assigner;
mod budget;
mod cycle;
mod handover;
mod keeping;
mod ledger;
mod lineage;
mod loss;
mod ownership;
mod pacing;
mod pricing;
mod recovery;
mod topology;
mod watermarks;

pub use assigner::{Assigner, ShardAssigner};
pub(crate) use budget::{AccountId, Budget, Grant};
pub(crate) use cycle::{SnapshotCycle, Steadiness, ViewNeed, ViewSchedule, Write};
pub(crate) use keeping::Cleanup;
pub(crate) use ledger::{Ledger, Mark, Memory};
pub use lineage::Lineage;
pub use loss::OnDataLoss;
pub(crate) use loss::{Loss, RetentionWatch};
pub(crate) use ownership::{Action, Now, Opening, Ownership, Policy, View};
pub(crate) use pacing::Pacer;
pub(crate) use pricing::Pricing;
pub(crate) use recovery::{FirstRecord, Recovery, Remedy};
pub(crate) use topology::{Listed, Topology};
pub(crate) use watermarks::{Alignment, ShardTime, Timeline};
