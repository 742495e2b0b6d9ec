//! The one task beside a driver's shards. It serves the [`DmuxHandle`], and sets the deadline of a stop.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::gate::DeliveryGate;
use crate::dmux::{Command, DmuxHandle, Request};
use crate::fetcher::{Fetcher, Phase};
use crate::util::{Result, time};

/// How long the last events may take once the fetcher is closed.
const LAST_EVENTS: Duration = Duration::from_secs(2);

/// `background` is the driver's own work. Its error stops the job, and it must end once the fetcher is closed.
pub(super) fn supervise(
    fetcher: Fetcher,
    gate: Arc<DeliveryGate>,
    drain_timeout: Duration,
    background: impl Future<Output = Result<()>> + Send + 'static,
) -> DmuxHandle {
    let background = gate.control.supervise("the sink", background);
    DmuxHandle::spawn(gate.stats.clone(), |mut requests| async move {
        let control = &gate.control;
        let run = async {
            let serve = async {
                while let Some(Request { command, applied }) = requests.recv().await {
                    match command {
                        Command::Stop => break,
                        Command::Resize(size) => gate.resize(size),
                        Command::Pause(is_paused) => control.set_paused(is_paused),
                    }
                    applied.send(()).ok();
                }
            };
            tokio::select! {
                biased;
                () = control.reached(Phase::Stopping) => {}
                () = serve => {}
            }
            drop(requests);
            control.begin_stop(time::later(time::now(), drain_timeout));
            // Each subtask closes its own shards, so no call is waited for here.
            drop(fetcher);
            control.outcome().await
        };
        let mut run = pin!(run);
        let mut background = pin!(background);
        tokio::select! {
            biased;
            () = &mut background => run.await,
            outcome = &mut run => {
                timeout(LAST_EVENTS, background).await.ok();
                outcome
            }
        }
    })
}
