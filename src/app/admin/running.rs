use super::recent::RecentReply;

use crate::dmux::DmuxHandle;
use crate::fetcher::FetcherHandle;
use crate::sinks::ArchiveSink;

/// What the routes look at and steer.
pub(in crate::app) struct Running {
    pub fetcher: FetcherHandle,
    pub stage: DmuxHandle,
    /// Whether a resize must respect the limit on file handles.
    pub(super) holds_connections: bool,
    pub(super) archive: Option<ArchiveSink>,

    pub(super) status: RecentReply,
    pub(super) public_status: RecentReply,
    pub(super) metrics: RecentReply,
}

impl Running {
    pub fn new(
        fetcher: FetcherHandle,
        stage: DmuxHandle,

        holds_connections: bool,
        archive: Option<ArchiveSink>,
    ) -> Self {
        Self {
            fetcher,
            stage,
            holds_connections,
            archive,

            status: RecentReply::default(),
            public_status: RecentReply::default(),
            metrics: RecentReply::default(),
        }
    }
}
