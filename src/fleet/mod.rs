//! Identical processes, the *members*, that share a job's indexes through nothing but the state store.
//!
//! 1. `heart.rs` stores a beat every heartbeat, and lists the others' beats. That renews the member's tenure.
//! 2. `admission.rs` refuses a member that does not fit the processes that already run.
//! 3. `steward.rs` follows the plan of `rules/placement.rs`: it takes vacant indexes and hands others over.
//! 4. `vacancies.rs` claims an index, as the next snapshot after the one that it saw. That is the only lock.
//! 5. `slots.rs` runs a subtask for each index that was won.

mod admission;
mod arrivals;
mod heartbeater;
mod index_claimer;
mod load;
mod placement;
mod rebalancer;
mod settings;
mod subtasks;

use std::sync::Arc;

pub use settings::FleetSettings;

use self::heartbeater::Heart;
use self::rebalancer::Steward;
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
        let pricing = self.pricing;
        let (fetcher, launcher) = self.member(parallelism)?.open(pricing).await?;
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
    let process = launcher.process.clone();
    let presence = Presence {
        id: process.member.get_or_init(new_member_id).clone(),
        host: gethostname::gethostname().to_string_lossy().into(),
        parallelism,
        assigner: launcher.assigner().into(),
        heartbeat_ms: time::millis(settings.heartbeat),
        wants_share: true,
        ..Presence::default()
    };
    let (heart, beating) = Heart::start(process.clone(), presence, settings.heartbeat).await?;
    if let Err(refusal) = admission::check(&process, &heart).await {
        beating.stop().await;
        return Err(refusal);
    }
    heart.publish(|presence| presence.membership = Membership::Running);

    let launcher = Arc::new(launcher);
    let serving = process.control.supervise("the fleet", Steward::new(launcher.clone(), heart, settings).run());
    tokio::spawn(async move {
        serving.await;
        beating.stop().await;
        drop(launcher);
    });
    Ok(())
}
