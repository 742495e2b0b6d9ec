//! What the subtasks of a process and its one consumer tell each other: when to stop, when to hold, and the events.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::lease::Lease;
use crate::dmux::{Flow, PurgeRequest};
use crate::record::{Event, ReportedProblem, ShardSession};
use crate::util::{Error, Result, Watched, time};

/// It only moves forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Running,
    /// Nothing more is read; the consumer finishes what it has.
    Stopping,
    /// The consumer is done, and the last snapshots are due.
    Closing,
    Closed,
}

#[derive(Debug, Default)]
struct State {
    phase: Phase,
    /// The fixed subtask has restored, or the member has joined its fleet.
    has_started: bool,
    /// When a stop gives up on all that is unfinished. The stage sets it.
    stop_deadline: Option<Instant>,
    first_error: Option<Error>,
    /// A bounded run has ended by itself, before any stop.
    has_reached_goal: bool,
    /// The job's generation, as the subtask that started last found it.
    generation: u64,
    holds: usize,
    is_paused: bool,
    events: VecDeque<Event>,
    purges: VecDeque<PurgeRequest>,
    /// Only a member of a fleet has one.
    lease: Option<Lease>,
    /// What the sink has reported, by its own names.
    sink_problems: BTreeMap<String, ReportedProblem>,
}

impl State {
    /// The one answer to whether a record may start on its way to a sink of any kind.
    fn allows_delivery(&self) -> bool {
        self.phase == Phase::Running && !self.is_held()
    }

    fn is_held(&self) -> bool {
        self.holds > 0 || self.is_paused || self.is_lease_expired()
    }

    fn is_lease_expired(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| !lease.allows_delivery(time::now()))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Control(Arc<Watched<State>>);

/// No delivery starts while one exists.
#[derive(Debug)]
pub(crate) struct Hold(Control);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.0.update(|state| state.holds -= 1);
    }
}

impl Control {
    pub fn phase(&self) -> Phase {
        self.0.read(|state| state.phase)
    }

    pub fn note_started(&self) {
        self.0.update(|state| state.has_started = true);
    }

    pub async fn started(&self) {
        self.0.until(|state| state.has_started.then_some(())).await;
    }

    pub fn generation(&self) -> u64 {
        self.0.read(|state| state.generation)
    }

    pub fn set_generation(&self, generation: u64) {
        self.0.update_quietly(|state| state.generation = generation);
    }

    pub fn advance_to(&self, phase: Phase) {
        self.0.update(|state| state.phase = state.phase.max(phase));
    }

    pub async fn reached(&self, phase: Phase) {
        self.0.until(|state| (state.phase >= phase).then_some(())).await;
    }

    /// Stops the process, since a bounded run has nothing left to do.
    pub fn stop_at_goal(&self) {
        self.0.update(|state| {
            state.has_reached_goal |= state.phase == Phase::Running;
            state.phase = state.phase.max(Phase::Stopping);
        });
    }

    pub fn has_reached_goal(&self) -> bool {
        self.0.read(|state| state.has_reached_goal)
    }

    pub fn begin_stop(&self, deadline: Instant) {
        self.0.update(|state| {
            state.stop_deadline.get_or_insert(deadline);
            state.phase = state.phase.max(Phase::Stopping);
        });
    }

    /// Waits until the process stops and its `drain_timeout` has passed. Without a stage, until the consumer is done.
    pub async fn stop_deadline_passed(&self) {
        let known = |state: &mut State| state.stop_deadline.or_else(|| (state.phase >= Phase::Closing).then(time::now));
        time::reached(Some(self.0.until(known).await)).await;
    }

    /// The first error stops everything, and is the one reported.
    pub fn fail(&self, error: Error) {
        self.0.update(|state| {
            if state.phase < Phase::Closed {
                state.first_error.get_or_insert(error);
                state.phase = state.phase.max(Phase::Stopping);
            }
        });
    }

