//! What a job or a command works with: its settings and sink, the AWS configuration, the store and the streams.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use aws_config::{Region, SdkConfig};
use tokio::sync::OnceCell;

use super::handles;
use super::launch::refuse_parked_keys;
use super::settings::{ChosenSink, Layers, Settings};
use super::status::Commands;
use crate::fetcher::{SourceSettings, first_listings};
use crate::sink::{AnySink, AwsAccess, JobSignals, Metrics, SinkContext, SinkSideline};
use crate::sinks::Endpoint;
use crate::source::aws::StreamName;
use crate::source::credentials::Chain;
use crate::source::{Listing, RecordPublisher};
use crate::state::{RunIdentity, StateStore, StreamIdentity};
use crate::util::Result;

/// What the flags or a program have said about AWS.
#[derive(Default)]
pub(crate) struct AwsChoice {
    pub region: Option<String>,
    pub profile: Option<String>,
    pub endpoint_url: Option<String>,
    /// It stands in for the standard chain.
    pub config: Option<SdkConfig>,
}

pub(crate) struct Context {
    pub settings: Settings,
    pub sink: ChosenSink,
    pub commands: Commands,
    aws_choice: AwsChoice,
    aws: OnceCell<SdkConfig>,
    own_store: Option<StateStore>,
}

impl Context {
    pub fn new(
        layers: &Layers,
        aws_choice: AwsChoice,
        store: Option<StateStore>,
        own_sink: Option<AnySink>,
    ) -> Result<Self> {
        let (mut settings, sink) = Settings::load(layers, own_sink)?;
        if sink.factory.profile().holds_connections
            && let Some(shortage) = handles::shortage(settings.dmux.size)
        {
            settings.dmux.size = handles::most_workers();
            tracing::warn!("dmux.size is lowered to {}: {shortage}", settings.dmux.size);
        }
        let mut commands = Commands::new(layers, &settings);
        let AwsChoice { region, profile, endpoint_url, .. } = &aws_choice;
        commands.add_aws_flags(region.as_deref(), profile.as_deref(), endpoint_url.as_deref());
        Ok(Self {
            settings,
            sink,
            commands,
            aws: OnceCell::new_with(aws_choice.config.clone()),
            aws_choice,
            own_store: store,
        })
    }

    /// For `tail` and the like, which keep no position.
    pub fn without_state(mut self) -> Self {
        self.settings.leave_job_alone();
        Self { own_store: Some(StateStore::memory()), ..self }
    }

    /// The job that the settings describe. Its streams' regions and accounts are known only once they are listed.
    pub fn identity(&self) -> Result<RunIdentity> {
        Ok(RunIdentity {
            streams: self.stream_names()?.iter().map(|name| StreamIdentity::new(name, None)).collect(),
            destination: Some(self.sink.destination_id()?),
            is_default_state: self.own_store.is_none() && self.settings.has_default_state(),
        })
    }

    /// Loaded at first need, since the chain may ask the instance metadata service.
    pub async fn aws(&self) -> Result<&SdkConfig> {
        let load = || async {
            let AwsChoice { region, profile, endpoint_url, .. } = &self.aws_choice;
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
        if let Some(store) = &self.own_store {
            return Ok(store.clone());
        }
        match self.settings.state()? {
            url if url.contains("://") => StateStore::open(&url, self.aws().await?),
            folder => StateStore::folder(folder),
        }
    }

    /// As [`aws`](Self::aws), with the region that a KCL properties file gives for its stream.
    pub async fn aws_for_streams(&self) -> Result<SdkConfig> {
        let aws = self.aws().await?;
        let Some(application) = &self.settings.application else { return Ok(aws.clone()) };
        if self.aws_choice.profile.is_none() && self.settings.source.role_arn.is_none() {
            application.require_default_credentials()?;
        }
        let mut builder = aws.to_builder();
        if let Some(region) = self.aws_choice.region.as_ref().or(application.region.as_ref()) {
            builder.set_region(Region::new(region.clone()));
        }
        Ok(builder.build())
    }

    pub async fn refuse_parked_keys_without_replay(&self, store: &StateStore) -> Result<()> {
        match self.sink.factory.profile().why_no_sideline {
            Some(reason) => refuse_parked_keys(store, reason).await,
            None => Ok(()),
        }
    }

    pub async fn own_sideline(&self) -> Result<Option<Arc<dyn SinkSideline>>> {
        self.sink.factory.own_sideline(&self.sink_context(self.store().await?)).await
    }

    /// For a command that uses the sink without running the job.
    pub fn sink_context(&self, store: StateStore) -> SinkContext<'_> {
        SinkContext {
            store,
            source: &self.settings.source,
            watermarks: &self.settings.watermarks,
            dmux: &self.settings.dmux,
            drain_timeout: self.settings.drain_timeout,
            metrics: Metrics::default(),
            signals: JobSignals::default(),
            aws: self,
        }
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

#[async_trait]
impl AwsAccess for Context {
    async fn config(&self) -> Result<&SdkConfig> {
        self.aws().await
    }

    fn profile(&self) -> Option<&str> {
        self.aws_choice.profile.as_deref()
    }

    async fn stream_arns(&self) -> Result<BTreeMap<String, String>> {
        let mut arns = BTreeMap::new();
        for StreamName { name, arn, .. } in self.settings.source.check()? {
            let arn = match arn {
                Some(arn) => arn,
                None => self.list(std::slice::from_ref(&name)).await?.remove(0).1.arn.unwrap_or_default(),
            };
            arns.insert(name, arn);
        }
        Ok(arns)
    }
}
