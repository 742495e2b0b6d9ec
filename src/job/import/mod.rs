//! Positions from elsewhere: the JSON of `state show`, or a KCL lease table.
//!
//! `file` parses, `leases` and `shown` give a place for each shard, `resolve` holds the places against the streams as
//! they are now, and `expiry` looks for positions that have expired.

mod expiry;
mod file;
mod leases;
mod list;
mod places;
mod resolve;
mod shown;

use std::path::Path;
use std::sync::Arc;

use self::file::Export;
pub(crate) use self::shown::ShardTimes;
use super::context::Context;
use crate::fetcher::first_listings;
use crate::record::{Checkpoint, StreamStart};
use crate::source::{ReadErrorKind, RecordPublisher};
use crate::state::StreamIdentity;
use crate::util::{Error, Result};

/// What a new generation begins with.
#[derive(Default)]
pub(crate) struct Import {
    pub streams: Vec<StreamIdentity>,
    pub starts: Vec<StreamStart>,
    pub shards: Vec<Checkpoint>,
}

impl Import {
    pub async fn read(path: &Path, context: &Context) -> Result<Self> {
        let refuse = |problem: String| Error::setting(&path.display().to_string(), problem);
        let configured = context.settings.source.check()?;
        let export = Export::read(path, &configured)?;
        if let Export::Shown(shown) = &export {
            shown.refuse_to_leave_parked_keys(&context.settings.state_address()?).map_err(refuse)?;
        }
        let mut import = Self::default();
        for publisher in context.publishers(&export.streams()).await? {
            let stream = publisher.stream();
            if configured.iter().all(|named| named.name != stream) && is_deleted(&publisher).await {
                tracing::warn!("stream {stream:?} does not exist, so its positions are left out");
                continue;
            }
            let listing = first_listings(std::slice::from_ref(&publisher)).await?.remove(0);
            let places = export.places(stream, &listing).map_err(refuse)?;
            import.streams.push(StreamIdentity::new(stream, listing.arn.as_deref()));
            import.starts.push(places.start(stream, &listing)?);
            let shards = places.checkpoints(stream, &listing, context.settings.source.from).map_err(refuse)?;
            expiry::warn_of_expired(&*publisher, &listing, &shards).await;
            import.shards.extend(shards);
        }
        if import.starts.is_empty() {
            return Err(refuse(
                "holds no position of a stream that exists; check --stream, the region and the account".into(),
            ));
        }
        Ok(import)
    }
}

async fn is_deleted(publisher: &Arc<dyn RecordPublisher>) -> bool {
    publisher.list().await.is_err_and(|error| error.kind == ReadErrorKind::NotFound)
}
