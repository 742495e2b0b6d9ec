//! Connects the scheduler to the source, the sink, the sideline, the log and the metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::item::describe;
use super::scheduler_host::{SchedulerEvent, SchedulerHost};
use super::sideline::SharedSideline;
use super::source_control::SourceControl;
use super::{Failure, FailureKind, Item, SidelineSettings, Sink, Source, Stats};
use crate::util::WarningLimit;

pub(super) struct StageHost<S: Source, K> {
    pub source: Arc<S>,
    pub source_control: Option<Arc<dyn SourceControl<S::Item>>>,
    /// The original, which only answers questions. Workers have clones.
    pub sink: K,
    pub sideline: Option<SharedSideline<S::Item>>,
    pub sideline_settings: Option<SidelineSettings>,
    /// A permit for each further batch that the source lets be pending.
    pub pending_room: Arc<Semaphore>,
    pub stats: Arc<Stats>,
    pub warnings: Warnings,
    /// A replay's sideline only stops a key, which the replay reports itself.
    pub is_replay: bool,
}

#[derive(Default)]
pub(super) struct Warnings {
    retries: WarningLimit,
    parking: WarningLimit,
    sideline_full: WarningLimit,
    breaker: WarningLimit,
}

impl<S: Source, K: Sink<S::Item>> SchedulerHost<S::Item> for StageHost<S, K> {
    fn batch_group(&self, item: &S::Item) -> u64 {
        // The factor is odd and large, so the small numbers that sinks use for groups stay apart.
        self.sink.batch_group(item).wrapping_add(item.generation().wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn batch_share(&self, item: &S::Item) -> f32 {
        self.sink.batch_share(item)
    }

    fn retry_delay(&self, failures: u32) -> Duration {
        self.sink.retry_delay(failures)
    }

    fn has_outages(&self) -> bool {
        !self.is_replay
    }

    fn is_parked(&self, item: &S::Item) -> bool {
        self.sideline.as_ref().is_some_and(|sideline| sideline.is_parked(item))
    }

    fn parked_keys(&self) -> usize {
        self.sideline.as_ref().map_or(0, |sideline| sideline.parked_keys())
    }

    fn report(&self, event: SchedulerEvent<'_, S::Item>) {
        match event {
            SchedulerEvent::Settled(items) => self.source.settled(items),
            SchedulerEvent::BatchDone(id) => {
                self.source.ack(id);
                self.pending_room.add_permits(1);
            }
            SchedulerEvent::Retrying { first, failure } => self.report_retry(first, failure),
            SchedulerEvent::Parking { .. } | SchedulerEvent::Followed(_) if self.is_replay => {}
            SchedulerEvent::Parking { item, failure } => warn_of_parking(&self.warnings.parking, item, failure),
            SchedulerEvent::Followed(items) => warn_of_followers(&self.warnings.parking, items),
            SchedulerEvent::Outage(failure) => {
                let problem = format!("the sink is in an outage, and fails for every key with {failure}");
                self.warnings
                    .breaker
                    .warn(format_args!("{problem}; records wait unparked, and delivery resumes when a probe succeeds"));
            }
            SchedulerEvent::OutageOver => tracing::info!("the sink takes records again"),
            SchedulerEvent::ReadFurther(is_needed) => {
                if let Some(source_control) = &self.source_control {
                    source_control.read_further(is_needed);
                }
            }
            SchedulerEvent::SidelineFull => {
                let limit = self.sideline_settings.as_ref().map_or(0, |sideline| sideline.max_keys);
                let problem = format!("dmux.sideline.max_keys ({limit}) is reached, so failures are retried");
                let advice = "fix the sink and run `shardmux sideline replay`, or raise the limit";
                self.warnings.sideline_full.warn(format_args!("{problem}; {advice}"));
            }
        }
    }
}

const SEE_SIDELINE: &str = "see `shardmux sideline list`";

pub(crate) fn warn_of_parking(limit: &WarningLimit, item: &impl Item, failure: &Failure) {
    limit.warn(format_args!("parking {} after {failure}; {SEE_SIDELINE}", describe(item)));
}

pub(crate) fn warn_of_followers(limit: &WarningLimit, items: &[impl Item]) {
    limit.warn(format_args!("{} is parked, and {} more follow it; {SEE_SIDELINE}", describe(&items[0]), items.len()));
}

impl<S: Source, K> StageHost<S, K> {
    fn report_retry(&self, first: &S::Item, failure: &Failure) {
        let problem = failure.on(first);
        let advice = match &self.sideline_settings {
            _ if failure.kind != FailureKind::Retry => "",
            None => "; dmux.sideline can park a record that never passes",
            Some(sideline) if sideline.retries == 0 => "; dmux.sideline.retries is 0, so this failure never parks it",
            Some(_) => "",
        };
        self.warnings.retries.warn(format_args!("{problem}; trying again{advice}"));
        self.stats.last_error.set(problem);
        self.stats.retries.fetch_add(1, Relaxed);
        self.source.stalled(first, failure);
    }
}
