//! What a command works with: its settings, the AWS configuration, the store and the streams.

use std::sync::Arc;

use aws_config::{Region, SdkConfig};
use tokio::sync::OnceCell;

use super::cli::Common;
use super::handles;
use super::settings::{Flags, Settings};
use crate::aws::StreamName;
use crate::credentials::Chain;
use crate::fetcher::{SourceSettings, first_listings};
use crate::model::Result;
use crate::sinks::{Destination, Endpoint};
use crate::state::StateStore;
use crate::stream::{Listing, RecordPublisher};

pub(super) struct Context {
    pub settings: Settings,
    common: Common,
    aws: OnceCell<SdkConfig>,
}

impl Context {
    pub fn new(common: Common, flags: Flags) -> Result<Self> {
        let mut settings = Settings::load(common.config.as_deref(), flags.with("state", &common.state))?;
        if let Some(shortage) = handles::shortage(settings.dmux.size).filter(|_| settings.sink.holds_connections()) {
            settings.dmux.size = handles::most_workers();
            tracing::warn!("dmux.size is lowered to {}: {shortage}", settings.dmux.size);
        }
        Ok(Self { settings, common, aws: OnceCell::new() })
    }

    /// Loaded at first need, since the chain may ask the instance metadata service.
    pub async fn aws(&self) -> Result<&SdkConfig> {
        let load = || async {
            let Common { region, profile, endpoint_url, .. } = &self.common;
            let config = Chain {
                region: region.clone().map(Region::new),
                profile: profile.clone(),
                endpoint_url: endpoint_url.clone(),
            }
            .load()
            .await?;
            config
                .endpoint_url()
                .map(|url| Endpoint::parse("--endpoint-url (or AWS_ENDPOINT_URL)", url))
                .transpose()?;
            Ok(config)
        };
        self.aws.get_or_try_init(load).await
    }

    pub async fn store(&self) -> Result<StateStore> {
        match self.settings.state()? {
            url if url.contains("://") => StateStore::open(url, self.aws().await?),
            folder => StateStore::folder(folder),
        }
    }

    pub async fn destination(&self) -> Result<Destination> {
        let aws = if self.settings.sink.needs_aws() { Some(self.aws().await?) } else { None };
        Destination::open(&self.settings.sink, &self.settings.dmux, aws).await
    }

    pub fn stream_names(&self) -> Result<Vec<String>> {
        Ok(self.settings.source.check()?.into_iter().map(|stream| stream.name).collect())
    }

    /// A stream that the settings have by its ARN is reached by that ARN.
    pub async fn publishers(&self, streams: &[String]) -> Result<Vec<Arc<dyn RecordPublisher>>> {
        let configured = self.settings.source.check()?;
        let arn_of = |name: &String| {
            configured.iter().find(|stream| stream.name == *name).and_then(|stream: &StreamName| stream.arn.clone())
        };
        let streams = streams.iter().map(|name| arn_of(name).unwrap_or_else(|| name.clone())).collect();
        SourceSettings { streams, consumer: None, ..self.settings.source.clone() }.publishers(self.aws().await?).await
    }

    /// Each stream's name and listing.
    pub async fn list(&self, streams: &[String]) -> Result<Vec<(String, Listing)>> {
        let publishers = self.publishers(streams).await?;
        Ok(publishers
            .iter()
            .map(|publisher| publisher.stream().to_owned())
            .zip(first_listings(&publishers).await?)
            .collect())
    }
}
