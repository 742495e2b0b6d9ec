use super::recent::RecentReply;
use crate::dmux::DmuxHandle;
use crate::fetcher::FetcherHandle;
use crate::sinks::ArchiveSink;

/// What the routes look at and steer.
pub(crate) struct Running {
    pub fetcher: FetcherHandle,
    pub stage: DmuxHandle,
    /// Whether a resize must respect the limit on file handles.
    pub(crate) holds_connections: bool,
    pub(crate) archive: Option<ArchiveSink>,

    pub(crate) status: RecentReply,
    pub(crate) public_status: RecentReply,
    pub(crate) metrics: RecentReply,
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
