use super::recent::RecentReply;
use crate::dmux::DmuxHandle;
use crate::fetcher::FetcherHandle;
use crate::sink::Metrics;

/// What the routes look at and steer.
pub(crate) struct Running {
    pub fetcher: FetcherHandle,
    pub stage: DmuxHandle,
    /// Whether a resize must respect the limit on file handles.
    pub(crate) holds_connections: bool,
    pub(crate) sink_metrics: Metrics,
    pub(crate) status: RecentReply,
    pub(crate) public_status: RecentReply,
    pub(crate) metrics: RecentReply,
}

impl Running {
    pub fn new(fetcher: FetcherHandle, stage: DmuxHandle, holds_connections: bool, sink_metrics: Metrics) -> Self {
        Self {
            fetcher,
            stage,
            holds_connections,
            sink_metrics,
            status: RecentReply::default(),
            public_status: RecentReply::default(),
            metrics: RecentReply::default(),
        }
    }
}
