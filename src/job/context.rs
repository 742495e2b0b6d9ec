//! What a command works with: its settings, the AWS configuration, the store and the streams.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_config::{Region, SdkConfig};
use tokio::sync::OnceCell;

use super::handles;
use super::settings::{Flags, Settings};
use crate::cli::arguments::Common;
use crate::cli::terminal::counted;
use crate::fetcher::{SourceSettings, first_listings, retry_briefly};
use crate::sideline::StoreSideline;
use crate::sinks::{
    ArchiveSettings, ArchiveSink, Destination, Endpoint, EventSource, FileStore, HttpSink, JobSettings, KclSink,
    LambdaSink, Output, SinkSettings, encoders,
};
use crate::source::aws::StreamName;
use crate::source::credentials::Chain;
use crate::source::{Listing, RecordPublisher};
use crate::state::StateStore;
use crate::util::{Error, Result};

pub(crate) struct Context {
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
            let region = region.clone().or_else(|| self.settings.application.as_ref()?.own_region());
            let config = Chain::new(region.map(Region::new), profile.clone(), endpoint_url.clone()).load().await?;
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
            url if url.contains("://") => StateStore::open(&url, self.aws().await?),
            folder => StateStore::folder(folder),
        }
    }

    /// As [`aws`](Self::aws), with the region that a KCL properties file gives for its stream.
    pub async fn aws_for_streams(&self) -> Result<SdkConfig> {
        let aws = self.aws().await?;
        let Some(application) = &self.settings.application else { return Ok(aws.clone()) };
        if self.common.profile.is_none() && self.settings.source.role_arn.is_none() {
            application.require_default_credentials()?;
        }
        let mut builder = aws.to_builder();
        if let Some(region) = self.common.region.as_ref().or(application.region.as_ref()) {
            builder.set_region(Region::new(region.clone()));
        }
        Ok(builder.build())
    }

    /// A sink that takes no replay could never get the parked records, nor those that follow them.
    pub async fn refuse_parked_keys_without_replay(&self, store: &StateStore) -> Result<()> {
        let Some(reason) = self.settings.sink.why_no_sideline() else { return Ok(()) };
        let sideline = StoreSideline::new(store.clone(), &Default::default());
        match retry_briefly(|| sideline.count_parked_keys()).await? {
            0 => Ok(()),
            keys => {
                let problem = format!("cannot take the {} in {store}, since {reason}", counted(keys, "parked key"));
                let advice = "first run `shardmux sideline replay --all` with the old sink, or `sideline drop`";
                Err(Error::setting("sink.type", format_args!("{problem}; {advice}")))
            }
        }
    }

    /// Opens the sink that the settings name.
    pub async fn destination(&self) -> Result<Destination> {
        let Settings { sink, dmux, source, .. } = &self.settings;
        Ok(match sink {
            SinkSettings::Null => Destination::Null,
            SinkSettings::Archive(archive) => {
                let store = self.store().await?;
                let file_store = self.file_store(archive).await?;
                Destination::Archive(
                    ArchiveSink::open(archive, file_store, &self.job_settings(&store), encoders()).await?,
                )
            }
            SinkSettings::Unset | SinkSettings::Stdout => Destination::Lines(Output::stdout()?),
            SinkSettings::File(file) => Destination::Lines(Output::append_to(&file.path).await?),
            SinkSettings::Http(http) => {
                let aws = if http.sigv4.is_some() { Some(self.aws().await?) } else { None };
                Destination::Http(HttpSink::new(http, dmux, aws)?)
            }
            SinkSettings::Kcl(kcl) => Destination::Kcl(KclSink::new(kcl, source.from)?),
            SinkSettings::Lambda(lambda) => {
                let sources = self.event_sources().await?;
                let profile = self.common.profile.clone();
                Destination::Lambda(LambdaSink::new(lambda, sources, self.aws().await?, profile)?.into())
            }
        })
    }

    pub async fn file_store(&self, archive: &ArchiveSettings) -> Result<FileStore> {
        match &archive.path {
            url if url.contains("://") => FileStore::at_url(url, self.aws().await?),
            folder => Ok(FileStore::in_folder(folder)),
        }
    }

    pub fn job_settings<'a>(&'a self, store: &'a StateStore) -> JobSettings<'a> {
        let Settings { source, watermarks, drain_timeout, .. } = &self.settings;
        JobSettings { store, source, watermarks, drain_timeout: *drain_timeout }
    }

    /// Lambda's events name each stream's ARN. A stream that the settings have by its name is asked for it.
    async fn event_sources(&self) -> Result<BTreeMap<String, EventSource>> {
        let mut sources = BTreeMap::new();
        for StreamName { name, arn, .. } in self.settings.source.check()? {
            let arn = match arn {
                Some(arn) => arn,
                None => self.list(std::slice::from_ref(&name)).await?.remove(0).1.arn.unwrap_or_default(),
            };
            sources.insert(name, EventSource::new(&arn, self.settings.source.role_arn.as_deref()));
        }
        Ok(sources)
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
        SourceSettings { streams, consumer: None, ..self.settings.source.clone() }
            .publishers(&self.aws_for_streams().await?)
            .await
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
