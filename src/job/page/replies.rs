//! The whole job's status as a reply. However many clients ask, the store is read at most once a second.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::job::server::Audience;
use crate::job::status::{JobStatus, JobView};
use crate::util::{Error, ErrorKind, Result};

const SHARED_FOR: Duration = Duration::from_secs(1);
/// Less than a request may take, so that the client learns the cause.
const TIME_LIMIT: Duration = Duration::from_secs(8);

struct Reply {
    made: Instant,
    json: Result<Json>,
}

struct Json {
    whole: Bytes,
    without_data: Bytes,
}

impl Reply {
    fn for_audience(&self, audience: Audience) -> Result<Bytes> {
        let json = self.json.as_ref().map_err(Clone::clone)?;
        Ok(if audience == Audience::Trusted { json.whole.clone() } else { json.without_data.clone() })
    }
}

struct Cache {
    view: JobView,
    last: Option<Reply>,
}

#[derive(Default)]
pub(crate) struct JobReplies(OnceLock<Mutex<Cache>>);

impl JobReplies {
    pub fn attach(&self, view: JobView) {
        self.0.get_or_init(|| Mutex::new(Cache { view, last: None }));
    }

    pub async fn json(&self, audience: Audience) -> Result<Bytes> {
        let cache = self.0.get().ok_or_else(|| Error::new(ErrorKind::Stopped, "the subtask is starting"))?;
        let Cache { view, last } = &mut *cache.lock().await;
        if let Some(recent) = last.as_ref().filter(|last| last.made.elapsed() < SHARED_FOR) {
            return recent.for_audience(audience);
        }
        let status = timeout(TIME_LIMIT, view.look()).await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::Store, format_args!("the state store {} is out of reach", view.store)))
        });
        let encode =
            |status: &JobStatus| serde_json::to_vec(status).expect("a status holds only text and numbers").into();
        let json = status.map(|mut status| {
            let whole = encode(&status);
            status.withhold_data();
            Json { whole, without_data: encode(&status) }
        });
        last.insert(Reply { made: Instant::now(), json }).for_audience(audience)
    }
}
