//! What a sink is built with, beside its own settings.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;

use super::metrics::Metrics;
use crate::dmux::DmuxSettings;
use crate::fetcher::{Control, Phase, SourceSettings, WatermarkSettings};
use crate::record::{Record, ReportedProblem};
use crate::state::StateStore;
use crate::util::{Error, Result};

/// AWS is reached only when a sink asks, since loading its configuration may take a request.
#[async_trait]
pub(crate) trait AwsAccess: Sync {
    async fn config(&self) -> Result<&SdkConfig>;
    fn profile(&self) -> Option<&str>;
    async fn stream_arns(&self) -> Result<BTreeMap<String, String>>;
}

/// The job that a sink is built for.
#[non_exhaustive]
pub struct SinkContext<'a> {
    /// The job's state. A sink keeps its own objects in [`StateStore::sink_state`].
    pub store: StateStore,
    /// What the job reads. Its `max_buffer` is the memory for fetched records and the sink's buffers together.
    pub source: &'a SourceSettings,
    /// How event times are found.
    pub watermarks: &'a WatermarkSettings,
    /// The workers, batches and sideline.
    pub dmux: &'a DmuxSettings,
    /// How long a stop waits for the sink.
    pub drain_timeout: Duration,
    /// For the sink's own series on `/metrics`.
    pub metrics: Metrics,
    /// What the job is doing now. Keep a clone of it.
    pub signals: JobSignals,
    pub(crate) aws: &'a dyn AwsAccess,
}

impl SinkContext<'_> {
    /// The region, credentials and endpoint of the job.
    pub async fn aws(&self) -> Result<&SdkConfig> {
        self.aws.config().await
    }

    /// The profile that `--profile` names.
    pub fn aws_profile(&self) -> Option<&str> {
        self.aws.profile()
    }

    /// The names of the job's streams that are DynamoDB's.
    pub fn dynamodb_streams(&self) -> BTreeSet<String> {
        self.source.dynamodb_streams()
    }

    /// The ARN of each of the job's streams, by its name. A stream that the settings have by its name is asked for it.
    pub async fn stream_arns(&self) -> Result<BTreeMap<String, String>> {
        self.aws.stream_arns().await
    }
}

/// What a sink may ask of its job at any time. In a replay there is no job, and delivery is always allowed.
#[derive(Clone, Debug, Default)]
pub struct JobSignals(pub(crate) Control);

impl JobSignals {
    /// The job's generation. A record has that of its stream.
    pub fn generation(&self) -> u64 {
        self.0.generation()
    }

    /// Waits until the job has fixed where it starts, and has begun to read. In a replay it waits for ever.
    pub async fn started(&self) {
        self.0.started().await;
    }

    /// Stops the job cleanly, as SIGTERM does.
    pub fn stop(&self) {
        self.0.advance_to(Phase::Stopping);
    }

    /// Stops the job, which then ends with this error.
    pub fn fail(&self, error: Error) {
        self.0.fail(error);
    }

    /// Shows a problem in `status` until it is cleared under the same `name`. It is stored, so it must hold no secret.
    pub fn report_problem(&self, name: &str, cause: String, remedy: String) {
        self.0.set_sink_problem(name, Some(ReportedProblem { cause, remedy }));
    }

    /// Takes back what [`report_problem`](Self::report_problem) has shown.
    pub fn clear_problem(&self, name: &str) {
        self.0.set_sink_problem(name, None);
    }

    /// Whether the record may be sent now. The stage asks before each call, so only a sink that waits long needs it.
    pub fn may_deliver(&self, record: &Record) -> bool {
        self.0.may_deliver(&record.page.session)
    }
}
