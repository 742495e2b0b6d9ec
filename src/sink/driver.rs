//! What the three drivers have in common.

use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::dmux::{DmuxHandle, DmuxSettings};
use crate::fetcher::{Fetcher, Launcher};
use crate::sideline::{Replay, Selection, StoreSideline};
use crate::util::{Error, Result};

/// What a driver is started with. No subtask runs yet.
pub(crate) struct Connection<'a> {
    pub fetcher: Fetcher,
    pub launcher: &'a mut Launcher,
    pub dmux: &'a DmuxSettings,
    pub drain_timeout: Duration,
    /// False for a sink that is never run beside parked keys.
    pub heeds_parked_keys: bool,
}

/// A driver that runs.
pub(crate) struct Delivery {
    pub handle: DmuxHandle,
    /// Takes the outcome of `handle`, and gives that of the job.
    pub finish: Box<dyn FnOnce(Result<()>) -> BoxFuture<'static, Result<()>> + Send>,
}

impl Delivery {
    pub(super) fn without_finish(handle: DmuxHandle) -> Self {
        Self { handle, finish: Box::new(|outcome| Box::pin(async { outcome })) }
    }
}

/// The keys that a replay sends.
pub(crate) struct ReplayPlan<'a> {
    pub sideline: &'a StoreSideline,
    pub selection: &'a Selection,
    pub dmux: &'a DmuxSettings,
    pub replay: &'a Replay,
}

pub(super) trait Driver: Send + Sync {
    fn connect(&self, connection: Connection<'_>) -> Result<Delivery>;

    fn replay<'a>(&self, _plan: ReplayPlan<'a>) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async {
            Err(Error::setting("sink.type", "cannot take a replay, since it is no keyed sink; pass --sink"))
        })
    }
}
