//! Gathers a job's settings from a program, or from the command line.

use std::fmt;
use std::path::PathBuf;

use aws_config::SdkConfig;
use serde_json::Value;

use super::context::{AwsChoice, Context};
use super::running::{FetcherHook, Job};
use super::settings::Layers;
use crate::fetcher::FetcherBuilder;
use crate::sink::{AnySink, SinkSettings, SinkType};
use crate::state::StateStore;
use crate::util::{Result, time};

impl Job {
    /// A builder with the default of every setting.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }
}

/// Sets up a [`Job`]. Its settings and their defaults are the binary's, and are checked when it starts.
#[derive(Default)]
#[must_use]
pub struct JobBuilder {
    pub(crate) layers: Layers,
    pub(crate) aws: AwsChoice,
    streams: Vec<String>,
    store: Option<StateStore>,
    own_sink: Option<AnySink>,
    until_caught_up: bool,
    fetcher_hook: Option<FetcherHook>,
}

impl JobBuilder {
    /// Reads a TOML, JSON or KCL properties file, as `--config` does. All other methods win over it.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.layers.file = Some(path.into());
        self
    }

    /// Also reads the `SHARDMUX_` variables, as the binary does. They win over the file.
    pub fn with_variables(mut self) -> Self {
        self.layers.reads_variables = true;
        self
    }

    /// Sets one key, such as `dmux.size` or `source.from`.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.layers.flags.push((key.into(), value.into()));
        self
    }

    /// Adds a stream by its name or ARN, as `--stream` does.
    pub fn stream(mut self, stream: &str) -> Self {
        self.streams.push(stream.into());
        self
    }

    /// Keeps the job's state in a folder, or at `s3://bucket/prefix`.
    pub fn state(self, place: &str) -> Self {
        self.set("state", place)
    }

    /// Keeps the job's state in a store that is open already.
    pub fn state_store(self, store: StateStore) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Names the sink as `--sink` does, such as `archive:lake` or `http://127.0.0.1:8080/in`.
    pub fn sink_url(mut self, sink: &str) -> Self {
        self.layers.sink_flag = Some(sink.into());
        self
    }

    /// Delivers to a sink of your own. The settings must then have no `sink` table.
    pub fn sink(self, sink: AnySink) -> Self {
        Self { own_sink: Some(sink), ..self }
    }

    /// Lets the settings name a sink of your own by its `sink.type`, beside the built-in ones.
    pub fn sink_type<S: SinkSettings>(mut self) -> Self {
        self.layers.sink_types.add(SinkType::of::<S>());
        self
    }

    /// The region, credentials and endpoint for all AWS calls. The default is the standard AWS chain.
    pub fn aws(mut self, config: &SdkConfig) -> Self {
        self.aws.config = Some(config.clone());
        self
    }

    /// Ends the job once it has delivered all that arrived before its start.
    pub fn until_caught_up(self, until_caught_up: bool) -> Self {
        Self { until_caught_up, ..self }
    }

    /// Gives the fetcher what settings cannot, such as an assigner or a stream of your own.
    pub fn fetcher(self, adjust: impl FnOnce(FetcherBuilder) -> FetcherBuilder + Send + 'static) -> Self {
        Self { fetcher_hook: Some(Box::new(adjust)), ..self }
    }

    pub(crate) fn into_context(mut self) -> Result<Context> {
        if !self.streams.is_empty() {
            self.layers.flags.push(("source.streams".into(), self.streams.into()));
        }
        Context::new(&self.layers, self.aws, self.store, self.own_sink)
    }

    /// Opens the sink, lists the streams, restores, and starts to deliver.
    pub async fn start(mut self) -> Result<Job> {
        let until_caught_up = self.until_caught_up;
        let fetcher_hook = self.fetcher_hook.take();
        Job::start(&self.into_context()?, until_caught_up, fetcher_hook).await
    }

    /// Makes this sink the destination of a job that had another, as `state switch-sink --yes` does.
    ///
    /// It stops the job's running subtasks. The sink then gets what follows the stored positions, and nothing earlier.
    pub async fn switch_sink(self) -> Result<()> {
        let context = self.into_context()?;
        let store = context.store().await?;
        context.refuse_parked_keys_without_replay(&store).await?;
        store.switch_destination(&context.sink.destination_id()?, time::local_now()).await
    }
}

impl fmt::Debug for JobBuilder {
    /// Settings may hold secrets.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobBuilder").field("streams", &self.streams).finish_non_exhaustive()
    }
}
