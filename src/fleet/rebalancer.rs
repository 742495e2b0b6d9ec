//! A member's one task. After each listing it works the plan out, and does its own part of it.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;

use super::heartbeater::{MemberContext, MemberHandle, MembershipView};
use super::index_claimer::IndexClaimer;
use super::placement::Plan;
use super::subtasks::{Ending, RunningSubtasks};
use super::{FleetSettings, admission};
use crate::fetcher::{Launcher, Phase};
use crate::state::{Held, Membership, Offer, Presence};
use crate::util::time::{self, LogicalTime, later};
use crate::util::{ErrorKind, Result, WarningLimit};

/// An offer stands for so many heartbeats after its subtask has stopped, unless it is taken sooner.
const HEARTBEATS_OF_AN_OFFER: u32 = 3;

struct Handover {
    offer: Offer,
    /// None while the subtask drains.
    stands_until: Option<Instant>,
}

pub(super) struct Rebalancer<T> {
    context: MemberContext,
    member_handle: Arc<MemberHandle>,
    heartbeat: Duration,
    subtasks: RunningSubtasks,
    claimer: IndexClaimer<T>,
    handovers: BTreeMap<u32, Handover>,
    /// Indexes whose subtask was replaced, each with the time to try it again. After a reset they are free, and stay ours.
    restarts: BTreeMap<u32, Instant>,
    warnings: WarningLimit,
}

