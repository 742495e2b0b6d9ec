//! Identical processes, the *members*, that share a job's indexes through nothing but the state store.
//!
//! 1. `heartbeater.rs` stores a heartbeat, which renews the member's lease, and lists those of the others.
//! 2. `admission.rs` refuses a member that does not fit the processes that already run.
//! 3. `rebalancer.rs` follows the plan of `placement.rs`: it takes vacant indexes and hands others over.
//! 4. `index_claimer.rs` claims an index, as the next snapshot after the one that it saw. That is the only lock.
//! 5. `subtasks.rs` runs a subtask for each index that was won.

mod admission;
mod heartbeater;
mod index_claimer;
mod load;
mod placement;
mod rebalancer;
mod settings;
mod subtasks;

use std::sync::Arc;

pub use settings::FleetSettings;

use self::heartbeater::{MemberContext, MemberHandle};
use self::rebalancer::Rebalancer;
use crate::fetcher::{Fetcher, FetcherBuilder, Launcher};
use crate::state::{Membership, Presence, new_member_id};
use crate::util::{Result, time};

impl<T: Send + Sync + 'static> FetcherBuilder<T> {
    /// Starts as a member of a fleet, whose processes share `parallelism` indexes and take over those of the dead.
    ///
    /// The fetcher gives the records of whichever indexes it has, and [`subtask`](Self::subtask) does not apply.
    ///
    /// ```no_run
    /// use shardmux::{Fetcher, FleetSettings, SourceSettings, StateStore};
    ///
    /// # async fn run(store: StateStore) -> shardmux::Result<()> {
    /// let builder = Fetcher::builder(store).source(SourceSettings::for_stream("orders"));
    /// let fetcher = builder.join_fleet(8, FleetSettings::default()).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn join_fleet(self, parallelism: u32, settings: FleetSettings) -> Result<Fetcher<T>> {
        let memory_cost = self.memory_cost;
        let (fetcher, launcher) = self.member(parallelism)?.open(memory_cost).await?;
        join(launcher, parallelism, settings).await?;
        Ok(fetcher)
    }
}

/// Returns once the member is admitted. It then runs until its process stops.
pub(crate) async fn join<T: Send + 'static>(
    launcher: Launcher<T>,
    parallelism: u32,
    settings: FleetSettings,
) -> Result<()> {
    settings.check()?;
    launcher.prepare().await?;
    let context = MemberContext {
        store: launcher.store.clone(),
        clock: launcher.services.streams.clock.clone(),
        control: launcher.services.control.clone(),
        health: launcher.services.health.clone(),
    };
    let presence = Presence {
        id: launcher.subtasks.member.get_or_init(new_member_id).clone(),
        host: gethostname::gethostname().to_string_lossy().into(),
        parallelism,
        assigner: launcher.assigner().into(),
        heartbeat_ms: time::millis(settings.heartbeat),
        wants_share: true,
        ..Presence::default()
    };
    let (member_handle, heartbeat_task) = MemberHandle::start(context.clone(), presence, settings.heartbeat).await?;
    if let Err(refusal) = admission::check(&context, &member_handle).await {
        heartbeat_task.stop().await;
        return Err(refusal);
    }
    member_handle.publish(|presence| presence.membership = Membership::Running);

    let launcher = Arc::new(launcher);
    let serving = context
        .control
        .supervise("the fleet", Rebalancer::new(context.clone(), launcher.clone(), member_handle, settings).run());
    tokio::spawn(async move {
        serving.await;
        heartbeat_task.stop().await;
        drop(launcher);
    });
    Ok(())
}
