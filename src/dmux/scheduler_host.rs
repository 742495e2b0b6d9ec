//! What the scheduler asks of the sink and the sideline, and what it tells the source and the operator.

use std::time::Duration;

use super::{BatchId, Failure};

/// None of these calls waits or does I/O.
pub(super) trait SchedulerHost<T> {
    fn batch_group(&self, item: &T) -> u64;
    fn batch_share(&self, item: &T) -> f32;
    fn retry_delay(&self, failures: u32) -> Duration;
    /// False in a replay, where every failure stands for itself.
    fn has_outages(&self) -> bool;
    fn is_parked(&self, item: &T) -> bool;
    fn parked_keys(&self) -> usize;
    fn report(&self, event: SchedulerEvent<'_, T>);
}

pub(super) enum SchedulerEvent<'a, T> {
    /// The sink or the sideline has these items.
    Settled(&'a [T]),
    /// No item of the batch is left in the stage.
    BatchDone(BatchId),
    /// A delivery that begins with this item failed, and will be tried again.
    Retrying {
        first: &'a T,
        failure: &'a Failure,
    },
    Parking {
        item: &'a T,
        failure: &'a Failure,
    },
    /// An item should be parked, but `max_keys` keys are.
    SidelineFull,
    /// A probe has failed, and the sink is at fault.
    Outage(&'a Failure),
    OutageOver,
    /// True when every key in the stage has failed, and false at the next success.
    ReadFurther(bool),
    /// These items are now parked behind an earlier one of their key.
    Followed(&'a [T]),
}