impl<T: Send + 'static> Rebalancer<T> {
    pub fn new(
        context: MemberContext,
        launcher: Arc<Launcher<T>>,
        member_handle: Arc<MemberHandle>,
        settings: FleetSettings,
    ) -> Self {
        Self {
            context,
            claimer: IndexClaimer::new(launcher, member_handle.clone(), settings.heartbeat),
            heartbeat: settings.heartbeat,
            subtasks: RunningSubtasks::new(settings),
            handovers: BTreeMap::new(),
            restarts: BTreeMap::new(),
            warnings: WarningLimit::default(),
            member_handle,
        }
    }

    /// Returns once the process stops and each subtask has stored its last snapshot.
    pub async fn run(mut self) -> Result<()> {
        let control = self.context.control.clone();
        tokio::select! {
            biased;
            () = control.reached(Phase::Stopping) => {}
            Err(error) = self.serve() => control.fail(error),
        }
        self.member_handle.publish(|presence| presence.membership = Membership::Leaving);
        while let Some(ending) = self.subtasks.next_ending().await {
            match ending.and_then(|ending| ending.outcome) {
                Err(error) if error.kind() != ErrorKind::Replaced => control.fail(error),
                _ => {}
            }
        }
        // CloseReason earlier would let the consumer miss the stop.
        control.reached(Phase::Closing).await;
        Ok(())
    }

    async fn serve(&mut self) -> Result<()> {
        let mut seen = LogicalTime::default();
        loop {
            let outcome = tokio::select! {
                biased;
                Some(ending) = self.subtasks.next_ending() => self.note_ending(ending?).await,
                view = self.member_handle.view_after(seen) => {
                    seen = view.asked;
                    self.act_on(&view).await
                }
            };
            match outcome {
                Err(error) if error.kind() == ErrorKind::Store => self.warnings.warn(format_args!("{error}")),
                outcome => outcome?,
            }
            self.publish();
        }
    }

    async fn note_ending(&mut self, Ending { index, outcome }: Ending) -> Result<()> {
        let handover = self.handovers.get_mut(&index);
        let was_offered = handover.is_some();
        if let Some(handover) = handover {
            handover.stands_until = Some(later(time::now(), self.heartbeat.saturating_mul(HEARTBEATS_OF_AN_OFFER)));
        }
        match outcome {
            Err(error) if error.kind() == ErrorKind::Replaced => {
                tracing::warn!(
                    subtask = index,
                    "subtask {index} has stopped here, since a reset or another member has replaced it"
                );
                if !was_offered {
                    // A reset needs a moment between stopping the subtasks and storing its generation.
                    self.restarts.insert(index, later(time::now(), self.heartbeat));
                }
                Ok(())
            }
            // Once the next heartbeat gives the index up, a member with a later goal may write over its last snapshot.
            Ok(()) => self.look_for_arrivals().await,
            Err(error) => Err(error),
        }
    }

    async fn look_for_arrivals(&mut self) -> Result<()> {
        if self.claimer.is_bounded() { self.claimer.look().await } else { Ok(()) }
    }

    fn publish(&mut self) {
        let mut subtasks = self.subtasks.measure(time::now());
        subtasks.extend(self.restarts.keys().map(|index| Held { index: *index, ..Held::default() }));
        let offers = self.handovers.values().map(|handover| handover.offer.clone()).collect();
        self.member_handle.publish(|presence| {
            presence.subtasks = subtasks;
            presence.offers = offers;
            presence.finished = self.claimer.finished();
        });
    }

    async fn act_on(&mut self, view: &MembershipView) -> Result<()> {
        if let Some(expiry) = self.context.control.with_lease(|lease| lease.unconfirmed()).flatten() {
            self.subtasks.confirm_all().await;
            self.context.control.with_lease(|lease| lease.confirm(expiry));
            tracing::info!("the heartbeat is stored again, so delivery goes on for the indexes that are still ours");
            // Others may have taken this member for dead, and started the job in another way.
            return admission::check(&self.context, &self.member_handle).await;
        }
        if self.context.control.is_lease_expired() {
            return Ok(());
        }
        self.look_for_arrivals().await?;
        self.withdraw_old_offers(view);
        self.publish();

        let me = self.member_handle.presence();
        let open = self.claimer.open(&me);
        if open.is_empty() {
            self.context.control.stop_at_goal();
        }
        let members: Vec<_> = view.presences().filter(|peer| peer.shares_layout_with(&me)).chain([&me]).collect();
        let plan = Plan::new(&members, open.into_iter());
        let wants_share = plan.still_wants_share(&me);
        self.member_handle.publish(|presence| presence.wants_share = wants_share);
        let mut wanted = self.claimer.due(&plan.vacancies, &me.id);
        let now = time::now();
        wanted.extend(self.restarts.extract_if(.., |_, due| *due <= now).map(|(index, _)| index));
        for offer in plan.offers_of(&me.id) {
            self.hand_over(offer);
        }
        if wanted.is_empty() { Ok(()) } else { self.take(wanted, &members).await }
    }

    fn withdraw_old_offers(&mut self, view: &MembershipView) {
        let taken: BTreeSet<_> = view.presences().flat_map(|peer| &peer.subtasks).map(|held| held.index).collect();
        let now = time::now();
        self.handovers
            .retain(|index, handover| handover.stands_until.is_none_or(|until| now < until && !taken.contains(index)));
    }

    fn hand_over(&mut self, offer: Offer) {
        if self.restarts.contains_key(&offer.index) {
            return;
        }
        let why = if offer.is_for_load { "to even the load out" } else { "as its share" };
        tracing::info!(
            subtask = offer.index,
            "subtask {} goes to member {} {why}",
            offer.index,
            offer.to.escape_debug()
        );
        if !offer.is_for_load {
            // Members that act on older heartbeats can together give away too much, and then one must take some back.
            self.member_handle.publish(|presence| presence.wants_share = true);
        }
        self.subtasks.release(offer.index);
        self.handovers.insert(offer.index, Handover { offer, stands_until: None });
    }

    async fn take(&mut self, wanted: BTreeSet<u32>, members: &[&Presence]) -> Result<()> {
        let mut claims = pin!(self.claimer.claim(wanted).await?);
        let mut outcome = Ok(());
        while let Some(claimed) = claims.next().await {
            match claimed {
                Ok(Some(launched)) => {
                    let index = launched.handle.subtask.index;
                    let is_giver = |member: &&&Presence| {
                        member.offers.iter().any(|offer| offer.index == index && offer.is_for_load)
                    };
                    tracing::info!(subtask = index, "subtask {index} runs here now");
                    self.handovers.remove(&index);
                    self.subtasks.start(launched, members.iter().find(is_giver).map(|giver| giver.id.clone()));
                }
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }
}