    /// Runs `task` until it ends or the returned future is dropped. Its error or panic stops everything.
    pub fn supervise<F>(&self, name: &'static str, task: F) -> impl Future<Output = ()> + use<F>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let control = self.clone();
        let task = AbortOnDropHandle::new(tokio::spawn(task));
        async move {
            if let Err(error) = task.await.unwrap_or_else(|cause| Err(Error::panicked(name, cause))) {
                control.fail(error);
            }
        }
    }

    /// Waits until all is closed.
    pub async fn outcome(&self) -> Result<()> {
        self.reached(Phase::Closed).await;
        self.0.read(|state| state.first_error.clone()).map_or(Ok(()), Err)
    }

    pub fn has_failed(&self) -> bool {
        self.0.read(|state| state.first_error.is_some())
    }

    pub fn set_sink_problem(&self, name: &str, problem: Option<ReportedProblem>) {
        self.0.update_quietly(|state| match problem {
            Some(problem) => state.sink_problems.insert(name.into(), problem),
            None => state.sink_problems.remove(name),
        });
    }

    pub fn sink_problems(&self) -> Vec<ReportedProblem> {
        self.0.read(|state| state.sink_problems.values().cloned().collect())
    }

    pub fn hold(&self) -> Hold {
        self.0.update(|state| state.holds += 1);
        Hold(self.clone())
    }

    pub fn allows_delivery(&self) -> bool {
        self.0.read(State::allows_delivery)
    }

    /// Whether delivery would be held back even if the process were not stopping.
    pub fn is_held(&self) -> bool {
        self.0.read(State::is_held)
    }

    /// After a stop it waits for ever.
    pub async fn delivery_allowed(&self) {
        self.0.until(|state| state.allows_delivery().then_some(())).await;
    }

    pub fn begin_lease(&self, lease: Lease) {
        self.0.update(|state| state.lease = Some(lease));
    }

    pub fn with_lease<R>(&self, change: impl FnOnce(&mut Lease) -> R) -> Option<R> {
        self.0.update(|state| state.lease.as_mut().map(change))
    }

    /// Whether another member may have taken over. A process that thaws must ask this before it believes any news.
    pub fn is_lease_expired(&self) -> bool {
        self.0.read(State::is_lease_expired)
    }

    pub fn may_deliver(&self, session: &ShardSession) -> bool {
        !session.is_cancelled() && self.allows_delivery()
    }

    pub async fn lease_renewed(&self) {
        self.0.until(|state| (!state.is_lease_expired()).then_some(())).await;
    }

    pub fn is_paused(&self) -> bool {
        self.0.read(|state| state.is_paused)
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.0.update(|state| state.is_paused = is_paused);
    }

    /// Waits until the stage should do other than `current`.
    pub async fn next_flow(&self, current: Flow) -> Result<Flow> {
        let changed = |state: &mut State| {
            let flow = match (&state.first_error, state.phase, state.holds) {
                (Some(error), ..) => return Some(Err(error.clone())),
                (None, Phase::Running, 0) => Flow::Run,
                (None, Phase::Running, _) => Flow::Hold,
                (None, ..) => Flow::Stop,
            };
            (flow != current).then_some(Ok(flow))
        };
        self.0.until(changed).await
    }

    /// An event that still waits is outdated by a newer one of its kind and subtask.
    pub fn emit(&self, event: Event) {
        self.0.update(|state| {
            state.events.retain(|waiting| !event.outdates(waiting));
            state.events.push_back(event);
        });
    }

    /// None once all is closed and every event is taken.
    pub async fn next_event(&self) -> Option<Event> {
        let next = |state: &mut State| match state.events.pop_front() {
            None if state.phase < Phase::Closed => None,
            event => Some(event),
        };
        self.0.until(next).await
    }

    /// Has the stage drop the records of cancelled sessions. The answer comes once none of them is in flight.
    pub fn purge(&self) -> oneshot::Receiver<()> {
        let (purge, answer) = oneshot::channel();
        self.0.update(|state| state.purges.push_back(purge));
        answer
    }

    pub async fn next_purge(&self) -> PurgeRequest {
        self.0.until(|state| state.purges.pop_front()).await
    }
}
