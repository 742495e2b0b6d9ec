use crate::dmux::DmuxHandle;
use crate::fetcher::FetcherHandle;

/// What the routes look at and steer.
#[derive(Clone)]
pub(in crate::app) struct Running {
    pub fetcher: FetcherHandle,
    pub stage: DmuxHandle,
}
