//! The whole job's status as a reply. However many clients ask, the store is read at most once a second.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::app::status::JobView;
use crate::model::Result;

const SHARED_FOR: Duration = Duration::from_secs(1);

struct Cache {
    view: JobView,
    last: Option<(Instant, Result<Bytes>)>,
}

pub(super) struct JobReplies(Mutex<Cache>);

impl JobReplies {
    pub fn new(view: JobView) -> Self {
        Self(Mutex::new(Cache { view, last: None }))
    }

    pub async fn json(&self) -> Result<Bytes> {
        let mut cache = self.0.lock().await;
        if let Some((_, reply)) = cache.last.as_ref().filter(|(made, _)| made.elapsed() < SHARED_FOR) {
            return reply.clone();
        }
        let status = cache.view.look().await;
        let reply =
            status.map(|status| serde_json::to_vec(&status).expect("a status holds only text and numbers").into());
        cache.last = Some((Instant::now(), reply.clone()));
        reply
    }
}
